import base64
import json

import pytest

from keepturn.wire.http import HttpRequest, ResponseHead
from tests.support.exchange_harness import REFUSED, RESET, ExchangeHarness, build_request, encode_events
from tests.support.wire_samples import MESSAGE_START


def encode_bedrock_events(*events):
    return b"".join(
        b'\0\0:event-type\0{"bytes":"%b"}\0' % base64.b64encode(json.dumps(event).encode())
        for event in events
    )


@pytest.mark.parametrize(
    ("path", "start", "end"),
    [
        (
            "m:streamGenerateContent",
            encode_events({"candidates": [{}]}),
            encode_events({"candidates": [{"finishReason": "STOP"}]}),
        ),
        (
            "m/invoke-with-response-stream",
            encode_bedrock_events(MESSAGE_START),
            encode_bedrock_events({"type": "message_stop"}),
        ),
    ],
)
def test_gemini_and_bedrock_streams_are_retried_before_content_and_aborted_if_truncated(path, start, end):
    client_request = HttpRequest("POST", f"https://primary.test/{path}", [], b"{}")
    result = ExchangeHarness().run_exchange(
        client_request, ResponseHead(500, []), ResponseHead(504, []), RESET, [start, end]
    )
    assert (result.data, result.end.is_recovered, len(result.events)) == (start + end, True, 3)
    assert ExchangeHarness().run_exchange(client_request, start).end.should_abort


@pytest.mark.parametrize(
    "client_request",
    [
        build_request("responses", conversation="conv_1"),
        build_request("responses", background=True),
        build_request("responses", tools=[{"type": "mcp"}]),
        build_request("messages", mcp_servers=[{"name": "bank"}]),
        HttpRequest("POST", "https://primary.test/v1/batches", [], b"{}"),
        HttpRequest("POST", "https://primary.test/v1/threads/t/messages", [], b"{}"),
    ],
)
def test_request_with_side_effects_is_retried_only_if_it_was_not_processed(client_request):
    for ambiguous_failure in (RESET, ResponseHead(500, []), ResponseHead(504, [])):
        assert len(ExchangeHarness().run_exchange(client_request, ambiguous_failure).requests) == 1
    assert (
        len(
            ExchangeHarness()
            .run_exchange(client_request, REFUSED, ResponseHead(429, []), ResponseHead(503, []), RESET)
            .requests
        )
        == 4
    )


@pytest.mark.parametrize(("method", "path"), [("GET", "models"), ("POST", "embeddings")])
def test_other_endpoints_without_side_effects_are_retried(method, path):
    client_request = HttpRequest(method, f"https://primary.test/v1/{path}", [], b"")
    assert (
        ExchangeHarness().run_exchange(client_request, RESET, ResponseHead(500, []), b"anything").data
        == b"anything"
    )
    missing = ExchangeHarness().run_exchange(client_request, [ResponseHead(404, []), b"none"])
    assert (missing.head, missing.data, missing.events) == (ResponseHead(404, []), b"none", [])
