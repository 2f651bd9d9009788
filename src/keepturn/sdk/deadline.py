"""A deadline for the calls in a block."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import ceil, inf

from msgspec.structs import replace

from keepturn.engine.settings import Settings

_deadline_at: ContextVar[float] = ContextVar("keepturn_deadline", default=inf)


@contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Model calls that begin in this block end within `seconds` from now, with an answer or an error."""
    with _deadline_at.set(min(time.monotonic() + seconds, _deadline_at.get())):
        yield


def is_past_deadline() -> bool:
    return time.monotonic() >= _deadline_at.get()


def apply_deadline(settings: Settings) -> Settings:
    """Return `settings` with `deadline_ms` lowered to the time left in the enclosing `deadline` block."""
    remaining_ms = (_deadline_at.get() - time.monotonic()) * 1000
    if remaining_ms >= (settings.deadline_ms or inf):
        return settings
    return replace(settings, deadline_ms=max(ceil(remaining_ms), 1))
