"""A key in the path of an upstream's URL must not reach a client, an event, the status or the output."""

import json
import socket
import sys
from http.client import IncompleteRead
from pathlib import Path
from threading import Thread
from urllib.parse import quote

import pytest

from keepturn.cli import main
from tests.support.exchange_harness import extract_text
from tests.support.relay_harness import (
    CHAT_PATH,
    SSE_HEADERS,
    EchoServer,
    build_chat_event,
    fetch_response,
    send_get,
    send_request,
)
from tests.support.waiting import wait_until

KEY = "Zx81/kq+7Lm2=Pw9Tt4Vv6"
PATH = f"/openai/{quote(KEY, safe='')}/anthropic"
FRAGMENTS = ("Zx81", "7Lm2", "Pw9Tt4Vv6")
ERROR = json.dumps({"error": {"message": f"No route {PATH}/v1 for {KEY}.", "type": "invalid_request_error"}})
MASKED_MESSAGE = "No route /openai/***/anthropic/v1 for ***."


def find_key_fragments(*outputs):
    return [fragment for fragment in FRAGMENTS if fragment.lower() in repr(outputs).lower()]


@pytest.fixture(params=["primary", "fallback"])
def relay(request, start_relay, echo):
    """A relay that reaches `echo` under `PATH`."""
    if request.param == "primary":
        yield start_relay(echo.url + PATH)
        return
    with EchoServer() as primary:
        primary.status = 401
        yield start_relay(primary.url, fallbacks=[{"upstream": echo.url + PATH}])


def test_error_body_and_headers_lose_the_key_and_keep_ordinary_segments(relay, echo, caplog):
    echo.status, echo.chunks = 400, [ERROR.encode()]
    echo.headers = {"x-original-path": f"{PATH}/v1"}
    response = fetch_response(relay.url)
    assert json.loads(response.body)["error"]["message"] == MASKED_MESSAGE
    assert response.headers["x-original-path"] == "/openai/***/anthropic/v1"
    assert "Pw9Tt4Vv6" in echo.requests[0].path
    assert relay.events
    assert find_key_fragments(response.headers.items(), relay.events, caplog.text) == []


def test_error_event_after_text_is_masked(relay, echo):
    echo.headers, echo.chunks = SSE_HEADERS, [build_chat_event("Half"), f"data: {ERROR}\n\n".encode()]
    with pytest.raises(IncompleteRead) as caught:
        fetch_response(relay.url)
    assert MASKED_MESSAGE.encode() in caught.value.partial
    assert find_key_fragments(caught.value.partial) == []


def test_streamed_answer_that_contains_the_key_is_unchanged(relay, echo):
    text = f'The log has {{"error": "{PATH}"}} and {KEY}.'
    echo.headers = SSE_HEADERS
    echo.chunks = [build_chat_event(text), build_chat_event("", "stop"), b"data: [DONE]\n\n"]
    assert extract_text(fetch_response(relay.url).body) == text


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("path", ["/v1/messages", "/v1beta/models/m:generateContent"])
def test_tool_call_with_an_error_argument_is_unchanged(start_relay, echo, path, indent):
    call = {"type": "tool_use", "id": "1", "name": "report", "input": {"error": KEY, "path": PATH}}
    message = {"type": "message", "role": "assistant", "content": [call], "stop_reason": "tool_use"}
    body = json.dumps(message, indent=indent).encode()
    echo.headers, echo.chunks = {"content-type": "application/json"}, [body]
    request = json.dumps({"model": "m", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]})
    assert fetch_response(start_relay(echo.url + PATH).url, path, request.encode()).body == body


def test_redirect_is_relative_to_the_relay_and_has_no_key(start_relay, echo):
    relay = start_relay(echo.url + PATH)
    echo.status, echo.chunks = 307, [f"Moved from {PATH}".encode()]
    echo.headers = {"location": f"moved?from={quote(PATH, safe='')}"}
    response = send_get(relay.url, "/models")
    assert response.status == 307
    assert response.headers["location"] == "/moved?from=%2Fopenai%2F***%2Fanthropic"
    assert response.body == b"Moved from /openai/***/anthropic"
    echo.headers = {"location": f"/login{PATH}"}
    response = send_get(relay.url, "/models")
    assert (response.status, b"/login/openai/***/anthropic" in response.body) == (502, True)


def test_invalid_http_that_echoes_the_request_line_is_masked(start_relay, caplog):
    def respond_with_request_line():
        with server.accept()[0] as connection:
            connection.sendall(connection.recv(65_536).partition(b"\r\n")[0] + b"\r\n\r\n")
            connection.recv(65_536)

    with socket.create_server(("127.0.0.1", 0)) as server:
        Thread(target=respond_with_request_line, daemon=True).start()
        relay = start_relay(
            f"http://127.0.0.1:{server.getsockname()[1]}{PATH}", preset="normal", maxRetries=0
        )
        response = send_get(relay.url, "/models")
    assert (response.status, b"GET /openai/***/anthropic" in response.body) == (502, True)
    assert find_key_fragments(response.body, response.headers.items(), relay.events, caplog.text) == []


def test_serve_output_status_metrics_and_state_files_have_no_key(spawn_cli, echo, capsys, tmp_path):
    echo.status, echo.headers = 429, {"retry-after": "600"}
    echo.chunks = [json.dumps({"error": {"message": f"Rate limit for {PATH}", "code": KEY}}).encode()]
    server = spawn_cli("serve", "--upstream", echo.url + PATH, "--port", "0")
    first_line = server.stdout.readline().decode()
    url = first_line.split()[0]
    assert f"-> {echo.url}/openai/***/anthropic " in first_line
    connection = send_request(url, CHAT_PATH)
    wait_until(lambda: b"RATE_LIMIT" in send_get(url, "/keepturn/status").body)
    pages = [send_get(url, f"/keepturn/{name}").body for name in ("status", "metrics")]
    assert main(["status"]) == 0
    connection.close()
    server.terminate()
    stdout, stderr = server.communicate()
    state_files = [path.read_bytes() for path in (tmp_path / "state").rglob("*") if path.is_file()]
    assert b"RATE_LIMIT" in stdout and state_files
    assert find_key_fragments(pages, capsys.readouterr(), stdout, stderr, state_files) == []


def test_run_gives_the_command_a_working_base_url_without_the_key(spawn_cli, echo):
    code = (
        "import os, urllib.request as http; url = os.environ['LLM_URL']; print(url, http.urlopen(url).read())"
    )
    flags = ("--upstream", echo.url + PATH, "--variable", "LLM_URL", "--log", "log")
    output = spawn_cli("run", *flags, "--", sys.executable, "-c", code).communicate()
    dry_run = spawn_cli("run", *flags, "--dry-run", "--", sys.executable).communicate()
    assert output[0].strip().endswith(b"/openai/---/anthropic b'hello'")
    assert "Pw9Tt4Vv6" in echo.requests[0].path
    assert b"/openai/***/anthropic" in dry_run[0]
    assert find_key_fragments(output, dry_run, Path("log").read_text()) == []
