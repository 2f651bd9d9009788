import pytest

from keepturn.wire.http import index_headers
from tests.support.exchange_harness import (
    REFUSED,
    RESET,
    ExchangeHarness,
    build_request,
    capture_response,
    encode_events,
    parse_with_sdk,
)
from tests.support.sdk_clients import SDK_ERRORS
from tests.support.wire_samples import BAD_REQUEST, split_response


def test_final_error_keeps_its_status_headers_and_body(protocol):
    opening = capture_response(protocol).partition(b"\n\n")[0] + b"\n\n"
    result = ExchangeHarness().run_exchange(build_request(protocol), [opening, RESET], BAD_REQUEST)
    assert (result.head.status, result.data, result.end.should_abort) == (400, BAD_REQUEST[1], False)
    assert index_headers(result.head.headers) == {"x-request-id": "7", "x-should-retry": "false"}


@pytest.mark.parametrize("failure_time", ["early", "late"])
def test_error_after_status_200_is_sent_as_a_protocol_error_event(protocol, failure_time):
    first = ["keep-alive", REFUSED] if failure_time == "early" else [split_response(protocol)[0], RESET]
    result = ExchangeHarness().run_exchange(build_request(protocol), first, BAD_REQUEST)
    assert (result.head.status, result.end.has_failed, result.end.should_abort) == (200, True, True)
    with pytest.raises(SDK_ERRORS, match="Nope"):
        parse_with_sdk(protocol, result.data)


def test_error_phrases_outside_the_error_field_do_not_affect_classification():
    response = {
        "id": "r",
        "instructions": "x" * 70_000 + " insufficient balance",
        "error": {"code": "server_error"},
    }
    failed = encode_events({"type": "response.failed", "response": response})
    assert (
        ExchangeHarness()
        .run_exchange(build_request("responses"), failed, capture_response("responses"))
        .events[0]
        .code
        == "SERVER"
    )
