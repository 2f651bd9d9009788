"""Recognizes a client's own retry of a request, so that it inherits the remaining retry budget.

Codex and OpenCode ignore `x-should-retry`. Codex retries 29 times, and a new budget for each would turn
15 minutes into seven hours. A client's retry always gets its first attempt, as it would without Keepturn.
"""

import json

from keepturn.engine.recovery.state import RecoveryState
from keepturn.wire.cache import BoundedCache
from keepturn.wire.codec import decode_object
from keepturn.wire.requests.model_request import ModelRequest

TTL_SECONDS = 60
"""Longer than any supported agent's delay between its own retries."""
MAX_ENTRIES = 10_000


class ClientRetryCache:
    def __init__(self) -> None:
        self._states = BoundedCache[tuple[float, int, RecoveryState]](MAX_ENTRIES)
        """Keyed by `_hash_metadata`, so that the bodies of unrelated requests are not parsed."""

    def store_state(self, request: ModelRequest, state: RecoveryState, now: float) -> None:
        self._states.put(_hash_metadata(request), (now + TTL_SECONDS, _hash_body(request), state))

    def take_state(self, request: ModelRequest, now: float) -> RecoveryState | None:
        if not (self._states and (entry := self._states.get(key := _hash_metadata(request)))):
            return None
        expiry, body_hash, state = entry
        if now < expiry and body_hash != _hash_body(request):
            return None
        self._states.pop(key)
        return state if now < expiry else None


def _hash_metadata(request: ModelRequest) -> int:
    return hash((request.http.url, len(request.http.body), request.credential_hash))


def _hash_body(request: ModelRequest) -> int:
    """Hash the body with sorted keys, since Codex reorders some keys in each retry."""
    table = decode_object(request.http.body)
    return hash(request.http.body if table is None else json.dumps(table, sort_keys=True))
