"""Without the deadline, each wait in these tests would last ten minutes or more."""

import time
from contextlib import nullcontext, suppress

import anthropic
import openai
import pytest

import keepturn
from tests.support.faults import TEXT_ANSWER
from tests.support.sdk_clients import SDK_ERRORS, USER_MESSAGE, create_wrapped_client, run_sdk_turn
from tests.support.waiting import wait_until

LONG_TIMEOUTS = {"silence_ms": 600_000, "first_content_ms": 600_000}


@pytest.mark.parametrize("script", ["503*", "429*", "drop*", "reset@100*", "html-200*"])
def test_max_retries_0_sends_one_attempt(lab, protocol, is_async, script):
    lab.load(script, TEXT_ANSWER)
    client = create_wrapped_client(protocol, lab.url, is_async=is_async).with_options(max_retries=0)
    with pytest.raises(SDK_ERRORS):
        run_sdk_turn(protocol, client.with_options(timeout=60))
    assert len(lab.requests) == 1


@pytest.mark.parametrize("script", ["404*", "empty*", "limit@50*", "overflow*"])
def test_max_retries_0_disables_fallback_continuation_and_repair(lab, script):
    lab.load(script, TEXT_ANSWER)
    client = create_wrapped_client("chat", lab.url, fallbacks=[{"model": "fallback"}], continue_on_limit=2)
    with suppress(*SDK_ERRORS):
        run_sdk_turn("chat", client.with_options(max_retries=0))
    assert len(lab.requests) == 1


def test_max_retries_applies_only_to_the_copy(lab):
    client = create_wrapped_client("chat", lab.url)
    lab.load("503*3", TEXT_ANSWER)
    with pytest.raises(openai.InternalServerError):
        run_sdk_turn("chat", client.with_options(max_retries=1))
    assert len(lab.requests) == 2
    lab.load("503*3", TEXT_ANSWER)
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text


@pytest.mark.parametrize("script", ["hang*", "stall@50*", "keepalive@50*", "pace:50", "reset@50 hang*"])
@pytest.mark.parametrize("source", ["block", "setting"])
def test_deadline_ends_the_call_and_closes_its_request(lab, is_async, script, source):
    expected_request_count = len(script.split())
    for seconds in (0.4, 1.6, 6.4):  # on a busy machine, a short deadline can pass before the last request
        lab.load(script, TEXT_ANSWER)
        events, settings = [], {"deadlineMs": int(seconds * 1000)} if source == "setting" else {}
        client = create_wrapped_client(
            "chat", lab.url, is_async=is_async, on_event=events.append, **LONG_TIMEOUTS | settings
        )
        started_at = time.monotonic()
        with nullcontext() if settings else keepturn.deadline(seconds), pytest.raises(SDK_ERRORS):
            run_sdk_turn("chat", client)
        elapsed = time.monotonic() - started_at
        if len(lab.requests) >= len(events) >= expected_request_count:
            break
    assert len(lab.requests) == len(events) == expected_request_count
    assert (events[-1].action, events[-1].code) == (keepturn.Action.GIVE_UP, "DEADLINE")
    assert elapsed >= seconds
    wait_until(lambda: lab.requests[-1].client_closed)


def test_wait_past_the_deadline_is_not_started(lab, protocol, is_async):
    lab.load("429:900", TEXT_ANSWER)
    with keepturn.deadline(600), pytest.raises((openai.RateLimitError, anthropic.RateLimitError)):
        run_sdk_turn(protocol, create_wrapped_client(protocol, lab.url, is_async=is_async))
    assert len(lab.requests) == 1


def test_earliest_deadline_applies_only_inside_its_block(lab):
    client = create_wrapped_client("chat", lab.url, deadline_ms=3_600_000, **LONG_TIMEOUTS)
    lab.load("hang*", TEXT_ANSWER)
    with keepturn.deadline(0.3), keepturn.deadline(3600), pytest.raises(openai.APITimeoutError):
        client.chat.completions.create(model="lab", messages=[USER_MESSAGE])
    lab.load("503 reset@100", TEXT_ANSWER)
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text


def test_request_is_not_sent_after_the_deadline(lab):
    with keepturn.deadline(0), pytest.raises(openai.APITimeoutError):
        run_sdk_turn("chat", create_wrapped_client("chat", lab.url))
    assert not lab.requests


def test_route_header_names_the_fallback_that_responded(lab, fallback_lab):
    client = create_wrapped_client("chat", lab.url, fallbacks=[{"upstream": f"{fallback_lab.url}/v1"}])
    lab.load("ok 404*", TEXT_ANSWER)
    create_completion = client.chat.completions.with_raw_response.create
    routes = [
        create_completion(model="lab", messages=[USER_MESSAGE]).headers.get("keepturn-route")
        for _ in range(2)
    ]
    assert routes == [None, f"127.0.0.1:{fallback_lab.port}"]
