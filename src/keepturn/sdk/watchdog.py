"""Times out blocked reads. The HTTP libraries fix one read timeout for a body, but the exchange's varies."""

import os
import sys
import time
from math import inf
from threading import Lock, Thread
from typing import override

from keepturn.net.idle_timer import RECHECK_DELAY, IdleTimer
from keepturn.sdk.connection import ConnectionTracker
from keepturn.wire.exchange.base import Exchange


class SocketIdleTimer(IdleTimer):
    """Shuts down the connection's socket when a read expires."""

    def __init__(
        self, exchange: Exchange, client_timeouts: dict[str, float | None], connection: ConnectionTracker
    ) -> None:
        super().__init__()
        self.has_expired = False
        self.is_draining = False
        """The client has closed the response, so a read gets the minimum time."""
        self._exchange, self._client_timeouts, self._connection = exchange, client_timeouts, connection

    @override
    def get_time_left(self, read_seconds: float) -> float:
        if self.is_draining:
            return 0
        # Read on each call: the anthropic SDK sets its read timeout only after the response headers.
        read_timeout, time_left = self._client_timeouts.get("read"), self._exchange.get_time_left()
        return min(
            inf if read_timeout is None else read_timeout - read_seconds,
            inf if time_left is None else time_left,
        )

    def enforce_timeout(self) -> None:
        if self.check_expiry(time.monotonic()):
            self.has_expired = True
            self._connection.shutdown_socket()


class Watchdog:
    """Polls all timers on one thread, which runs only while there is a timer."""

    def __init__(self) -> None:
        self.reset_state()

    def reset_state(self) -> None:
        """A forked child shares its parent's sockets, and must not time out the parent's reads."""
        self._timers: set[SocketIdleTimer] = set()
        self._thread: Thread | None = None
        self._lock = Lock()

    def add_timer(self, timer: SocketIdleTimer) -> None:
        with self._lock:
            self._timers.add(timer)
            if not (self._thread and self._thread.is_alive()):
                self._thread = Thread(target=self._poll_timers, name="keepturn-watchdog", daemon=True)
                self._thread.start()

    def remove_timer(self, timer: SocketIdleTimer) -> None:
        self._timers.discard(timer)

    def _poll_timers(self) -> None:
        while True:
            time.sleep(RECHECK_DELAY)
            with self._lock:
                if not (timers := self._timers.copy()):
                    self._thread = None
                    return
            for timer in timers:
                timer.enforce_timeout()


WATCHDOG = Watchdog()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=WATCHDOG.reset_state)
