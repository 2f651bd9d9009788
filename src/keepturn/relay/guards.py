"""Authentication and size limits. Each check raises `RequestRejected` before anything is sent upstream."""

import hmac
import re
import zlib
from compression import zstd
from contextlib import suppress
from enum import Enum
from urllib.parse import unquote

from aiohttp import web
from msgspec import json

from keepturn.relay.config import FILE_NAME, TOKEN_VARIABLE, Limits, is_loopback

TOKEN_HEADER = "x-keepturn-token"
PROJECT_HEADER = "openai-project"
"""Its value may also start with the token, for Codex's built-in provider."""
MEBIBYTE = 1024 * 1024
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_MAX_DECODE_PASSES = 8


class RejectionReason(Enum):
    """Values are (HTTP status, error type). The lower-case member names are metric labels and error codes."""

    BAD_REQUEST = 400, "invalid_request_error"
    NO_TOKEN = 401, "authentication_error"
    WEB_PAGE = 403, "permission_error"
    NO_ROUTE = 404, "not_found_error"
    TOO_LARGE = 413, "request_too_large"
    ENCODING = 415, "invalid_request_error"
    WEBSOCKET = 426, "invalid_request_error"
    REDIRECT = 502, "api_error"
    FULL = 503, "overloaded_error"


class RequestRejected(Exception):
    def __init__(self, reason: RejectionReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def build_response(self) -> web.Response:
        """The body is valid for Anthropic and OpenAI clients, since each ignores the other's extra keys."""
        status, error_type = self.reason.value
        error = {
            "type": error_type,
            "message": f"Keepturn: {self}",
            "code": self.reason.name.lower(),
            "param": None,
        }
        retry_headers = (
            {"retry-after": "1"} if self.reason is RejectionReason.FULL else {"x-should-retry": "false"}
        )
        body = json.encode({"type": "error", "error": error})
        return web.Response(status=status, body=body, headers=retry_headers, content_type="application/json")


def reject_web_pages(request: web.BaseRequest) -> None:
    if (origin := request.headers.get("origin")) is not None:
        advice = f"add it to allowedOrigins in {FILE_NAME}, or give keepturn serve --allowed-origin"
        raise RequestRejected(
            RejectionReason.WEB_PAGE, f"the origin {origin[:200]!a} is refused. If you trust it, {advice}."
        )
    if request.headers.get("sec-fetch-site", "none") != "none":
        raise RequestRejected(RejectionReason.WEB_PAGE, "requests from web pages are refused.")


def has_bearer_token(request: web.BaseRequest, secret: str | None) -> bool:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    return secret is not None and scheme.lower() == "bearer" and _matches_token(credentials.strip(), secret)


def authorize_request(request: web.BaseRequest, token: str | None) -> str:
    """Validate the path, the Host and `token`. Return the request's path and query without `token`."""
    headers, target = request.headers, request.raw_path
    if not target.startswith("/") or _has_dot_segment(target.partition("?")[0]):
        raise RequestRejected(
            RejectionReason.BAD_REQUEST, "the path must start with / and have no . or .. in it."
        )
    if token is None:
        # A web page can resolve its own host name to 127.0.0.1 (DNS rebinding), but has no token.
        if not is_loopback(re.sub(r":\d+$", "", headers.get("host", "")).strip("[]")):
            raise RequestRejected(
                RejectionReason.WEB_PAGE, f"the Host is not loopback. To allow it, set {TOKEN_VARIABLE}."
            )
        return target
    first, slash, rest = target[1:].partition("/")
    if _matches_token(first, token):
        return slash + rest
    project = headers.get(PROJECT_HEADER, "")
    if _matches_token(headers.get(TOKEN_HEADER, ""), token) or _matches_token(project[: len(token)], token):
        return target
    raise RequestRejected(
        RejectionReason.NO_TOKEN, f"start the path with the relay's token, or send it in {TOKEN_HEADER}."
    )


def strip_token_from_headers(request: web.BaseRequest, token: str | None) -> list[tuple[str, str]]:
    headers = request.headers.items()
    if token is None:
        return list(headers)
    return [
        (name, value.removeprefix(token))
        for name, value in headers
        if value not in (token, f"Bearer {token}")
    ]


def _matches_token(candidate: str, token: str) -> bool:
    return candidate.isascii() and hmac.compare_digest(candidate, token)


def _has_dot_segment(path: str) -> bool:
    """Each server in a chain may percent-decode again, treat \\ as /, or end a segment at ; or #."""
    for _ in range(_MAX_DECODE_PASSES):
        if path == (path := unquote(path)):
            return re.search(r"[/\\]\.\.?(?:[/\\;#?\s\0]|$)", path) is not None
    return True


async def read_body(request: web.BaseRequest, limits: Limits) -> bytes:
    """Return the complete, decompressed body: a retry resends it and a continuation edits it."""
    max_bytes = limits.max_body_mb * MEBIBYTE
    _check_size(request.content_length or 0, max_bytes)
    if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    chunks, size = [], 0
    try:
        while chunk := await request.content.readany():
            chunks.append(chunk)
            _check_size(size := size + len(chunk), max_bytes)
    except web.RequestPayloadError:
        raise RequestRejected(
            RejectionReason.BAD_REQUEST, "the request body has invalid HTTP framing."
        ) from None
    body = b"".join(chunks)
    encoding = request.headers.get("content-encoding", "").strip().lower()
    return body if encoding in ("", "identity") else _decompress_body(body, encoding, max_bytes)


def _check_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise RequestRejected(
            RejectionReason.TOO_LARGE, f"the body is over {max_bytes // MEBIBYTE} MiB (--max-body-mb)."
        )


def _decompress_body(body: bytes, encoding: str, max_bytes: int) -> bytes:
    if encoding not in ("gzip", "deflate", "zstd"):
        raise RequestRejected(RejectionReason.ENCODING, "the Content-Encoding must be gzip, deflate or zstd.")
    decoder = zstd.ZstdDecompressor() if encoding == "zstd" else zlib.decompressobj(_GZIP_OR_ZLIB)
    with suppress(zlib.error, zstd.ZstdError):
        decompressed = decoder.decompress(body, max_bytes + 1)
        _check_size(len(decompressed), max_bytes)
        if decoder.eof and not decoder.unused_data:
            return decompressed
    raise RequestRejected(RejectionReason.BAD_REQUEST, f"the body is not one complete {encoding} stream.")
