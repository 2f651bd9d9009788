"""Splits and encodes server-sent events as bytes. A frame includes its terminating blank line."""

import re
from codecs import BOM_UTF8

from keepturn.wire.codec import JsonObject, decode_object, encode_json

KEEP_ALIVE_COMMENT = b": keep-alive\n\n"

_BLANK_LINE = re.compile(rb"\n\r?\n|\r\r\n?")
_ERROR_EVENT = re.compile(rb"(?m)^event: ?error\s")


class FrameSplitter:
    def __init__(self) -> None:
        self.pending = bytearray()
        """The bytes of an incomplete frame."""

    def split_frames(self, chunk: bytes) -> list[bytes]:
        pending = self.pending
        scan_start = max(len(pending) - 2, 0)
        pending += chunk
        # For LF-only streams, `split` is much faster than the regex.
        if pending.find(b"\r", scan_start) < 0 <= pending.find(b"\n\n", scan_start):
            *frames, pending[:] = bytes(pending).split(b"\n\n")
            if len(frames) > 1 and frames[0][:1] == b":" and is_comment(comments := b"\n\n".join(frames)):
                frames = [comments]  # parsed once, since a server may send them without pause
            return [frame + b"\n\n" for frame in frames]
        ends = [blank.end() for blank in _BLANK_LINE.finditer(pending, scan_start)]
        if not ends:
            return []
        complete = bytes(pending[: ends[-1]])
        del pending[: ends[-1]]
        return [complete[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def get_frame_data(frame: bytes) -> bytes:
    """Return the data field of `frame`, possibly with surrounding whitespace. Empty if it has none."""
    before, _, data = frame.partition(b"data:")
    if (not before or before[-1] == 10) and data.find(b"\n") == len(data) - 2 > 1:
        return data
    lines = frame.removeprefix(BOM_UTF8).splitlines()
    return b"\n".join(line[5:] for line in lines if line.startswith(b"data:")).strip()


def is_comment(frames: bytes) -> bool:
    return frames.startswith(b":") and b"data" not in frames and b"event" not in frames


def is_error_frame(frame: bytes) -> bool:
    return _ERROR_EVENT.search(frame) is not None


def is_event_stream(body: bytes) -> bool:
    return body.removeprefix(BOM_UTF8).lstrip().startswith((b"data:", b"event:", b":"))


def is_last_frame(rest: bytes) -> bool:
    """Whether `rest` is a complete frame without its blank line, which some servers omit at the end."""
    return bool(decode_object(get_frame_data(rest))) or get_frame_data(rest).strip() == b"[DONE]"


def encode_frame(event: JsonObject, *, named: bool) -> bytes:
    name = f"event: {event['type']}\n" if named and str(event.get("type", "\n")).isprintable() else ""
    return b"%sdata: %s\n\n" % (name.encode(), encode_json(event))
