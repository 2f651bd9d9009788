import gzip
import json
import shutil
import socket
import ssl
import time
import tracemalloc
import zlib
from compression import zstd
from urllib.parse import urlsplit

import pytest

from keepturn.errors import KeepturnError
from keepturn.relay.config import Limits, check_token
from keepturn.relay.guards import MEBIBYTE
from tests.support.certificate import make_certificate
from tests.support.exchange_harness import extract_text
from tests.support.relay_harness import (
    CHAT_PATH,
    CHAT_REQUEST,
    NO_RETRIES,
    EchoServer,
    fetch_response,
    send_get,
    send_request,
)
from tests.support.waiting import wait_until

TOKEN = "a-long-enough-secret"
COMPRESSORS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": zstd.compress}


def test_other_endpoint_passes_through_under_the_upstream_path(start_relay, echo):
    echo.headers = {"x-request-id": "7", "set-cookie": "a=b"}
    relay = start_relay(f"{echo.url}/base?version=1")
    headers = {"Authorization": "Bearer key", "Connection": "x-hop", "X-Hop": "1", "Proxy-Authorization": "x"}
    for _ in range(2):
        response = fetch_response(relay.url, "/files/a%2Fb?q=%20+x", b"\x00\xff", headers)
    assert (response.status, response.body, response.headers["x-request-id"]) == (200, b"hello", "7")
    received = echo.requests[-1]
    assert (received.path, received.body) == ("/base/files/a%2Fb?version=1&q=%20+x", b"\x00\xff")
    assert {name.lower() for name in received.headers} == {
        "authorization",
        "host",
        "content-length",
        "accept-encoding",
    }
    assert received.headers["host"] == urlsplit(echo.url).netloc
    assert fetch_response(relay.url, "/api/hello", None, method="HEAD").status == 200


def test_non_utf8_header_does_not_fail_the_request(start_relay, echo):
    echo.headers = {"x-note": "caf\xe9"}
    response = send_get(start_relay(echo.url).url, "/models", {"x-title": "caf\xe9"})
    assert (response.status, response.body) == (200, b"hello")


def test_compressed_response_is_decoded(start_relay, echo):
    echo.headers, echo.chunks = {"content-encoding": "gzip"}, [gzip.compress(b"plain")]
    response = send_get(start_relay(echo.url).url, "/models")
    assert (response.body, response.headers["content-encoding"]) == (b"plain", None)


@pytest.mark.parametrize(
    "path",
    ["/../x", "/a/../../x", "/%2e%2E/x", "/..%2fx", "/%252e%252e/x", "/a\\..\\x", "/..;/x", "/..", "*"]
    + [f"/%{'25' * depth}2e%{'25' * depth}2e/x" for depth in (2, 3, 7, 1000)]
    + ["/%25%32%35%32%65%25%32%35%32%65/x", "/..%25252fx"],
)
def test_path_with_dot_segment_gets_400(start_relay, echo, path):
    assert send_get(start_relay(f"{echo.url}/base").url, path).status == 400
    assert echo.requests == []


def test_request_target_and_host_cannot_select_the_upstream(start_relay, echo):
    with EchoServer() as other:
        relay, address = start_relay(echo.url), urlsplit(other.url).netloc
        assert send_get(relay.url, f"{other.url}/x").status == 400
        for path in (f"//{address}/x", f"/@{address}/x"):
            send_get(relay.url, path, {"Host": address})
    assert (len(echo.requests), other.requests) == (2, [])


