"""Measures how long an attempt has been idle. Time spent waiting for a slow client does not count."""

from collections.abc import Callable

from keepturn.wire.response.parser import ResponseParser
from keepturn.wire.response.states import ParserState

TERMINAL_TIMEOUT = 60.0
"""Seconds without a byte after the finish reason. Usage may follow it, and some servers send more content."""
TERMINAL_KEEP_ALIVE_TIMEOUT = 300.0
"""Seconds with only keep-alives after the finish reason."""
CLOSE_TIMEOUT = 0.25
"""Seconds after the terminal event. A body that ends leaves its connection reusable."""


class IdleMonitor:
    """`get_timeout` takes `is_mid_text` and `has_keep_alives`, and returns at least `min_timeout`."""

    def __init__(
        self, parser: ResponseParser, get_timeout: Callable[[bool, bool], float], min_timeout: float
    ) -> None:
        self._parser, self._get_timeout = parser, get_timeout
        self._min_timeout = min(min_timeout, TERMINAL_TIMEOUT)
        self._activity_count = 0
        self._idle_seconds = 0.0
        """Since the last content, up to the last keep-alive."""
        self._has_keep_alives = False
        self._read_started_at: float | None = None

    def get_time_left(self, now: float) -> float:
        """Return the seconds until the next check, or 0 or less once the attempt has timed out."""
        if self._read_started_at is None:
            self._read_started_at = now
        read_seconds, parser = now - self._read_started_at, self._parser
        idle_seconds = self._idle_seconds + read_seconds
        if parser.finish and parser.is_terminated:
            return CLOSE_TIMEOUT - idle_seconds
        if parser.activity_count and idle_seconds < self._min_timeout:  # `get_timeout` may parse the request
            return self._min_timeout - idle_seconds
        if parser.finish and not parser.has_content_after_finish:
            byte_timeout = min(TERMINAL_TIMEOUT, self._get_timeout(True, False))
            content_timeout = min(TERMINAL_KEEP_ALIVE_TIMEOUT, self._get_timeout(False, True))
        else:
            content_timeout = self._get_timeout(parser.state is ParserState.STREAMING, self._has_keep_alives)
            byte_timeout = self._get_timeout(False, False) if self._has_keep_alives else content_timeout
        return min(content_timeout - idle_seconds, byte_timeout - read_seconds)

    def record_chunk(self, now: float) -> bool:
        """Return whether the server has sent only keep-alives for too long."""
        read_started_at, self._read_started_at = self._read_started_at, None
        self._has_keep_alives = self._activity_count == self._parser.activity_count
        if not self._has_keep_alives:
            self._activity_count, self._idle_seconds = self._parser.activity_count, 0.0
            return False
        self._idle_seconds += 0 if read_started_at is None else now - read_started_at
        has_timed_out, self._read_started_at = self.get_time_left(now) <= 0, None
        return has_timed_out
