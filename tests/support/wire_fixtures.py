"""Runs one test through both wire integrations, against the lab or a server that replays fixed chunks."""

import time
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from keepturn.engine import settings
from keepturn.relay.config import Route
from keepturn.relay.server import Relay
from tests.support.sdk_clients import FAST_RETRIES, create_unwrapped_client, create_wrapped_client


@pytest.fixture
def open_client():
    """A factory for an official SDK client that reaches `url` through `wrap()` or through the relay."""
    with ExitStack() as stack:

        def create_client(integration, protocol, url):
            if integration == "wrap":
                return create_wrapped_client(protocol, url)
            relay = stack.enter_context(Relay([Route("", url, settings.load_settings(FAST_RETRIES, {}))]))
            stack.callback(relay.stop_serving, immediately=True)
            return create_unwrapped_client(protocol, relay.url, max_retries=0)

        yield create_client


@pytest.fixture(params=["wrap", "relay"])
def connect_client(request, open_client):
    return partial(open_client, request.param)


@contextmanager
def serve_chunks(chunks):
    """Yield the URL of a server that answers each POST with `chunks`. A number is a delay in seconds."""

    class ChunkHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            self.send_response(200)
            self.send_header("content-type", "text/event-stream")
            self.end_headers()
            with suppress(OSError):
                for chunk in chunks:
                    if isinstance(chunk, bytes):
                        self.wfile.write(chunk)
                    else:
                        time.sleep(chunk)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), ChunkHandler) as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
