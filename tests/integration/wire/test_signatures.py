import json

from keepturn.lab import Answer
from keepturn.wire.http import HttpRequest
from keepturn.wire.requests import envelopes
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_request,
    capture_response,
    parse_with_sdk,
    truncate_before,
)
from tests.support.sdk_clients import USER_MESSAGE
from tests.support.wire_samples import PAYMENT_REQUIRED


def test_diverged_reasoning_is_restored_to_its_signed_form_in_the_next_request():
    other_answer = Answer("Yes.", reasoning="A wholly different thought about the matter.")
    client_request = build_request("messages", tools=[{}], thinking={"type": "enabled"})
    second = capture_response("messages", other_answer)
    result = ExchangeHarness().run_exchange(
        client_request, [truncate_before(capture_response("messages"), b" winter"), RESET], second
    )
    delivered = parse_with_sdk("messages", result.data)
    assert delivered.reasoning == "Something memorable about\n\n" + other_answer.reasoning
    for path in ("", "/count_tokens"):
        body = build_request("messages", messages=[USER_MESSAGE, *delivered.next_messages]).body
        next_turn = ExchangeHarness().run_exchange(
            HttpRequest("POST", client_request.url + path, [], body), second
        )
        assert next_turn.bodies[0]["messages"][1] == parse_with_sdk("messages", second).next_messages[0]


def test_block_with_malformed_signature_envelope_is_removed():
    blocks = [{"type": "thinking", "signature": f"{envelopes.PREFIX}???"}, {"type": "text", "text": "Hi"}]
    client_request = build_request(
        "messages", messages=[USER_MESSAGE, {"role": "assistant", "content": blocks}, USER_MESSAGE]
    )
    assert (
        ExchangeHarness()
        .run_exchange(client_request, capture_response("messages"))
        .bodies[0]["messages"][1]["content"]
        == blocks[1:]
    )


def test_signatures_in_chat_messages_are_not_sent_to_a_fallback():
    call = {"id": "a", "extra_content": {"google": {"thought_signature": "signed"}}}
    details = [{"type": "reasoning.encrypted", "data": "signed"}]
    assistant_message = {
        "role": "assistant",
        "reasoning_content": "plain",
        "tool_calls": [call],
        "reasoning_details": details,
    }
    result = ExchangeHarness(fallbacks=[{"model": "b"}]).run_exchange(
        build_request("chat", messages=[assistant_message]), PAYMENT_REQUIRED, capture_response("chat")
    )
    assert "signed" not in json.dumps(result.bodies[1]) and "plain" in json.dumps(result.bodies[1])
