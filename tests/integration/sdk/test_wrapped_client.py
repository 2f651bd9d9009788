import gc
import gzip
import json
import socket
import subprocess
import sys

import anthropic
import openai
import psutil
import pytest

import keepturn
from keepturn.lab import Reply
from tests.support.exchange_harness import capture_response, truncate_before
from tests.support.faults import TEXT_ANSWER
from tests.support.sdk_clients import (
    FAST_RETRIES,
    USER_MESSAGE,
    create_unwrapped_client,
    create_wrapped_client,
    httpx,
    run_sdk_turn,
)

UNREACHABLE_URL = "http://model.invalid"


def test_wrapped_client_keeps_type_and_options_and_original_is_unchanged(lab, protocol):
    original = create_unwrapped_client(
        protocol, lab.url, timeout=77, default_headers={"x-team": "blue"}, max_retries=1
    )
    client = keepturn.wrap(original, **FAST_RETRIES)
    assert (type(client), client.base_url, client.timeout) == (type(original), original.base_url, 77)
    assert (client.max_retries, original.max_retries) == (1, 1)
    lab.load("end@100 ok 400", TEXT_ANSWER)
    assert run_sdk_turn(protocol, client.with_options(timeout=50)).text == TEXT_ANSWER.text
    assert all(request.headers["x-team"] == "blue" for request in lab.requests)
    with pytest.raises((openai.BadRequestError, anthropic.BadRequestError)) as raised:
        run_sdk_turn(protocol, original)
    assert "x-should-retry" not in raised.value.response.headers


@pytest.mark.parametrize("closed", ["original", "wrapped"])
def test_stream_continues_when_the_other_client_is_closed(lab, closed):
    events = []
    original = create_unwrapped_client("chat", lab.url)
    clients = {"original": original, "wrapped": keepturn.wrap(original, on_event=events.append)}
    closing, (other,) = clients.pop(closed), clients.values()
    lab.load("stall:0.3@100", TEXT_ANSWER)
    chunks = other.chat.completions.create(model="lab", messages=[USER_MESSAGE], stream=True)
    closing.close()
    assert "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices) == TEXT_ANSWER.text
    assert len(events) == (closed == "original"), "the connections are the original's"


def test_custom_transport_and_hooks_are_used_and_not_closed():
    class CustomTransport(httpx.MockTransport):
        def close(self):
            raise AssertionError("it belongs to the original")

    complete_stream, seen = capture_response("chat", TEXT_ANSWER), []
    replies = iter([truncate_before(complete_stream, b" 9."), complete_stream])
    transport = CustomTransport(lambda request: httpx.Response(200, content=next(replies)))
    http = httpx.Client(mounts={UNREACHABLE_URL: transport}, event_hooks={"response": [seen.append]})
    with keepturn.wrap(create_unwrapped_client("chat", UNREACHABLE_URL, http_client=http)) as client:
        gc.collect()
        assert (run_sdk_turn("chat", client).text, len(seen)) == (TEXT_ANSWER.text, 1)


def test_wrapping_twice_replaces_settings_without_multiplying_retries(lab):
    lab.load("503*", TEXT_ANSWER)
    with pytest.raises(openai.InternalServerError):
        run_sdk_turn(
            "chat",
            keepturn.wrap(
                create_wrapped_client("chat", lab.url, max_retries=3), max_retries=1, **FAST_RETRIES
            ),
        )
    assert len(lab.requests) == 2


@pytest.mark.parametrize("integration", ["wrap", "transport"])
def test_proxy_variables_apply_to_requests_and_the_probe(lab, monkeypatch, is_async, integration):
    monkeypatch.setenv("HTTP_PROXY", lab.url)
    lab.load("outage:0.5@100", TEXT_ANSWER)
    long_backoff = {"connection_backoff": {"initial_delay_ms": 3_600_000}}
    if integration == "wrap":
        client = keepturn.wrap(
            create_unwrapped_client("chat", UNREACHABLE_URL, is_async=is_async, http_client=None),
            **long_backoff,
        )
    elif is_async:
        http = httpx.AsyncClient(transport=keepturn.AsyncTransport(**long_backoff))
        client = create_unwrapped_client("chat", UNREACHABLE_URL, is_async=True, http_client=http)
    else:
        client = create_unwrapped_client(
            "chat", UNREACHABLE_URL, http_client=httpx.Client(transport=keepturn.Transport(**long_backoff))
        )
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text
    assert [request.headers["host"] for request in lab.requests] == ["model.invalid"] * 2


def create_mock_client(*replies):
    script = iter(replies)
    return httpx.Client(transport=httpx.MockTransport(lambda request: next(script)))


def test_azure_and_vertex_streams_are_resumed(lab):
    azure = openai.AzureOpenAI(azure_endpoint=lab.url, api_key="k", api_version="1")
    lab.load("reset@100", TEXT_ANSWER)
    assert run_sdk_turn("chat", keepturn.wrap(azure)).text == TEXT_ANSWER.text
    assert lab.requests[1].headers["api-key"] == "k"

    complete_stream = capture_response("messages", TEXT_ANSWER)
    http = create_mock_client(
        *(
            httpx.Response(200, content=part)
            for part in (truncate_before(complete_stream, b" 9."), complete_stream)
        )
    )
    vertex = anthropic.AnthropicVertex(region="r", project_id="p", access_token="t", http_client=http)
    assert run_sdk_turn("messages", keepturn.wrap(vertex)).text == TEXT_ANSWER.text


