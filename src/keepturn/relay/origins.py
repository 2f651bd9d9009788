"""CORS for desktop apps and editor extensions, which embed a browser and so send an Origin header."""

import re
from collections.abc import Collection, Mapping

from keepturn.errors import SettingsError

OPAQUE_ORIGIN = "null"
"""The origin of a local file, and of a sandboxed frame in any page."""
BROWSER_HEADERS = frozenset(("origin", "referer", "sec-fetch-site", "sec-fetch-mode", "sec-fetch-dest"))
"""Not forwarded: they describe the call to the relay, and an upstream might reject a browser."""

_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://(\*|[\w.~+-]*|\[[0-9a-f:]+\])(:\d+)?/?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def check_origin(key: str, value: str) -> str:
    """Validate `value`, and return it as a browser would serialize it."""
    if (origin := value.strip().lower()) == OPAQUE_ORIGIN:
        return origin
    if not (match := _ORIGIN.fullmatch(origin)):
        raise SettingsError(key, f"{value!r} is not an origin, such as app://name or http://localhost:3000")
    scheme, host, port = match.groups("")
    if host == "*" and (port or scheme in _DEFAULT_PORTS):
        raise SettingsError(key, f"{value!r} would allow any web page; specify the host")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def is_origin_allowed(origin: str, allowed: Collection[str]) -> bool:
    """`scheme://*` is for an app that generates a new host for each window, as VS Code does."""
    match = _ORIGIN.fullmatch(origin := origin.lower())
    return origin in allowed or (match is not None and f"{match[1]}://*" in allowed)


def build_cors_headers(headers: Mapping[str, str], allowed: Collection[str]) -> list[tuple[str, str]]:
    """Return the CORS response headers, or an empty list if the request has no origin in `allowed`."""
    origin = headers.get("origin")
    if origin is None or not is_origin_allowed(origin, allowed):
        return []
    return [
        ("access-control-allow-origin", origin),
        ("access-control-expose-headers", "*"),
        ("vary", "origin"),
    ]


def build_preflight_headers(method: str, headers: Mapping[str, str]) -> dict[str, str] | None:
    """For a preflight request, return headers that allow all that it requests. Otherwise return `None`."""
    if method != "OPTIONS" or "access-control-request-method" not in headers:
        return None
    return {
        "access-control-allow-methods": headers["access-control-request-method"],
        "access-control-allow-headers": headers.get("access-control-request-headers", ""),
        "access-control-allow-private-network": "true",
        "access-control-max-age": "600",
    }
