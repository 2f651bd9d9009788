"""Attempts that may have been billed and made no progress share one small budget."""

import json

import pytest

from keepturn.engine.retry.billing import MAX_BILLED_RETRIES
from keepturn.engine.settings import PRESETS
from keepturn.lab import prose
from keepturn.wire.exchange.factory import create_exchange
from keepturn.wire.http import ResponseHead
from tests.support.exchange_harness import RESET, ExchangeHarness, build_chunk, build_request, encode_events
from tests.support.sdk_clients import TOOLS
from tests.support.wire_samples import MAX_BILLED_ATTEMPTS, respond_per_attempt

SERVER_ERROR = {"error": {"message": "The worker died", "type": "server_error"}}


def build_call_chunk(arguments):
    return build_chunk(
        tool_calls=[{"index": 0, "id": "c", "function": {"name": "write", "arguments": arguments}}]
    )


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "ending",
    [encode_events(SERVER_ERROR), encode_events(build_chunk("error"), "[DONE]"), RESET],
    ids=range(3),
)
@pytest.mark.parametrize("is_call", [True, False])
def test_discarded_output_counts_against_the_budget_under_every_preset(preset, ending, is_call):
    def build_response(number):
        prefix = f'{{"key{number}": "{prose(700, number)}'
        return [encode_events(build_call_chunk(prefix) if is_call else build_chunk(content=prefix)), ending]

    extra = {"tools": TOOLS["chat"]} if is_call else {"response_format": {"type": "json_object"}}
    result = ExchangeHarness(preset=preset).run_exchange(
        build_request("chat", **extra), respond_per_attempt(build_response)
    )
    # The first attempt may have made progress.
    assert result.end.has_failed and len(result.requests) <= 1 + MAX_BILLED_ATTEMPTS


@pytest.mark.parametrize("preset", PRESETS)
def test_fallbacks_share_one_billing_budget(preset):
    harness = ExchangeHarness(
        preset=preset, fallbacks=[{"model": "b"}, {"model": "c"}], fallback_patience_ms=0
    )
    result = harness.run_exchange(
        build_request("chat", n=1),
        respond_per_attempt(lambda _: encode_events(build_call_chunk("[1"), build_chunk("tool_calls"))),
    )
    assert len(result.requests) <= MAX_BILLED_ATTEMPTS + 2 and {body["model"] for body in result.bodies} == {
        "lab",
        "b",
        "c",
    }


@pytest.mark.parametrize(
    "response", [[1, ResponseHead(504, [])], [30, ResponseHead(503, [])], [30, ResponseHead(429, [])]]
)
def test_fast_504_and_slow_503_or_429_are_retried_for_15_minutes(response):
    (harness := ExchangeHarness()).run_exchange(build_request("chat"), response)
    assert harness.now >= 900


@pytest.mark.parametrize("settings", [{}, {"max_retries": 2}, {"max_retries": 8}])
def test_exhausted_budget_error_reports_the_cause_attempt_count_and_wasted_output(settings):
    result = ExchangeHarness(**settings).run_exchange(
        build_request("chat"), encode_events(build_call_chunk("[" * 1000), build_chunk("tool_calls"))
    )
    attempt_count, message = (
        1 + settings.get("max_retries", MAX_BILLED_RETRIES),
        json.loads(result.data)["error"]["message"],
    )
    assert len(result.requests) == attempt_count and message.startswith("A tool call was incomplete")
    assert (
        f"{attempt_count} attempts may have been billed" in message
        and f"{attempt_count},000 characters" in message
    )
    assert len({(event.request_id, event.model) for event in result.events}) == 1
    assert [event.wasted for event in result.events] == [1000] * attempt_count


def test_server_side_tool_call_parse_error_counts_as_billed():
    error_body = {
        "error": {
            "code": 500,
            "message": "Failed to parse tool call arguments as JSON",
            "type": "server_error",
        }
    }
    assert (
        len(
            ExchangeHarness()
            .run_exchange(build_request("chat"), [ResponseHead(500, []), json.dumps(error_body).encode()])
            .requests
        )
        == MAX_BILLED_ATTEMPTS
    )


def test_client_retry_of_a_failed_request_gets_one_attempt():
    harness, response = ExchangeHarness(), [encode_events(build_chunk(content="A")), RESET]
    assert [len(harness.run_exchange(build_request("chat"), response).requests) for _ in range(4)] == [
        MAX_BILLED_ATTEMPTS,
        1,
        1,
        1,
    ]
    assert (
        len(harness.run_exchange(build_request("chat", user="another"), response).requests)
        == MAX_BILLED_ATTEMPTS
    )
    harness.now += 3600
    assert len(harness.run_exchange(build_request("chat"), response).requests) == MAX_BILLED_ATTEMPTS


def test_client_retry_of_a_request_that_made_progress_inherits_the_exhausted_budget():
    harness, start = ExchangeHarness(), [encode_events(build_chunk(content=prose(400))), RESET]
    no_progress = [encode_events(build_chunk(reasoning_content="Hmm")), RESET]
    assert [
        len(harness.run_exchange(build_request("chat"), start, no_progress).requests) for _ in range(3)
    ] == [
        1 + MAX_BILLED_ATTEMPTS,
        2,
        2,
    ]


def test_attempts_abandoned_by_a_client_timeout_count_as_billed():
    harness = ExchangeHarness()
    for _ in range(4):
        (exchange := create_exchange(harness.upstreams, build_request("chat"))).begin_attempt()
        harness.now += 600
        exchange.cancel_request()
    assert (
        len(harness.run_exchange(build_request("chat"), [60, ResponseHead(504, [])]).requests)
        == MAX_BILLED_ATTEMPTS - 4
    )