@pytest.mark.parametrize(
    "headers",
    [{"Origin": "https://page.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "cross-site"}]
    + [{"Host": host} for host in ("page.example:80", "localhost.page.example", "127.0.0.1.page.example")],
)
def test_request_from_web_page_gets_403(lab, start_relay, headers):
    response = fetch_response(start_relay().url, headers=headers)
    assert (response.status, json.loads(response.body)["error"]["type"]) == (403, "permission_error")
    assert lab.requests == []


def test_non_loopback_host_requires_a_long_token():
    with pytest.raises(KeepturnError, match="needs a secret in KEEPTURN_TOKEN"):
        check_token(None, "0.0.0.0")
    with pytest.raises(KeepturnError, match="16 or more"):
        check_token("short", "0.0.0.0")


def test_token_in_path_or_header_is_accepted_and_not_forwarded(start_relay, echo):
    relay = start_relay(echo.url, token=TOKEN)
    for path in ("/models", f"/{TOKEN}x/models", "/keepturn/metrics"):
        assert send_get(relay.url, path, {"x-keepturn-token": "wrông"}).status == 401
    assert send_get(relay.url, "/keepturn/health").status == 200
    assert send_get(relay.url, f"/{TOKEN}/models", {"Host": "relay.example"}).status == 200
    assert send_get(relay.url, "/models", {"X-Keepturn-Token": TOKEN}).status == 200
    assert [request.path for request in echo.requests] == ["/models"] * 2
    assert TOKEN not in "".join(str(request.headers) for request in echo.requests)


def test_token_prefix_in_project_header_is_accepted_and_removed(start_relay, echo):
    relay = start_relay(echo.url, token=TOKEN)
    for value, status in ((TOKEN, 200), (f"{TOKEN}proj_1", 200), (TOKEN[:-1], 401), ("proj_1", 401)):
        assert send_get(relay.url, "/models", {"OpenAI-Project": value}).status == status
    assert [request.headers.get("openai-project") for request in echo.requests] == [None, "proj_1"]


def test_malformed_request_is_not_logged(start_relay, caplog):
    with socket.create_connection(("127.0.0.1", urlsplit(start_relay(token=TOKEN).url).port)) as client:
        client.sendall(f"GET /{TOKEN}/a b HTTP/1.1\r\n\r\n".encode())
        assert b" 400 " in client.recv(100)
    assert TOKEN not in caplog.text


def test_redirect_outside_the_upstream_gets_502(start_relay, echo):
    relay = start_relay(f"{echo.url}/base", token=TOKEN)
    with EchoServer() as other:
        for location in (f"{other.url}/base/x", "/outside", "/base/../outside", "/base//elsewhere"):
            echo.status, echo.headers = 307, {"location": location}
            response = fetch_response(relay.url, f"/{TOKEN}{CHAT_PATH}", headers={"x-api-key": "key"})
            assert (response.status, response.headers["location"]) == (502, None)
    assert other.requests == []
    echo.headers = {"location": f"{echo.url}/base/moved?a=1"}
    assert send_get(relay.url, f"/{TOKEN}/models").headers["location"] == f"/{TOKEN}/moved?a=1"


def test_websocket_upgrade_gets_426(lab, start_relay):
    assert (
        send_get(start_relay().url, "/v1/responses", {"Upgrade": "websocket", "Connection": "Upgrade"}).status
        == 426
    )
    assert lab.side_requests == []


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_compressed_request_is_resumed(lab, start_relay, encoding):
    lab.load("reset@100")
    response = fetch_response(
        start_relay().url, CHAT_PATH, COMPRESSORS[encoding](CHAT_REQUEST), {"content-encoding": encoding}
    )
    assert extract_text(response.body) == lab.answer.text


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_decompression_stops_at_the_limit(start_relay, encoding):
    relay, body = start_relay(limits=Limits(max_body_mb=1)), COMPRESSORS[encoding](bytes(50 * MEBIBYTE))
    tracemalloc.start()
    status = fetch_response(relay.url, CHAT_PATH, body, {"content-encoding": encoding}).status
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (status, peak < 10 * MEBIBYTE) == (413, True)


@pytest.mark.parametrize("encoding", COMPRESSORS)
@pytest.mark.parametrize("corrupt_body", [lambda body: b"not compressed", lambda body: body[:-9]])
def test_corrupt_compressed_body_gets_400(lab, start_relay, encoding, corrupt_body):
    body = corrupt_body(COMPRESSORS[encoding](CHAT_REQUEST))
    response = fetch_response(start_relay().url, CHAT_PATH, body, {"content-encoding": encoding})
    assert (response.status, f"complete {encoding} stream".encode() in response.body) == (400, True)


def test_unknown_content_encoding_gets_415(start_relay):
    assert fetch_response(start_relay().url, headers={"content-encoding": "br"}).status == 415


def test_oversized_body_gets_413(lab, start_relay):
    relay = start_relay(limits=Limits(max_body_mb=1))
    assert fetch_response(relay.url, CHAT_PATH, None, {"content-length": str(2 * MEBIBYTE)}).status == 413
    assert fetch_response(relay.url, CHAT_PATH, iter([bytes(MEBIBYTE), b"x"])).status == 413
    assert lab.requests == []


def test_request_over_max_streams_gets_503_until_one_ends(lab, start_relay):
    lab.load("hang")
    relay = start_relay(limits=Limits(max_streams=1))
    first = send_request(relay.url)
    wait_until(lambda: lab.requests)
    response = fetch_response(relay.url)
    assert (response.status, json.loads(response.body)["error"]["type"]) == (503, "overloaded_error")
    first.close()
    wait_until(lambda: fetch_response(relay.url).status == 200)


def test_slow_client_applies_backpressure_to_the_upstream(start_relay, echo):
    echo.chunks = [bytes(MEBIBYTE)] * 200
    response = send_request(start_relay(echo.url).url, "/files/1", None, method="GET").getresponse()
    time.sleep(1)
    assert echo.sent_bytes < 100 * MEBIBYTE
    assert sum(map(len, iter(lambda: response.read(MEBIBYTE), b""))) == 200 * MEBIBYTE


def test_proxy_variables_apply_except_to_loopback(lab, start_relay, echo, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", echo.url.replace("//", "//me:pw@"))
    assert send_get(start_relay("http://model.invalid/v1").url, "/models").body == b"hello"
    fetch_response(start_relay().url)
    (received,) = echo.requests
    assert (received.path, received.headers["proxy-authorization"]) == (
        "http://model.invalid/v1/models",
        "Basic bWU6cHc=",
    )


def test_proxy_407_is_reported_without_the_password(start_relay, echo, monkeypatch):
    echo.status = 407
    monkeypatch.setenv("HTTPS_PROXY", echo.url.replace("//", "//me:hunter2@"))
    body = fetch_response(start_relay("https://model.invalid", **NO_RETRIES).url).body
    assert (b"407" in body, b"hunter2" in body) == (True, False)


def test_proxy_with_unknown_scheme_fails_at_startup(start_relay, monkeypatch):
    monkeypatch.setenv("ALL_PROXY", "vmess://127.0.0.1:1")
    with pytest.raises(KeepturnError, match="set HTTPS_PROXY"):
        start_relay("https://model.invalid")


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificate_is_verified_and_private_ca_can_be_added(start_relay, monkeypatch):
    make_certificate(".")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with EchoServer(tls) as upstream:
        assert b"certificate" in send_get(start_relay(upstream.url, **NO_RETRIES).url, "/models").body
        assert upstream.requests == []
        monkeypatch.setenv("NODE_EXTRA_CA_CERTS", "cert")
        assert send_get(start_relay(upstream.url).url, "/models").body == b"hello"
