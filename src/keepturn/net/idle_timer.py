"""Decides when a pending read has timed out. Subclasses supply the monotonic time and do the polling."""

from abc import ABC, abstractmethod
from math import inf

RECHECK_DELAY = 0.05
"""Seconds between the check that finds a read overdue and the check that times it out."""


class IdleTimer(ABC):
    """Times the reads of a response. Time between reads is not checked, so a slow client is no timeout.

    A read expires only when two checks find it overdue. After the process was suspended, the first check
    can run while the complete response is waiting in the socket buffer.
    """

    def __init__(self) -> None:
        self.read_started_at: float | None = None
        """`None` while no read is pending."""
        self.next_check_at = inf
        self._is_overdue = False

    @abstractmethod
    def get_time_left(self, read_seconds: float) -> float:
        """Return the seconds until the nearest timeout or deadline, for a read that is `read_seconds` old."""

    def start_read(self, now: float) -> None:
        self.read_started_at = now
        self.next_check_at = now + self.get_time_left(0)
        if self.next_check_at > now:  # received bytes reset an idle timeout, but not a deadline
            self._is_overdue = False

    def end_read(self) -> None:
        self.read_started_at = None

    def check_expiry(self, now: float) -> bool:
        """Return whether the pending read has timed out. If not, check again at `next_check_at`."""
        if (started_at := self.read_started_at) is None or now < self.next_check_at:
            return False
        time_left = self.get_time_left(now - started_at)
        was_overdue, self._is_overdue = self._is_overdue, time_left <= 0
        self.next_check_at = now + max(time_left, RECHECK_DELAY)
        return was_overdue and self._is_overdue
