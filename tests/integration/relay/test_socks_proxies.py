import select
import shutil
import socket
import ssl
from contextlib import suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Thread
from typing import override

import pytest

from tests.support.certificate import make_certificate
from tests.support.exchange_harness import extract_text
from tests.support.relay_harness import (
    NO_RETRIES,
    EchoServer,
    fetch_response,
    send_get,
    send_request,
)
from tests.support.waiting import wait_until


class Socks5Server(ThreadingTCPServer):
    """Resolves every host name to 127.0.0.1, and records the names."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _TunnelHandler, bind_and_activate=False)
        self.server_bind()
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.credentials, self.names = None, []

    def start_serving(self):
        self.server_activate()
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()


class _TunnelHandler(StreamRequestHandler):
    rbufsize = 0

    def read_length_prefixed(self, skip=0):
        return self.rfile.read(self.rfile.read(skip + 1)[-1])

    @override
    def handle(self):
        with suppress(OSError, IndexError):
            self.read_length_prefixed(skip=1)
            self.wfile.write(b"\5\2" if self.server.credentials else b"\5\0")
            if self.server.credentials:
                is_authenticated = (
                    self.read_length_prefixed(skip=1),
                    self.read_length_prefixed(),
                ) == self.server.credentials
                self.wfile.write(b"\1\0" if is_authenticated else b"\1\1")
            by_name = self.rfile.read(4)[3] == 3
            self.server.names.append(self.read_length_prefixed() if by_name else self.rfile.read(4))
            with socket.create_connection(("127.0.0.1", int.from_bytes(self.rfile.read(2)))) as upstream:
                self.wfile.write(b"\5\0\0\1" + bytes(6))
                peer_of = {upstream: self.connection, self.connection: upstream}
                while data := (ready := select.select(peer_of, [], [])[0][0]).recv(65_536):
                    peer_of[ready].sendall(data)


@pytest.fixture
def socks(monkeypatch):
    with Socks5Server() as socks:
        monkeypatch.setenv("ALL_PROXY", f"socks5://{socks.address}")
        yield socks
        socks.shutdown()


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
def test_truncated_reply_is_resumed_through_proxy_with_remote_dns(
    lab, start_relay, socks, monkeypatch, scheme
):
    socks.credentials = b"me", b"p@ss"
    socks.start_serving()
    monkeypatch.setenv("ALL_PROXY", f"{scheme}://me:p%40ss@{socks.address}")
    lab.load("reset@100")
    assert (
        extract_text(fetch_response(start_relay(f"http://model.invalid:{lab.port}").url).body)
        == lab.answer.text
    )
    assert socks.names == [b"model.invalid"] * 2


def test_loopback_fallback_bypasses_the_proxy(lab, start_relay, socks, echo):
    socks.start_serving()
    echo.status = 401
    relay = start_relay(f"http://model.invalid:{echo.server_port}", fallbacks=[{"upstream": f"{lab.url}/v1"}])
    assert (extract_text(fetch_response(relay.url).body), socks.names) == (
        lab.answer.text,
        [b"model.invalid"],
    )


def test_request_succeeds_when_unreachable_proxy_returns(lab, start_relay, socks):
    backoff = {"initialDelayMs": 600_000, "maxDelayMs": 600_000}
    relay = start_relay(f"http://model.invalid:{lab.port}", connectionBackoff=backoff)
    connection = send_request(relay.url)
    wait_until(lambda: relay.events)
    socks.start_serving()
    assert extract_text(connection.getresponse().read()) == lab.answer.text


def test_authentication_failure_is_reported_without_the_password(start_relay, socks, monkeypatch, caplog):
    socks.credentials = b"me", b"right"
    socks.start_serving()
    monkeypatch.setenv("ALL_PROXY", f"socks5://me:hunter2@{socks.address}")
    for text in (
        fetch_response(start_relay("http://model.invalid", **NO_RETRIES).url).body.decode(),
        caplog.text,
    ):
        assert ("authentication failure" in text, "hunter2" in text) == (True, False)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_certificate_is_verified_through_the_proxy(start_relay, socks, monkeypatch):
    socks.start_serving()
    monkeypatch.setattr("keepturn.relay.proxies.is_loopback", lambda _: False)
    make_certificate(".")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    with EchoServer(tls) as upstream:
        assert b"certificate" in send_get(start_relay(upstream.url, **NO_RETRIES).url, "/models").body
        monkeypatch.setenv("SSL_CERT_FILE", "cert")
        assert (
            b"certificate"
            in send_get(
                start_relay(f"https://model.invalid:{upstream.server_port}", **NO_RETRIES).url, "/"
            ).body
        )
        assert send_get(start_relay(upstream.url).url, "/models").body == b"hello"
    assert (len(socks.names), len(upstream.requests)) == (3, 1)
