"""A thread-safe cache that evicts its oldest entries when their total `size` exceeds `capacity`."""

from collections.abc import Hashable
from threading import Lock


class BoundedCache[Value]:
    def __init__(self, capacity: int) -> None:
        self._entries: dict[Hashable, tuple[Value, int]] = {}
        self._free_capacity = capacity
        self._lock = Lock()

    def __bool__(self) -> bool:
        return bool(self._entries)

    def get(self, key: Hashable) -> Value | None:
        return self._entries.get(key, (None,))[0]

    def put(self, key: Hashable, value: Value, size: int = 1) -> Value:
        with self._lock:
            self._free_capacity += self._entries.pop(key, (None, 0))[1] - size
            while self._free_capacity < 0 and self._entries:
                self._free_capacity += self._entries.pop(next(iter(self._entries)))[1]
            self._entries[key] = value, size
        return value

    def pop(self, key: Hashable) -> None:
        with self._lock:
            self._free_capacity += self._entries.pop(key, (None, 0))[1]
