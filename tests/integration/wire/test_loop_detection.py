import pytest

from keepturn.engine.detectors.loops import WINDOW_LENGTH
from keepturn.lab import Answer, ToolCall, prose
from keepturn.lab.model import LOOP
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_chunk,
    build_request,
    capture_response,
    encode_events,
    extract_text,
    parse_with_sdk,
)
from tests.support.sdk_clients import TOOLS, get_expected_calls
from tests.support.wire_samples import LONG_ANSWER, WRITE_ANSWER, serve_lab


def test_loop_in_call_arguments_across_attempts_fails_within_30_requests():
    line = prose(40).replace("\n\n", " ")
    looping_answer = Answer(
        tool_calls=(ToolCall("write", {"text": "".join(f"{n}. {line}\n" for n in range(300))}),)
    )
    with serve_lab("end@chars:2400 end@chars:900*", looping_answer) as (_, response):
        result = ExchangeHarness().run_exchange(build_request("chat", tools=TOOLS["chat"]), response)
    assert result.end.has_failed and 10 < len(result.requests) <= 30


def test_similar_rows_count_as_progress():
    answer = Answer("".join(f'{{"id": {row}, "state": "ready", "owner": "nobody"}}\n' for row in range(800)))
    with serve_lab("end@chars:1000*", answer) as (_, response):
        assert (
            extract_text(ExchangeHarness().run_exchange(build_request("chat"), response).data) == answer.text
        )


@pytest.mark.parametrize("script", ["loop", "spaces"])
def test_looping_output_is_closed_and_regenerated(protocol, script):
    with serve_lab(script, WRITE_ANSWER) as (_, response):
        result = ExchangeHarness().run_exchange(
            build_request(protocol, tools=TOOLS[protocol], max_tokens=10**6), response
        )
    [event] = result.events
    assert event.code == "RUNAWAY" and 0 < event.wasted <= 2 * WINDOW_LENGTH
    assert parse_with_sdk(protocol, result.data).calls == get_expected_calls(WRITE_ANSWER)
    assert LOOP.strip().encode() not in result.requests[1].body and b" " * 100 not in result.requests[1].body


@pytest.mark.parametrize("loop_length", [3000, 6000])
def test_undetected_loop_in_truncated_reasoning_is_not_quoted_in_the_continuation(loop_length):
    reasoning = prose(100) + " " + LOOP * (loop_length // len(LOOP))
    result = ExchangeHarness().run_exchange(
        build_request("chat"),
        [encode_events(build_chunk(reasoning_content=reasoning)), RESET],
        capture_response("chat", LONG_ANSWER),
    )
    assert result.end.is_recovered and LOOP.encode() not in result.requests[1].body
