"""Builds the HTTP library's request for each attempt, with the credentials of the SDK's own retry."""

import time
from collections.abc import Callable
from typing import Any

from keepturn.sdk.client_request import ClientRequest
from keepturn.sdk.http_library import FOREIGN_ROUTE, PASSTHROUGH, decode_headers, encode_headers
from keepturn.wire.exchange.base import Exchange
from keepturn.wire.http import HttpRequest, remove_headers

_MAX_AGE_SECONDS = 10.0
"""Credentials that no attempt has used yet are refreshed only when they are this old."""


class RequestBuilder:
    def __init__(self, client_request: ClientRequest, exchange: Exchange) -> None:
        self.attempt_count = 0
        self._client_request, self._exchange = client_request, exchange
        self._timeouts: dict[str, float | None] = {}
        self._refreshed_after_attempt = 0
        self._refreshed_at = time.monotonic()

    def build_request(self, attempt: HttpRequest, trace: Callable[..., object]) -> Any:
        """Until the response headers arrive, the library's timeouts also enforce the exchange's."""
        client, time_left = self._client_request, self._exchange.get_time_left()
        original = client.original
        self.attempt_count += 1
        self._timeouts = {
            phase: _cap_timeout(timeout, time_left)
            for phase, timeout in {"read": None, **client.timeouts}.items()
        }
        extensions = {"timeout": self._timeouts, "trace": trace, PASSTHROUGH: True}
        if attempt is client.wire_request:
            request = client.library.Request(original.method, original.url, stream=original.stream)
            request.headers, request.extensions = original.headers, original.extensions | extensions
            request.read()
            return request
        headers = encode_headers(remove_headers(attempt.headers, "host"))
        if attempt.url == client.wire_request.url:
            headers += [pair for pair in original.headers.raw if pair[0].lower() == b"host"]
            extensions = original.extensions | extensions
        if not self._exchange.is_on_client_route:
            extensions[FOREIGN_ROUTE] = True
        return client.library.Request(
            attempt.method, attempt.url, headers=headers, content=attempt.body, extensions=extensions
        )

    def restore_read_timeout(self) -> None:
        """Call after the response headers. The watchdog enforces the exchange's timeouts on the body."""
        self._timeouts["read"] = self._client_request.timeouts.get("read")

    def plan_dry_runs(self) -> list[Any]:
        """Call after a wait. Return the response to give the SDK in each dry run; `None` means no response.

        An SDK discards a cached token only when it receives a 401, so a 401 is replayed to it first.
        """
        now, is_unused = time.monotonic(), self._refreshed_after_attempt == self.attempt_count
        can_refresh = self._client_request.sdk_call and self._exchange.is_on_client_route
        if not can_refresh or (is_unused and now < self._refreshed_at + _MAX_AGE_SECONDS):
            return []
        self._refreshed_after_attempt, self._refreshed_at = self.attempt_count, now
        error_response = self._exchange.error_response
        if is_unused or not (error_response and error_response[0].status == 401):
            return [None]
        no_backoff = ("retry-after-ms", "1")
        return [self._client_request.build_error_response(*error_response, no_backoff), None]

    def apply_credentials(self, request: Any) -> None:
        """`request` is what a dry run captured, or `None` if the SDK raised first."""
        client = self._client_request
        if request is not None and request.url == client.original.url:
            headers = decode_headers(request.headers)
            self._exchange.replace_headers(
                HttpRequest(request.method, client.wire_request.url, headers, request.read())
            )


def _cap_timeout(timeout: float | None, time_left: float | None) -> float | None:
    if time_left is None or (timeout is not None and timeout < time_left):
        return timeout
    return max(time_left, 0.001)
