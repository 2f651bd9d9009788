"""Finds the keys in a route's configuration, and masks them in text that an upstream may have echoed."""

import re
from collections.abc import Iterator, Mapping
from itertools import pairwise
from urllib.parse import unquote, urlsplit

from keepturn.relay.config import Route, strip_query

MASK = "***"
MIN_KEY_LENGTH = 5
"""A shorter value is no secret, and would match unrelated text."""

_MIN_PREFIX_LENGTH = 16
"""A truncated key is masked if at least this many of its first characters remain."""
_PUBLIC_PARAMETERS = ("api-version", "beta")
_PUBLIC_COLLECTIONS = ("deployments", "models", "locations")
"""On Azure and Vertex, the path segment after one of these names a model or a region."""
_WORD = r"(?:[A-Z]?[a-z]{1,14}(?:AI)?|\d{1,2}[a-z]?|v\d{1,2}(?:(?:alpha|beta)\d?)?)"
_ORDINARY_SEGMENT = re.compile(rf"{_WORD}(?:[-_.]{_WORD}){{0,2}}")
"""Up to three words, small numbers or versions, such as `openai`, `v1beta` or `compatible-mode`."""
_KEY_LABEL = re.compile(r"(?i)(?:^|[-_.])(?:sk|key|secret|token)[-_.]|[-_.](?:key|secret|token)$")


class KeyMasker:
    """Falsy if the route has no keys."""

    def __init__(self, route: Route, environ: Mapping[str, str]) -> None:
        keys = {key for key in _find_route_keys(route, environ) if len(key) >= MIN_KEY_LENGTH}
        patterns = [list(map(_build_character_pattern, key)) for key in sorted(keys, key=len, reverse=True)]
        complete = ["".join(key) for key in patterns]
        truncated = [
            "".join(key[:_MIN_PREFIX_LENGTH]) + "".join(f"{part}?+" for part in key[_MIN_PREFIX_LENGTH:])
            for key in patterns
        ]
        self._pattern = re.compile("|".join(complete + truncated).encode(), re.IGNORECASE) if keys else None

    def __bool__(self) -> bool:
        return self._pattern is not None

    def mask_bytes(self, data: bytes) -> bytes:
        return self._pattern.sub(MASK.encode(), data) if self._pattern else data

    def mask_text(self, text: str) -> str:
        return self.mask_bytes(text.encode(errors="surrogateescape")).decode(errors="surrogateescape")


def redact_url(url: str) -> str:
    """Return `url` without its query, and with `MASK` for each path segment that may be a key."""
    parts = urlsplit(strip_query(url))
    keys = set(_find_path_keys(parts.path))
    segments = (MASK if unquote(segment) in keys else segment for segment in parts.path.split("/"))
    return parts._replace(path="/".join(segments)).geturl()


def _find_route_keys(route: Route, environ: Mapping[str, str]) -> Iterator[str]:
    """A parameter's name does not show whether it is a key, so nearly every query value is treated as one."""
    fallbacks = route.settings.fallbacks
    yield from (environ.get(fallback.key_env, "").strip() for fallback in fallbacks if fallback.key_env)
    for url in map(urlsplit, route.urls):
        yield unquote(url.password or "")
        yield from _find_path_keys(url.path)
        for name, equals, value in (pair.partition("=") for pair in url.query.split("&")):
            if name not in _PUBLIC_PARAMETERS and value != "false":
                yield unquote(value if equals else name)


def _find_path_keys(path: str) -> Iterator[str]:
    """Also yields the parts of a segment such as `token=KEY`, since an upstream may echo only the value."""
    for previous, segment in pairwise(map(unquote, path.split("/"))):
        if previous not in _PUBLIC_COLLECTIONS:
            yield from filter(_is_possible_key, (segment, *re.split("[=:;,]", segment)))


def _is_possible_key(text: str) -> bool:
    is_ordinary = _ORDINARY_SEGMENT.fullmatch(text) and not _KEY_LABEL.search(text)
    return len(text) >= MIN_KEY_LENGTH and not is_ordinary


def _build_character_pattern(character: str) -> str:
    """Match `character` literally or escaped for a URL, JSON or HTML, including nested escapes."""
    code = ord(character)
    url_escape = "".join(f"%(?:25){{0,3}}{byte:02x}" for byte in character.encode())
    escapes = rf"{url_escape}|\\{{1,4}}u{code:04x}"
    if character.isascii() and character.isalnum():
        return rf"(?:{character}|{escapes}|&#(?:{code}|x{code:x});)"
    literal = "[+ ]" if character in "+ " else re.escape(character)
    return rf"(?:{escapes}|&#?\w{{2,6}};|\\{{0,4}}{literal})"
