import anthropic
import openai
import pytest

from keepturn.lab import Answer, ToolCall, prose
from tests.support.sdk_clients import PROTOCOLS, USER_MESSAGE, get_expected_calls

pytestmark = pytest.mark.parametrize("protocol", PROTOCOLS)

ERRORS = (anthropic.APIStatusError, openai.APIStatusError)
CALLS = (ToolCall("write", {"path": "a b", "text": "雪\n"}), ToolCall("list"))
FULL = Answer(prose(30) + " 你好\u2028\n", prose(10, seed=1), CALLS, after_tools="Written.")
TOOLS = {"extra_body": {"tools": [{"name": "write"}]}}


@pytest.mark.parametrize("stream", [True, False])
def test_turn_with_tools_is_complete_and_passes_strict_mode(lab, send_request, protocol, stream):
    lab.load(answer=FULL)
    lab.strict = True
    first = send_request(protocol, stream=stream, **TOOLS)
    assert (first.text, first.reasoning, first.calls) == (FULL.text, FULL.reasoning, get_expected_calls(FULL))
    assert lab.billed == FULL.size
    assert (
        send_request(protocol, [USER_MESSAGE, *first.next_messages], stream=stream, **TOOLS).text
        == "Written."
    )
    assert [request.protocol for request in lab.requests] == [protocol] * 2


def test_each_round_of_tools_gets_the_next_answer(lab, send_request, protocol):
    lab.load(answer=Answer("One", tool_calls=CALLS, after_tools=Answer("Two", "", CALLS, "Three")))
    history, texts = [USER_MESSAGE], []
    for _ in range(3):
        reply = send_request(protocol, history)
        history += reply.next_messages
        texts.append(reply.text)
    assert texts == ["One", "Two", "Three"]


@pytest.mark.parametrize(("script", "max_tokens"), [("ok", 5), ("limit@5", 100)])
def test_response_stops_at_the_token_limit(lab, send_request, protocol, script, max_tokens):
    lab.load(script, Answer(prose(30)))
    reply = send_request(protocol, stream=False, max_tokens=max_tokens)
    assert reply.text.split() == lab.answer.text.split()[:5]
    assert (
        reply.finish_reason
        == {"messages": "max_tokens", "chat": "length", "responses": "incomplete"}[protocol]
    )


def test_failures_raise_the_sdks_own_errors(lab, send_request, protocol):
    lab.load("429:2 402 418")
    for status, expected_message, retry_after in [
        (429, "Rate limit", "2"),
        (402, "Balance", None),
        (418, "refused", None),
    ]:
        with pytest.raises(ERRORS, match=expected_message) as caught:
            send_request(protocol)
        assert caught.value.status_code == status
        assert caught.value.response.headers.get("retry-after") == retry_after
    assert lab.billed == 0


def test_an_error_event_raises(lab, send_request, protocol):
    lab.load("error@3", FULL)
    with pytest.raises((anthropic.APIError, openai.APIError), match="Overloaded"):
        send_request(protocol)


def test_empty_replies_have_a_normal_finish_reason(lab, send_request, protocol):
    lab.load("empty reasoning-only", FULL)
    for reasoning in ("", FULL.reasoning):
        reply = send_request(protocol)
        assert (reply.text, reply.reasoning, reply.calls) == ("", reasoning, [])
        assert reply.finish_reason in ("end_turn", "stop", "completed")


def test_only_strict_mode_refuses_a_prefill(lab, send_request, protocol):
    lab.load(answer=Answer("One two three"))
    messages = [USER_MESSAGE, {"role": "assistant", "content": "One"}]
    assert send_request(protocol, messages).text == " two three"
    lab.strict = True
    with pytest.raises(ERRORS, match="does not support assistant message prefill"):
        send_request(protocol, messages)


def test_strict_mode_rejects_modified_reasoning(lab, send_request, protocol):
    lab.strict = True
    corruptions = {
        "messages": [
            ({"thinking": "edited"}, "Invalid `signature`"),
            ({"signature": ""}, "Invalid `signature`"),
            ({"signature": None}, "Field required"),
        ],
        "chat": [({"reasoning_content": None}, "must be passed back")],
        "responses": [
            ({"encrypted_content": "edited"}, "could not be verified"),
            ({"id": "rs_other"}, "could not be verified"),
            ({"encrypted_content": None}, "not found"),
        ],
    }
    for corruption, expected_message in corruptions[protocol]:
        lab.load(answer=FULL)
        history = send_request(protocol, **TOOLS).next_messages
        (history[0]["content"][0] if protocol == "messages" else history[0]).update(corruption)
        with pytest.raises(ERRORS, match=expected_message):
            send_request(protocol, [USER_MESSAGE, *history], **TOOLS)
        assert lab.requests[-1].step == "refused"
