"""Tracks the socket of the current attempt through the HTTP library's `trace` extension."""

import socket
from contextlib import suppress
from typing import Any

from keepturn.net.keep_alive import enable_keep_alive
from keepturn.net.probe import Address

_CONNECTED_EVENTS = ("connect_tcp.complete", "connect_unix_socket.complete", "start_tls.complete")


class ConnectionTracker:
    def __init__(self, dead_connection_ms: int) -> None:
        self.socket: Any = None
        """`None` if it is unknown, or shared with other requests as under HTTP/2."""
        self.unreachable_address: Address | None = None
        """The origin or proxy to which a connect has started and not succeeded."""
        self._dead_connection_ms = dead_connection_ms

    def handle_trace(self, event_name: str, info: dict[str, Any]) -> None:
        if event_name.endswith("connect_tcp.started"):
            self.unreachable_address = (info["host"], info["port"])
        elif event_name.endswith(_CONNECTED_EVENTS):
            self.unreachable_address = None
            self.attach_stream(info["return_value"])
        elif event_name.startswith("http2."):
            self.socket = None

    def attach_stream(self, network_stream: Any) -> None:
        self.socket = network_stream and network_stream.get_extra_info("socket")
        if self.socket:
            enable_keep_alive(self.socket, self._dead_connection_ms)

    def shutdown_socket(self) -> None:
        """End a blocked read, from any thread. TLS and event loop sockets allow this only on a duplicate."""
        if tracked := self.socket:
            with (
                suppress(OSError, ValueError),
                socket.fromfd(tracked.fileno(), tracked.family, tracked.type) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)
