import json
import socket
from http.client import IncompleteRead
from urllib.parse import quote

import pytest

from keepturn.relay import upstream_client
from tests.support.exchange_harness import extract_text
from tests.support.relay_harness import (
    CHAT_PATH,
    NO_RETRIES,
    SSE_HEADERS,
    EchoServer,
    build_chat_event,
    fetch_response,
    send_get,
)

KEY = "sk-held/by+the&relay=0123456789"
ENCODED_KEY = quote(KEY, safe="")
ERROR = json.dumps({"error": {"message": f"Incorrect key {KEY}.", "type": "invalid_request_error"}}).encode()


@pytest.fixture(params=["the upstream's query", "a fallback's variable", "a fallback's query"])
def relay(request, start_relay, echo, monkeypatch):
    """A relay for each source of `KEY`, with `echo` as the upstream that receives it."""
    monkeypatch.setenv("FALLBACK_KEY", KEY)
    with EchoServer() as primary:
        primary.status = 401
        yield {
            "the upstream's query": lambda: start_relay(f"{echo.url}?key={ENCODED_KEY}"),
            "a fallback's variable": lambda: start_relay(
                primary.url, fallbacks=[{"upstream": echo.url, "keyEnv": "FALLBACK_KEY"}]
            ),
            "a fallback's query": lambda: start_relay(
                primary.url, fallbacks=[{"upstream": f"{echo.url}?k={ENCODED_KEY}"}]
            ),
        }[request.param]()


def test_error_body_and_headers_are_masked(relay, echo):
    echo.status, echo.headers, echo.chunks = 400, {"x-original-url": f"/v1?key={ENCODED_KEY}&a=1"}, [ERROR]
    response = fetch_response(relay.url)
    assert json.loads(response.body)["error"]["message"] == "Incorrect key ***."
    assert (response.status, response.headers["x-original-url"]) == (400, "/v1?key=***&a=1")


def test_error_event_after_text_is_masked(relay, echo):
    echo.headers, echo.chunks = SSE_HEADERS, [build_chat_event("Half"), b"data: %b\n\n" % ERROR]
    with pytest.raises(IncompleteRead) as caught:
        fetch_response(relay.url)
    assert b"Incorrect key ***." in caught.value.partial
    assert b"0123456789" not in caught.value.partial


def test_answer_is_unchanged_and_its_headers_are_masked(relay, echo):
    text = f'Your .env has {KEY}, and the log says {{"error": "{KEY}"}}.'
    echo.headers = {**SSE_HEADERS, "x-key": KEY}
    echo.chunks = [build_chat_event(text), build_chat_event("", "stop"), b"data: [DONE]\n\n"]
    response = fetch_response(relay.url)
    assert (extract_text(response.body), response.headers["x-key"]) == (text, "***")


def test_passthrough_json_error_is_masked_and_file_is_unchanged(start_relay, echo):
    relay = start_relay(f"{echo.url}?key={ENCODED_KEY}")
    echo.headers, echo.chunks = {"content-type": "application/json"}, [ERROR[:50], ERROR[50:]]
    assert send_get(relay.url, "/models").body == ERROR.replace(KEY.encode(), b"***")
    echo.headers = {"content-type": "application/octet-stream"}
    assert send_get(relay.url, "/files/1/content").body == ERROR


def test_redirect_is_rewritten_without_the_query_key(start_relay, echo):
    relay = start_relay(f"{echo.url}/v1?key=SECRET")
    echo.status = 307
    for location, expected in [("/v1/moved?key=SECRET&a=1", "/moved?a=1"), ("#top", "/models?b=2")]:
        echo.headers = {"location": location}
        assert send_get(relay.url, "/models?b=2").headers["location"] == expected
    echo.headers = {"location": "http://elsewhere.invalid/SECRET?key=SECRET"}
    response = send_get(relay.url, "/models")
    assert (response.status, b"SECRET" in response.body) == (502, False)


def test_connect_timeout_message_has_only_the_host(start_relay, monkeypatch):
    monkeypatch.setattr(upstream_client, "CONNECT_TIMEOUT", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as idle_server:  # it never starts the TLS handshake
        address = f"127.0.0.1:{idle_server.getsockname()[1]}"
        response = fetch_response(
            start_relay(f"https://{address}/in-path?key=abc", **NO_RETRIES).url, CHAT_PATH
        )
    message = json.loads(response.body)["error"]["message"]
    assert (address in message, "abc" in message, "in-path" in message) == (True, False, False)