def test_bedrock_request_is_retried():
    message = {"content": [{"type": "text", "text": "Hi"}]}
    http = create_mock_client(httpx.Response(500), httpx.Response(200, json=message))
    bedrock = anthropic.AnthropicBedrock(api_key="k", aws_region="r", http_client=http)
    assert run_sdk_turn("messages", keepturn.wrap(bedrock, **FAST_RETRIES), stream=False).text == "Hi"


def test_compressed_responses_are_decoded(lab, is_async):
    complete_stream, headers = (
        capture_response("chat", TEXT_ANSWER),
        {"content-encoding": "gzip", "content-type": "text/event-stream"},
    )
    error = gzip.compress(json.dumps({"error": {"message": "Rate limit reached"}}).encode())
    compressed, events = gzip.compress(complete_stream), []
    lab.load(
        [
            Reply(400, headers, error),
            Reply(200, headers, compressed[: len(compressed) // 2]),
            Reply(200, headers, compressed),
        ],
        TEXT_ANSWER,
    )
    assert (
        run_sdk_turn(
            "chat", create_wrapped_client("chat", lab.url, is_async=is_async, on_event=events.append)
        ).text
        == TEXT_ANSWER.text
    )
    assert [event.kind for event in events] == [keepturn.Kind.BUSY, keepturn.Kind.CUT]


def test_client_read_timeout_is_enforced(lab, is_async):
    lab.load("stall@100", TEXT_ANSWER)
    client = create_wrapped_client("chat", lab.url, is_async=is_async, silence_ms=3_600_000).with_options(
        timeout=0.5
    )
    assert run_sdk_turn("chat", client).text == TEXT_ANSWER.text


def test_anthropic_stream_idle_timeout_is_enforced(lab, monkeypatch):
    monkeypatch.setattr("anthropic._base_client.DEFAULT_STREAM_IDLE_TIMEOUT", 0.5)
    lab.load("stall@100", TEXT_ANSWER)
    client = keepturn.wrap(
        create_unwrapped_client("messages", lab.url, http_client=None), silence_ms=3_600_000
    )
    assert run_sdk_turn("messages", client).text == TEXT_ANSWER.text


def test_healthy_connection_is_reused_and_has_tcp_keep_alive(lab):
    streams = []

    def record_connection(name, info):
        if name.endswith("connect_tcp.complete"):
            streams.append(info["return_value"])

    with httpx.Client(transport=keepturn.Transport(dead_connection_ms=10_000)) as http:
        for _ in range(2):
            body = {"model": "lab", "messages": [USER_MESSAGE], "max_tokens": 9, "stream": True}
            http.post(f"{lab.url}/v1/messages", json=body, extensions={"trace": record_connection})
        (sock,) = [stream.get_extra_info("socket") for stream in streams]
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL) == 2


def test_connection_is_reused_when_the_sdk_stops_at_done(lab):
    lab.load([Reply(200, {"content-type": "text/event-stream"}, capture_response("chat"))] * 3)
    client, ports = create_wrapped_client("chat", lab.url), set()
    earlier = {connection.laddr.port for connection in psutil.Process().net_connections()}
    for _ in range(3):
        assert list(client.chat.completions.create(model="lab", messages=[USER_MESSAGE], stream=True))
        ports |= {c.laddr.port for c in psutil.Process().net_connections() if c.raddr[1:] == (lab.port,)}
    assert len(ports - earlier) == 1


def test_out_of_scope_request_keeps_the_sdks_own_retries():
    seen = []
    transport = httpx.MockTransport(
        lambda request: seen.append(request.read()) or httpx.Response(503, headers={"retry-after-ms": "1"})
    )
    client = keepturn.wrap(
        create_unwrapped_client("chat", UNREACHABLE_URL, http_client=httpx.Client(transport=transport)),
        models=["other"],
    )
    with pytest.raises(openai.InternalServerError):
        client.files.create(file=("a.txt", b"contents"), purpose="batch")
    assert [b"contents" in body for body in seen] == [True] * 3
    with pytest.raises(openai.InternalServerError):
        run_sdk_turn("chat", client)
    assert len(seen) == 6


def test_invalid_client_or_setting_error_names_the_cause():
    with pytest.raises(TypeError, match="openai or anthropic client, not str"):
        keepturn.wrap("client")
    with pytest.raises(keepturn.SettingsError, match="did you mean max_retries"):
        keepturn.wrap(create_unwrapped_client("chat", UNREACHABLE_URL), max_retry=1)


def test_importing_keepturn_loads_no_other_module():
    code = "import sys; known = {*sys.modules}; import keepturn; print(*{*sys.modules} - known); keepturn.dsh"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert {name.partition(".")[0] for name in loaded.split()} - sys.stdlib_module_names == {"keepturn"}
    assert "keepturn." not in loaded
