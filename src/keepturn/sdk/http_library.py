"""Adapts to httpx2 or httpx, whichever the caller uses. Their interfaces are the same."""

import sys
from copy import copy
from functools import cache
from typing import Any

from keepturn.wire.http import ConnectionFailure, Headers

PASSTHROUGH = "keepturn.passthrough"
"""A request extension on every attempt, so that a nested Keepturn transport does not retry it too."""
FOREIGN_ROUTE = "keepturn.foreign_route"
"""A request extension on an attempt that goes to another host, or uses another key."""


def find_http_library(cls: type) -> Any:
    """Return the HTTP library that defines `cls` or one of its bases, or `None`."""
    return find_package(cls, "httpx2", "httpx")


def find_package(cls: type, *package_names: str) -> Any:
    names = (base.__module__.partition(".")[0] for base in cls.__mro__)
    return next((sys.modules[name] for name in names if name in package_names), None)


@cache
def create_stream_type(body_class: type, base_class: type) -> type:
    """Each library accepts only streams that derive from its own base class."""
    return type(body_class.__name__, (body_class, base_class), {})


def get_network_errors(library: Any) -> tuple[type[Exception], ...]:
    names = ("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError", "DecodingError")
    return (*(getattr(library, name) for name in names), OSError)


def describe_connection_error(library: Any, error: Exception) -> ConnectionFailure:
    message = str(error) or type(error).__name__
    timed_out = isinstance(error, library.TimeoutException)
    connect_failed = isinstance(
        error, library.ConnectError | library.ConnectTimeout | library.PoolTimeout | library.ProxyError
    )
    is_auth_failure = isinstance(error, library.ProxyError) and message.startswith("407")
    return ConnectionFailure(message, timed_out, connect_failed, is_auth_failure)


def decode_headers(headers: Any) -> list[tuple[str, str]]:
    return [(name.decode("latin-1"), value.decode("latin-1")) for name, value in headers.raw]


def encode_headers(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.encode("latin-1"), value.encode("latin-1")) for name, value in headers]


def create_client(transport: object, template: Any) -> Any:
    """Return a client that uses `transport`, with the headers, hooks, auth and timeouts of `template`."""
    library = find_http_library(type(template))
    client_class = library.Client if isinstance(template, library.Client) else library.AsyncClient
    names = ("auth", "params", "headers", "cookies", "timeout", "follow_redirects", "event_hooks", "base_url")
    return client_class(
        transport=transport, trust_env=False, **{name: getattr(template, name) for name in names}
    )


class ClientTransport:
    """Uses a client as a transport: its TLS, proxies and connections, but not its hooks, auth or cookies."""

    def __init__(self, client: Any, *, owned: bool = False) -> None:
        library = find_http_library(type(client))
        self._base_class = library.Client if isinstance(client, library.Client) else library.AsyncClient
        self._original, self._owned = client, owned
        self._client = clone = copy(client)
        clone.event_hooks, clone.cookies = {}, {}
        clone.close, clone.aclose = _skip_close, _skip_aclose  # the SDKs close a client in __del__

    def handle_request(self, request: Any) -> Any:
        # A subclass may add credentials as it sends.
        client_class = self._base_class if FOREIGN_ROUTE in request.extensions else type(self._client)
        return client_class.send(self._client, request, stream=True, auth=None, follow_redirects=False)

    handle_async_request = handle_request

    def close(self) -> None:
        original, self._original = self._original, None  # with no other reference, its SDK closes it
        if self._owned and original:
            original.close()

    async def aclose(self) -> None:
        original, self._original = self._original, None
        if self._owned and original:
            await original.aclose()


def _skip_close() -> None:
    pass


async def _skip_aclose() -> None:
    pass
