import json

import pytest

from keepturn.wire.response import parser
from tests.support.exchange_harness import REFUSED, ExchangeHarness, build_chunk, build_request, encode_events
from tests.support.wire_samples import BAD_REQUEST


def test_unstreamed_request_gets_no_keep_alive_and_keeps_the_error_status():
    result = ExchangeHarness().run_exchange(
        build_request("chat", stream=False), ["keep-alive", REFUSED], BAD_REQUEST
    )
    assert (result.head.status, result.data) == (400, BAD_REQUEST[1])


@pytest.mark.parametrize(
    ("error", "status", "code"),
    [
        ({"error": {"message": "This model's maximum context length is 8k"}}, 400, "CONTEXT_WINDOW_EXCEEDED"),
        ({"error": {"message": "Invalid API key"}}, 401, "AUTH"),
        ({"base_resp": {"status_code": 1008, "status_msg": "insufficient balance"}}, 402, "QUOTA"),
        ({"error": "worker died"}, 502, "SERVER"),
    ],
)
@pytest.mark.parametrize("streamed", [True, False])
def test_error_body_under_status_200_gets_an_error_status(error, status, code, streamed):
    result = ExchangeHarness().run_exchange(
        build_request("chat", stream=streamed), json.dumps(error).encode()
    )
    assert (result.head.status, json.loads(result.data), result.events[-1].code) == (status, error, code)


@pytest.mark.parametrize(
    ("streamed", "chunks"),
    [
        (True, [b"data: " + b"x" * 2000]),
        (
            True,
            [encode_events(build_chunk(tool_calls=[{"index": 0, "function": {"arguments": "x" * 300}}]))] * 9,
        ),
        (False, [b" " * 600] * 2),
    ],
)
def test_exceeding_the_hold_buffer_limit_returns_502_with_the_cause(monkeypatch, streamed, chunks):
    monkeypatch.setattr(parser, "MAX_RESPONSE_SIZE", 1000)
    result = ExchangeHarness().run_exchange(build_request("chat", stream=streamed), chunks)
    assert (result.head.status, len(result.requests)) == (
        502,
        1,
    ) and b"exceeds Keepturn's limit" in result.data
