import time

import pytest

from keepturn import Action
from keepturn.lab import Answer, ToolCall, prose
from tests.support.faults import REASONING_ANSWER, TEXT_ANSWER, TOOL_CALL_ANSWER
from tests.support.sdk_clients import SDK_ERRORS, create_wrapped_client, get_expected_calls, run_sdk_turn


def test_retry_reverts_to_unstreamed_when_streaming_is_rejected(lab, protocol):
    lab.load("504 400 504", Answer("Whole."))
    assert run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url), stream=False).text == "Whole."
    assert [bool(request.body.get("stream")) for request in lab.requests] == [False, True, False, False]


@pytest.mark.parametrize(
    "script", ["503*2", "html-200", "error-200", "empty", "bad-json", "reset", "end", "drop", "finish"]
)
def test_failed_unstreamed_request_is_retried(lab, protocol, script):
    lab.load(script, TOOL_CALL_ANSWER)
    result = run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url), stream=False)
    assert (result.text, result.calls) == (TOOL_CALL_ANSWER.text, get_expected_calls(TOOL_CALL_ANSWER))


@pytest.mark.parametrize("script", ["end@1*", "error@1*", "reset@50 reworded*", "html-200*", "drop*"])
def test_exhausted_retries_raise_instead_of_ending_the_stream(lab, protocol, script):
    lab.load(script, TEXT_ANSWER)
    events = []
    settings = {"max_retries": 2, "unbounded_connection_retries": False, "on_event": events.append}
    with pytest.raises(SDK_ERRORS):
        run_sdk_turn(
            protocol,
            create_wrapped_client(protocol, lab.url, connection_backoff={"initial_delay_ms": 5}, **settings),
        )
    assert events[-1].action is Action.GIVE_UP


@pytest.mark.parametrize("stream", [True, False])
def test_persistently_empty_reply_is_passed_through_after_three_requests(lab, protocol, stream):
    lab.load("empty*", TEXT_ANSWER)
    assert run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url), stream=stream).text == ""
    assert len(lab.requests) == 3


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(("continue_on_limit", "is_complete"), [(0, False), (1, False), (3, True)])
def test_reply_at_the_token_limit_is_continued_up_to_continue_on_limit_times(
    lab, protocol, stream, continue_on_limit, is_complete
):
    lab.load("limit@150*", TOOL_CALL_ANSWER)
    result = run_sdk_turn(
        protocol, create_wrapped_client(protocol, lab.url, continue_on_limit=continue_on_limit), stream=stream
    )
    assert (
        TOOL_CALL_ANSWER.text.startswith(result.text)
        and (result.text == TOOL_CALL_ANSWER.text) == is_complete
    )
    assert (result.finish_reason in ("length", "max_tokens", "incomplete")) != is_complete
    assert (len(lab.requests), result.calls) == (
        min(continue_on_limit + 1, 3),
        get_expected_calls(TOOL_CALL_ANSWER) if is_complete else [],
    )


def test_max_output_tokens_is_restored_when_the_model_restarts_its_answer(lab, protocol):
    lab.load("reset@150 restart*", TEXT_ANSWER)
    limit_argument = {"max_output_tokens" if protocol == "responses" else "max_tokens": 500}
    assert (
        run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url), **limit_argument).text
        == TEXT_ANSWER.text
    )
    assert [request.prompt.ceiling > 490 for request in lab.requests] == [True, False, True]


def test_content_filter_finish_is_not_retried_and_keeps_its_reason(lab, protocol):
    lab.load("reset@50 finish:content_filter@40", TEXT_ANSWER)
    result = run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url))
    assert result.finish_reason in ("content_filter", "refusal", "incomplete") and len(lab.requests) == 2
    assert TEXT_ANSWER.text.startswith(result.text)


@pytest.mark.parametrize("script", ["stall@200", "keepalive@200", "hang", "keepalive@start"])
def test_idle_stream_is_closed_and_resumed(lab, protocol, is_async, script):
    lab.load(script, TEXT_ANSWER)
    client = create_wrapped_client(protocol, lab.url, is_async=is_async, silence_ms=250, first_content_ms=250)
    assert run_sdk_turn(protocol, client).text == TEXT_ANSWER.text
    assert len(lab.requests) > 1


def test_complete_answer_on_an_open_socket_is_not_retried(lab, protocol, is_async):
    lab.load("linger", TEXT_ANSWER)
    assert (
        run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url, is_async=is_async)).text
        == TEXT_ANSWER.text
    )
    assert len(lab.requests) == 1


def test_probe_ends_the_wait_when_the_upstream_accepts_connections(lab, is_async):
    lab.load("outage:0.7@100", REASONING_ANSWER)
    client = create_wrapped_client(
        "chat", lab.url, is_async=is_async, connection_backoff={"initial_delay_ms": 3_600_000}
    )
    client = client.with_options(timeout=30)
    started = time.monotonic()
    assert run_sdk_turn("chat", client).text == REASONING_ANSWER.text
    assert lab.requests[-1].time - started >= 0.7


def test_markup_is_plain_text_when_the_request_has_no_tools(lab, protocol):
    lab.load("markup", Answer(prose(30), "", [ToolCall("write", {"file_path": prose(200)})]))
    assert "DSML" in run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url)).text
    assert len(lab.requests) == 1
