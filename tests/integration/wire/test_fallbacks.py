import json

import pytest

from keepturn.lab import Answer
from keepturn.wire.http import HttpRequest, ResponseHead, index_headers
from tests.support.exchange_harness import (
    REFUSED,
    ExchangeHarness,
    build_request,
    capture_response,
    encode_events,
    parse_events,
    truncate_before,
)
from tests.support.wire_samples import PAYMENT_REQUIRED, SAMPLE_TEXT

FALLBACK_ENVIRON = {"FALLBACK": "fallback-key"}


@pytest.mark.parametrize(
    ("protocol", "upstream", "url"),
    [
        ("chat", "https://fallback.test", "https://fallback.test/v1/chat/completions"),
        ("chat", "https://fallback.test/api/v4/", "https://fallback.test/api/v4/chat/completions"),
        ("messages", "https://fallback.test/anthropic", "https://fallback.test/anthropic/v1/messages"),
        ("messages", "https://fallback.test/v1", "https://fallback.test/v1/messages"),
    ],
)
def test_fallback_request_omits_credentials_and_headers_of_the_primary(protocol, upstream, url):
    secrets = [
        (name, "secret") for name in ("X-Api-Key", "Cookie", "OpenAI-Organization", "X-Custom", "Host")
    ]
    client_request = build_request(protocol, headers=[*secrets, ("anthropic-version", "1")])
    client_request = HttpRequest(
        "POST", client_request.url + "?key=secret&beta=true", client_request.headers, client_request.body
    )
    fallback_head = ResponseHead(200, [("Set-Cookie", "fallback=1"), ("x-request-id", "1")])
    harness = ExchangeHarness(FALLBACK_ENVIRON, fallbacks=[{"upstream": upstream, "keyEnv": "FALLBACK"}])
    result = harness.run_exchange(
        client_request, PAYMENT_REQUIRED, [fallback_head, capture_response(protocol)]
    )
    assert result.requests[1].url == url + "?beta=true"
    assert index_headers(result.requests[1].headers) == {
        "anthropic-version": "1",
        "x-api-key": "fallback-key",
    }
    assert result.head.headers == [("x-request-id", "1"), ("keepturn-route", "fallback.test/FALLBACK")]


def test_fallback_without_upstream_changes_only_the_model_or_the_key():
    headers = [("Authorization", "Bearer first"), ("OpenAI-Project", "p"), ("X-Title", "app")]
    harness = ExchangeHarness(FALLBACK_ENVIRON, fallbacks=[{"model": "small"}, {"keyEnv": "FALLBACK"}])
    result = harness.run_exchange(
        build_request("chat", headers=headers), PAYMENT_REQUIRED, PAYMENT_REQUIRED, capture_response("chat")
    )
    assert len({request.url for request in result.requests}) == 1
    assert [body["model"] for body in result.bodies] == ["lab", "small", "lab"]
    assert result.requests[1].headers == headers
    assert index_headers(result.requests[2].headers) == {
        "authorization": "Bearer fallback-key",
        "x-title": "app",
    }


def test_requests_return_to_the_primary_after_its_circuit_breaker_times_out():
    harness, complete = (
        ExchangeHarness(fallbacks=[{"upstream": "https://fallback.test"}]),
        capture_response("chat"),
    )
    assert (
        "fallback" in harness.run_exchange(build_request("chat"), *[REFUSED] * 4, complete).requests[-1].url
    )
    assert "fallback" in harness.run_exchange(build_request("chat"), complete).requests[0].url
    harness.now += 60
    assert "primary" in harness.run_exchange(build_request("chat"), complete).requests[0].url


def test_stored_conversation_is_never_referenced_on_another_upstream():
    harness, complete = (
        ExchangeHarness(fallbacks=[{"upstream": "https://fallback.test"}]),
        capture_response("responses"),
    )
    result = harness.run_exchange(build_request("responses", previous_response_id="resp_0"), PAYMENT_REQUIRED)
    assert result.end.has_failed and all("primary" in request.url for request in result.requests)
    response_id = parse_events(
        harness.run_exchange(build_request("responses"), PAYMENT_REQUIRED, complete).data
    )[0]["response"]["id"]
    harness.now += 600
    (next_turn,) = harness.run_exchange(
        build_request("responses", previous_response_id=response_id), complete
    ).bodies
    assert "previous_response_id" not in next_turn and "Snow fell" in json.dumps(next_turn["input"])


def test_policy_violation_during_a_stream_is_not_retried_on_a_fallback():
    failed = {
        "type": "response.failed",
        "response": {"error": {"code": "misalignment_policy_violation", "message": "No."}},
    }
    truncated = truncate_before(capture_response("responses", Answer(SAMPLE_TEXT)), b" 3.") + encode_events(
        failed
    )
    result = ExchangeHarness(fallbacks=[{"model": "b"}]).run_exchange(build_request("responses"), truncated)
    assert len(result.requests) == 1
    assert parse_events(result.data)[-1]["response"]["error"]["code"] == "misalignment_policy_violation"
