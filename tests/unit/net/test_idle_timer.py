from math import inf

from keepturn.net.idle_timer import RECHECK_DELAY, IdleTimer


class FakeTimer(IdleTimer):
    """Has an idle timeout of 10 s, and a deadline that the test moves."""

    seconds_to_deadline = inf

    def get_time_left(self, read_seconds):
        return min(10 - read_seconds, self.seconds_to_deadline)


def test_overdue_read_expires_on_the_second_check():
    timer = FakeTimer()
    timer.start_read(0)
    check_times = (9, 10, 10 + RECHECK_DELAY / 2, 10 + RECHECK_DELAY)
    assert [timer.check_expiry(now) for now in check_times] == [False, False, False, True]


def test_bytes_read_after_a_suspension_prevent_expiry():
    timer = FakeTimer()
    timer.start_read(0)
    assert not timer.check_expiry(3600)
    timer.start_read(3600)
    assert [timer.check_expiry(now) for now in (3601, 3610, 3611)] == [False, False, True]


def test_bytes_read_after_the_deadline_do_not_prevent_expiry():
    timer = FakeTimer()
    timer.seconds_to_deadline = -1
    timer.start_read(0)
    assert not timer.check_expiry(0)
    timer.start_read(0.01)
    assert timer.check_expiry(0.02)


def test_timer_does_not_expire_between_reads():
    timer = FakeTimer()
    timer.start_read(0)
    timer.end_read()
    assert [timer.check_expiry(now) for now in (100, 200)] == [False, False]
