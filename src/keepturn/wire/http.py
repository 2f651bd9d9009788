"""The HTTP types that an exchange and its driver pass to each other."""

from collections.abc import Sequence

from msgspec import Struct

Headers = Sequence[tuple[str, str]]
"""Names may be in any letter case, and may repeat."""


class HttpRequest(Struct, frozen=True):
    method: str
    url: str
    """Absolute, with its query."""
    headers: Headers
    body: bytes
    """Complete and uncompressed."""


class ResponseHead(Struct, frozen=True):
    status: int
    headers: Headers


class ConnectionFailure(Struct, frozen=True):
    """An attempt ended with a network error, or with the exchange's timeout."""

    message: str
    timed_out: bool = False
    connect_failed: bool = False
    """The request was never sent."""
    final: bool = False
    """A retry cannot succeed, for example because a proxy rejected its password."""


def remove_headers(headers: Headers, *names: str) -> list[tuple[str, str]]:
    return [header for header in headers if header[0].lower() not in names]


def index_headers(headers: Headers) -> dict[str, str]:
    return {name.lower(): value for name, value in headers}
