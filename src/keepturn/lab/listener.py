"""A loopback listener that simulates outages by closing and reopening its port."""

import asyncio
import socket
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from time import monotonic

from aiohttp import web

from keepturn.lab.sender import reset_connection

HOST = "127.0.0.1"
BACKLOG = 1024


@dataclass
class Outage:
    began: float
    ended: float | None = None


class Listener:
    """All methods must be called on the lab's event loop."""

    def __init__(
        self, handler: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]], port: int
    ) -> None:
        self.port = port
        self.outages: list[Outage] = []
        self._server = web.Server(handler, handler_cancellation=True, access_log=None)
        self._socket_server: asyncio.Server | None = None
        self._reopen_task: asyncio.Task[None] | None = None
        self._reserved_socket = socket.socket()

    @property
    def is_down(self) -> bool:
        return self._socket_server is None

    async def open_port(self) -> None:
        loop = asyncio.get_running_loop()
        # A bound socket reserves the port during an outage. Only Linux still refuses connections to it.
        if sys.platform == "linux":
            self._reserved_socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if not self._reserved_socket.getsockname()[1]:
                self._reserved_socket.bind((HOST, self.port))
                self.port = self._reserved_socket.getsockname()[1]
        server_socket = socket.create_server((HOST, self.port), backlog=BACKLOG)
        self.port = server_socket.getsockname()[1]
        self._socket_server = await loop.create_server(
            self._server, sock=server_socket, backlog=BACKLOG, start_serving=False
        )
        if self.outages:
            self.outages[-1].ended = monotonic()
        await self._socket_server.start_serving()

    def go_down(self, seconds: float) -> None:
        if not self.is_down:
            self.outages.append(Outage(monotonic()))
        self._close_connections()
        self._reopen_task = asyncio.create_task(self._reopen_port_after(seconds))

    async def clear_outages(self) -> None:
        """End the current outage, if any, and forget the earlier ones."""
        if self.is_down:
            self._close_connections()
            await self.open_port()
        self.outages = []

    def close(self) -> None:
        self._close_connections()
        self._reserved_socket.close()

    async def _reopen_port_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self.open_port()

    def _close_connections(self) -> None:
        if self._reopen_task:
            self._reopen_task.cancel()
        if self._socket_server:
            self._socket_server.close()
            self._socket_server = None
        for connection in self._server.connections:
            reset_connection(connection.transport)
