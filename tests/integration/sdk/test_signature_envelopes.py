"""The lab is in strict mode: it validates signatures, their history, prefills and returned reasoning."""

import json
from dataclasses import replace

import pytest

from keepturn.lab import Lab, prose
from tests.support.faults import TOOL_CALL_ANSWER
from tests.support.sdk_clients import (
    TOOLS,
    USER_MESSAGE,
    create_wrapped_client,
    get_expected_calls,
    run_sdk_turn,
)

ANSWER = replace(TOOL_CALL_ANSWER, text=prose(60), reasoning=prose(90, seed=1))
TRUNCATION_SCRIPTS = (
    *("reset@start", "reset@reasoning:30", "reset@0", "reset@30", "reset@tool", "reset@end"),
    *("reset@reasoning:30*2", "reset@reasoning:20 reset@reasoning:50", "reset@reasoning:30 reset@30"),
    *("reasoning-only", "reset@30 bad-json"),
)


@pytest.fixture
def fallback_lab():
    with Lab(strict=True) as lab:
        yield lab


def run_second_turn(protocol, client, first):
    return run_sdk_turn(protocol, client, [USER_MESSAGE, *first.next_messages], tools=TOOLS[protocol])


@pytest.mark.parametrize("script", TRUNCATION_SCRIPTS)
def test_next_turn_is_accepted_after_truncation(lab, protocol, script):
    lab.load(script, ANSWER)
    first = run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url), tools=TOOLS[protocol])
    assert (first.text, first.calls) == (ANSWER.text, get_expected_calls(ANSWER))
    # A new client simulates a restart: only the history is shared with the first turn.
    assert (
        run_second_turn(protocol, create_wrapped_client(protocol, lab.url), first).text == ANSWER.after_tools
    )
    assert "refused" not in [request.step for request in lab.requests]
    assert "keepturn-seal" not in json.dumps(lab.requests[-1].body)


def test_truncated_adaptive_thinking_is_not_billed_twice(lab):
    lab.load("reset@reasoning:30", ANSWER)
    run_sdk_turn(
        "messages",
        create_wrapped_client("messages", lab.url),
        tools=TOOLS["messages"],
        thinking={"type": "adaptive"},
    )
    assert lab.billed == ANSWER.size


def test_truncated_thinking_with_fixed_budget_is_regenerated_and_signed(lab):
    lab.load("reset@reasoning:30", ANSWER)
    client = create_wrapped_client("messages", lab.url)
    run_second_turn(
        "messages",
        client,
        run_sdk_turn(
            "messages", client, tools=TOOLS["messages"], thinking={"type": "enabled", "budget_tokens": 2000}
        ),
    )
    assert lab.requests[-1].body["messages"][1]["content"][0]["thinking"] == ANSWER.reasoning


def count_signatures(request):
    body = json.dumps(request.body)
    return body.count('"signature"') + body.count('"encrypted_content"')


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", ["messages", "responses"])
def test_signed_reasoning_is_sent_only_to_its_signing_route(lab, fallback_lab, protocol, stream):
    def create_client():
        return create_wrapped_client(protocol, lab.url, fallbacks=[{"upstream": fallback_lab.url}])

    lab.load("402 ok 402", ANSWER)
    fallback_lab.load("", ANSWER)
    fallback_result = run_sdk_turn(protocol, create_client(), stream=stream, tools=TOOLS[protocol])
    run_second_turn(protocol, create_client(), fallback_result)
    assert count_signatures(lab.requests[-1]) == 0
    run_second_turn(protocol, create_client(), fallback_result)
    assert count_signatures(fallback_lab.requests[-1]) == 1

    lab.load("ok 402", ANSWER)
    run_second_turn(
        protocol,
        create_client(),
        run_sdk_turn(protocol, create_client(), stream=stream, tools=TOOLS[protocol]),
    )
    assert count_signatures(fallback_lab.requests[-1]) == 0
    assert "refused" not in [request.step for request in lab.requests + fallback_lab.requests]


def test_truncated_response_continues_on_fallback_with_fallback_key(lab, fallback_lab, protocol, monkeypatch):
    monkeypatch.setenv("FALLBACK_KEY", "fallback-key")
    fallback = {"upstream": f"{fallback_lab.url}/v1", "model": "fallback", "key_env": "FALLBACK_KEY"}
    client = create_wrapped_client(protocol, lab.url, fallbacks=[fallback])
    client = client.with_options(default_headers={"cookie": "primary-c", "x-gateway-secret": "primary-s"})
    lab.load("reset@30 402*", ANSWER)
    fallback_lab.load("", ANSWER)
    result = run_sdk_turn(protocol, client, tools=TOOLS[protocol])
    assert (result.text, result.calls) == (ANSWER.text, get_expected_calls(ANSWER))
    (request,) = fallback_lab.requests
    assert request.continuation and request.body["model"] == "fallback"
    assert "fallback-key" in str(request.headers) and "primary" not in str(request.headers)

    assert run_second_turn(protocol, client, result).text == ANSWER.after_tools
    assert len(lab.requests) == 2, "the second turn must skip the failed primary"
