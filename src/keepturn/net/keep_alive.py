"""TCP keep-alive, which detects a dead connection that sends nothing, not even a reset."""

import socket
from contextlib import suppress

_PROBE_COUNT = 3


def enable_keep_alive(connection: socket.socket, dead_connection_ms: int) -> None:
    interval = max(dead_connection_ms // 1000 // (_PROBE_COUNT + 2), 1)
    idle = max(dead_connection_ms // 1000 - _PROBE_COUNT * interval, 1)
    tcp_options = {
        "TCP_KEEPIDLE": idle,
        "TCP_KEEPALIVE": idle,  # the macOS name of TCP_KEEPIDLE
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": _PROBE_COUNT,
        "TCP_USER_TIMEOUT": dead_connection_ms,  # probes pause while sent data awaits its ACK
    }
    options = [(socket.SOL_SOCKET, "SO_KEEPALIVE", 1)]
    options += [(socket.IPPROTO_TCP, name, value) for name, value in tcp_options.items()]
    for level, name, value in options:
        with suppress(AttributeError, OSError):  # the operating system may lack or reject an option
            connection.setsockopt(level, getattr(socket, name), value)
