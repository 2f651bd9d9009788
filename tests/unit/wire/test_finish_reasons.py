import pytest

from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_chunk,
    build_request,
    encode_events,
    extract_text,
)
from tests.support.wire_samples import SAMPLE_TEXT


def test_route_without_finish_reasons_is_detected_by_a_one_token_probe():
    harness, response = ExchangeHarness(), encode_events(build_chunk(content=SAMPLE_TEXT), "[DONE]")
    first, second = (
        harness.run_exchange(build_request("chat"), response),
        harness.run_exchange(build_request("chat"), response),
    )
    assert first.data == second.data == response
    assert ([body.get("max_tokens") for body in first.bodies], len(second.requests)) == ([None, 1], 1)
    resumed = harness.run_exchange(
        build_request("chat"), [encode_events(build_chunk(content=SAMPLE_TEXT[:99])), RESET], response
    )
    assert extract_text(resumed.data) == SAMPLE_TEXT


@pytest.mark.parametrize("is_known", [True, False])
def test_missing_finish_reason_is_a_truncation_on_a_route_that_sends_them(is_known):
    harness, complete = (
        ExchangeHarness(),
        encode_events(build_chunk(content=SAMPLE_TEXT), build_chunk("stop"), "[DONE]"),
    )
    if is_known:
        harness.run_exchange(build_request("chat"), complete)
    result = harness.run_exchange(
        build_request("chat"), encode_events(build_chunk(content=SAMPLE_TEXT[:99]), "[DONE]"), complete
    )
    assert (extract_text(result.data), len(result.requests)) == (SAMPLE_TEXT, 2 if is_known else 3)


def test_multiple_choices_are_complete_only_when_each_has_a_finish_reason():
    second = {"choices": [{"index": 1, "delta": {"content": "B"}, "finish_reason": "stop"}]}
    first = encode_events(build_chunk(content="A"), build_chunk("stop"))
    harness = ExchangeHarness()
    assert not harness.run_exchange(
        build_request("chat", n=2), first + encode_events(second, "[DONE]")
    ).end.has_failed
    unfinished = {"choices": [{"index": 1, "delta": {"content": "B"}}]}
    for truncated in (first + encode_events(unfinished, "[DONE]"), first):
        result = harness.run_exchange(build_request("chat", n=2), truncated)
        assert result.end.should_abort and len(result.requests) == 1


@pytest.mark.parametrize("end", [b"", b"data: [DONE]", b"data: [DONE]\n", b'data: {"error": "late"}\n\n'])
def test_finish_reason_ends_the_stream_regardless_of_trailing_data(end):
    result = ExchangeHarness().run_exchange(
        build_request("chat"), encode_events(build_chunk(content="Hi"), build_chunk("stop")) + end
    )
    assert len(result.requests) == result.data.count(b"[DONE]") == 1 and b"late" not in result.data
