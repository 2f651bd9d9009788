"""TCP connect probes, which end a retry wait early when an unreachable address accepts connections again."""

import socket
import threading
from contextlib import suppress

import anyio

from keepturn.engine.recovery.messages import PROBE_INTERVAL, PROBE_TIMEOUT

type Address = tuple[str, int]


def probe_until_set(address: Address, wait_ended: threading.Event) -> None:
    """Probe `address` until `wait_ended` is set, and set it when a connection succeeds."""
    while not wait_ended.wait(PROBE_INTERVAL):
        with suppress(OSError):
            socket.create_connection(address, PROBE_TIMEOUT).close()
            wait_ended.set()


async def probe_after_interval(address: Address) -> bool:
    """Sleep for `PROBE_INTERVAL`, then return whether `address` accepts a connection."""
    await anyio.sleep(PROBE_INTERVAL)
    with suppress(OSError), anyio.move_on_after(PROBE_TIMEOUT):
        async with await anyio.connect_tcp(*address):
            return True
    return False
