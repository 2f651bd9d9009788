"""The last step before the client: masks the relay's keys and sets the CORS headers.

Keys are masked in headers and in errors. A model's output is never edited: a key in it came from the client.
"""

import re

from msgspec import DecodeError, json
from msgspec.structs import replace

from keepturn.relay.keys import KeyMasker
from keepturn.wire.error_responses import extract_error
from keepturn.wire.exchange.base import ExchangeResult
from keepturn.wire.http import Headers, ResponseHead, index_headers

_MAX_LINE_BYTES = 1024 * 1024
_ERROR_FIELD = re.compile(rb'"error"\s*:\s*[{\["]|"(?:type|object)"\s*:\s*"(?:response\.)?error"')
_ERROR_EVENT = re.compile(rb"event: ?error")
_LEADING_ERROR_FIELD = re.compile(rb"(?:data:)?[\s\[{,]*(?:%b)" % _ERROR_FIELD.pattern)
_NESTED_LINE = re.compile(rb"(?:data: ?)?(?: {5}|\t\t)")
"""In indented JSON, a tool call's arguments are at least this deep, and a top-level error is not."""
_CLOSING_BRACKETS = re.compile(rb"\s*[\]}]+")


class ResponseFilter:
    """Filters one response. `cors_headers` replace the upstream's own."""

    def __init__(self, masker: KeyMasker, cors_headers: Headers) -> None:
        self._masker = masker
        self._has_keys = bool(masker)
        self._cors_headers = cors_headers
        self._content_type: str | None = None
        self._partial_line = bytearray()
        self._is_in_error = False

    def filter_head(self, head: ResponseHead) -> ResponseHead:
        headers = head.headers
        if self._has_keys:
            headers = [
                (self._masker.mask_text(name), self._masker.mask_text(value)) for name, value in headers
            ]
        if self._cors_headers:
            headers = [header for header in headers if not header[0].lower().startswith("access-control-")]
            headers += self._cors_headers
        return ResponseHead(head.status, headers)

    def filter_chunk(self, data: bytes, head: ResponseHead | None) -> bytes:
        """Return the part of a successful response's body that can be sent now.

        A passthrough endpoint may report an error here, in chunks that end at any byte. So JSON and event
        streams are sent in complete lines, and the lines of an error are masked.
        """
        if not self._has_keys or head is None:
            return data
        if self._content_type is None:
            self._content_type = index_headers(head.headers).get("content-type", "").lower()
        if "event-stream" not in self._content_type and "json" not in self._content_type:
            return data
        if self._partial_line or not data.endswith(b"\n"):
            data = self._take_complete_lines(data)
        return self._mask_errors(data)

    def filter_end(self, end: ExchangeResult) -> ExchangeResult:
        if not self._has_keys:
            return end
        last_line = bytes(self._partial_line)
        if end.has_failed:
            return replace(end, data=self._masker.mask_bytes(last_line + end.data))
        return replace(end, data=self._mask_errors(last_line) + end.data)

    def _take_complete_lines(self, data: bytes) -> bytes:
        buffer = self._partial_line
        line_end = data.rfind(b"\n") + 1
        length = len(buffer) + line_end if line_end else 0
        buffer += data
        # A streamed JSON array ends each element with a bracket and no newline, and the client waits for it.
        if len(buffer) - length > _MAX_LINE_BYTES or (
            line_end and _CLOSING_BRACKETS.fullmatch(data, line_end)
        ):
            length = len(buffer)
        lines = bytes(buffer[:length])
        del buffer[:length]
        return lines

    def _mask_errors(self, lines: bytes) -> bytes:
        if not self._is_in_error and b"error" not in lines:
            return lines
        return b"".join(map(self._mask_line, lines.splitlines(keepends=True)))

    def _mask_line(self, line: bytes) -> bytes:
        """A multi-line error lasts to the end of its event, or of the JSON body."""
        if line.isspace() and "event-stream" in (self._content_type or ""):
            self._is_in_error = False
        elif _ERROR_EVENT.match(line):
            self._is_in_error = True
        elif not self._is_in_error and _ERROR_FIELD.search(line) and not _NESTED_LINE.match(line):
            try:
                return self._masker.mask_bytes(line) if _is_error_document(line) else line
            except DecodeError, UnicodeDecodeError, RecursionError:
                self._is_in_error = _LEADING_ERROR_FIELD.match(line) is not None
        return self._masker.mask_bytes(line) if self._is_in_error else line


def _is_error_document(line: bytes) -> bool:
    """Raises `DecodeError` unless `line` holds complete JSON values, alone or as elements of an array."""
    documents = json.decode(b"[%b]" % line.removeprefix(b"data:").strip(b"[], \r\n"))
    return any(isinstance(document, dict) and extract_error(document) for document in documents)
