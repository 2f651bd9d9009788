import pytest

from keepturn.lab import prose
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_chunk,
    build_request,
    encode_events,
    extract_text,
)

KEEP_ALIVE = b": keep-alive\n\n"
FIRST_PART = encode_events(build_chunk(content="First part."), build_chunk("stop"))
SECOND_PART = encode_events(
    build_chunk(content=" Second"), build_chunk(content=" "), build_chunk(content="part.")
)


@pytest.mark.parametrize("ending", [(), ("[DONE]",), (build_chunk("stop"), "[DONE]")])
@pytest.mark.parametrize("gap", [[1, KEEP_ALIVE] * 6, [50], [20, KEEP_ALIVE] * 14])
def test_text_after_finish_reason_and_gap_is_delivered(gap, ending):
    result = ExchangeHarness().run_exchange(
        build_request("chat"), [FIRST_PART, *gap, SECOND_PART, encode_events(*ending)]
    )
    assert (extract_text(result.data), len(result.requests)) == ("First part. Second part.", 1)
    assert not result.end.has_failed


def test_text_after_finish_reason_of_continuation_is_delivered():
    text = prose(60)
    truncated = [encode_events(build_chunk(content=text[:150])), RESET]
    continuation = [
        encode_events(build_chunk(content=text), build_chunk("stop")),
        6,
        SECOND_PART,
        encode_events("[DONE]"),
    ]
    assert (
        extract_text(ExchangeHarness().run_exchange(build_request("chat"), truncated, continuation).data)
        == f"{text} Second part."
    )


@pytest.mark.parametrize("fault", [RESET, 10_000, encode_events({"error": {"message": "Overloaded"}})])
def test_truncation_of_text_after_finish_reason_is_an_error(fault):
    result = ExchangeHarness().run_exchange(build_request("chat"), [FIRST_PART, SECOND_PART, fault])
    assert (result.end.has_failed, len(result.requests)) == (True, 1)
    assert b"[DONE]" not in result.data


@pytest.mark.parametrize(
    ("settings", "gap", "expected_seconds"),
    [({}, [10_000], 60), ({}, [10, KEEP_ALIVE] * 1000, 300), ({"silence_ms": 2000}, [10_000], 2)],
)
def test_stream_left_open_after_finish_reason_ends_as_complete(settings, gap, expected_seconds):
    harness = ExchangeHarness(**settings)
    result = harness.run_exchange(build_request("chat"), [FIRST_PART, *gap])
    assert (harness.now, len(result.requests), result.end.has_failed) == (expected_seconds, 1, False)
    assert result.data.endswith(b"data: [DONE]\n\n")
