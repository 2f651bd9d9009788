"""A raw HTTP client and an echo upstream for the relay's tests."""

import json
import os
from contextlib import closing, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace
from typing import override
from urllib.parse import urlsplit

import pytest

posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
CHAT_PATH = "/v1/chat/completions"
NO_RETRIES = {"preset": "normal", "maxRetries": 0}
SSE_HEADERS = {"content-type": "text/event-stream"}
CHAT_REQUEST = json.dumps(
    {"model": "lab", "stream": True, "max_tokens": 4000, "messages": [{"role": "user", "content": "Hello"}]}
).encode()
CLIENT_SCRIPT = f"""
import os, sys, urllib.request
def request_completion():
    url = os.environ["OPENAI_BASE_URL"] + "/chat/completions"
    return urllib.request.urlopen(url, {CHAT_REQUEST!r}).read()
"""


def send_request(url, path=CHAT_PATH, body=CHAT_REQUEST, headers=(), method="POST"):
    """Sends `path` without normalizing it, unlike the SDKs. Returns the connection."""
    connection = HTTPConnection(urlsplit(url).netloc, timeout=60)
    connection.request(method, path, body, dict(headers))
    return connection


def fetch_response(url, *args, **options):
    with closing(send_request(url, *args, **options)) as connection:
        response = connection.getresponse()
        response.body = response.read()
        return response


def send_get(url, path, headers=()):
    return fetch_response(url, path, None, headers, "GET")


def read_base_url(server):
    return server.stdout.readline().split()[0].decode()


class EchoServer(ThreadingHTTPServer):
    """An upstream or proxy that records each request, and responds with `status`, `headers` and `chunks`."""

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), _EchoHandler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.status, self.headers, self.chunks, self.sent_bytes = 200, {}, [b"hello"], 0

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _EchoHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, self.rfile.read(int(self.headers.get("content-length", 0)))
        server.requests.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        self.send_response(server.status)
        for name, value in {"content-length": sum(map(len, server.chunks)), **server.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(OSError):
            for chunk in server.chunks if self.command != "HEAD" else ():
                self.wfile.write(chunk)
                server.sent_bytes += len(chunk)

    do_GET = do_HEAD = do_CONNECT = do_POST

    @override
    def log_message(self, *_):
        pass


def build_chat_event(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return b"data: %b\n\n" % json.dumps({"id": "1", "choices": [choice]}).encode()
