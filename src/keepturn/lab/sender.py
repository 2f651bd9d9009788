"""Sends one response at the configured rate, and truncates it as the script step specifies."""

import asyncio
import socket
import struct
import sys
from bisect import bisect
from collections.abc import Callable, Iterator
from itertools import accumulate
from math import inf
from time import monotonic

from aiohttp import web
from msgspec import json

from keepturn.lab.failures import OVERLOADED
from keepturn.lab.model import ModelOutput, OutputPart
from keepturn.lab.protocol import LabProtocol
from keepturn.lab.request import Request
from keepturn.lab.script import ScriptStep, Truncation

KEEPALIVE_SECONDS = 0.1
DISCONNECT_DELAY_SECONDS = 0.05
"""The delay before a disconnect. Many clients discard unread data when a socket fails."""

_PAUSE_KINDS = ("stall", "keepalive")
_DISCONNECT_KINDS = ("reset", "eof", "outage")
_TOKENS_PER_YIELD = 256

Position = tuple[int, int]
"""The index of an output part, and the number of its tokens that have been sent."""


class ResponseSender:
    def __init__(
        self,
        http_request: web.BaseRequest,
        record: Request,
        protocol: LabProtocol,
        step: ScriptStep,
        start_outage: Callable[[float], None],
    ) -> None:
        self._http_request = http_request
        self._record = record
        self._protocol = protocol
        self._step = step
        self._start_outage = start_outage
        self._response = web.StreamResponse()

    async def send_output(self, output: ModelOutput) -> web.StreamResponse:
        truncation = self._step.truncation
        position = _locate_truncation(truncation, output) if truncation else None
        if not self._protocol.body.get("stream"):
            await self._send_body(output, truncation if position else None, position)
        else:
            await self._send_headers("text/event-stream")
            await self._response.write(self._protocol.encode_stream_start())
            await asyncio.sleep(self._step.slow or 0)
            await self._send_stream(output, truncation, position)
        if self._step.linger:
            await asyncio.sleep(inf)
        return self._response

    async def _send_stream(
        self, output: ModelOutput, truncation: Truncation | None, position: Position | None
    ) -> None:
        protocol, write, tokens_per_second = self._protocol, self._response.write, self._step.pace
        next_token_time = monotonic()
        for index, count in _iterate_positions(output):
            if truncation and position == (index, count):
                if truncation.kind not in _PAUSE_KINDS:
                    await self._truncate_stream(
                        truncation, _truncate_at(output, position, truncation), index, count
                    )
                    return
                await self._pause_response(truncation, protocol.encode_keepalive)
                next_token_time = monotonic()
            if index == len(output.parts):
                await write(protocol.encode_stream_end(output))
            elif count == len((part := output.parts[index]).tokens):
                await write(protocol.encode_part_end(index, part))
            else:
                if tokens_per_second:
                    next_token_time += 1 / tokens_per_second
                    await asyncio.sleep(next_token_time - monotonic())
                elif count % _TOKENS_PER_YIELD == 0:
                    await asyncio.sleep(0)  # a long answer must not starve the other streams
                self._record.billed += len(part.tokens[count])
                start_frames = b"" if count else protocol.encode_part_start(index, part)
                await write(start_frames + protocol.encode_delta(index, part, part.tokens[count]))

    async def _truncate_stream(
        self, truncation: Truncation, sent: ModelOutput, index: int, count: int
    ) -> None:
        protocol, write = self._protocol, self._response.write
        match truncation.kind:
            case "done":
                await write(protocol.encode_terminal_event())
            case "error":
                await write(protocol.encode_error_event(OVERLOADED))
            case "broken":
                frame = protocol.encode_delta(index, OutputPart("text", []), "lost")
                await write(frame[: frame.rindex(b"lost")] + b"\n\n")
            case "finish":
                end_frames = protocol.encode_part_end(index, sent.parts[index]) if count else b""
                await write(end_frames + protocol.encode_stream_end(sent))
            case kind if kind in _DISCONNECT_KINDS:
                await self._close_connection(truncation)

    async def _send_body(
        self, output: ModelOutput, truncation: Truncation | None, position: Position | None
    ) -> None:
        if truncation and position and truncation.kind not in _PAUSE_KINDS:
            output = _truncate_at(output, position, truncation)
        tokens_per_second = self._step.pace
        await asyncio.sleep(
            (self._step.slow or 0) + (output.token_count / tokens_per_second if tokens_per_second else 0)
        )
        self._record.billed = sum(len(part.content) for part in output.parts)
        kind = truncation.kind if truncation else None
        reply = (
            self._protocol.build_error_body(OVERLOADED)
            if kind == "error"
            else self._protocol.build_body(output)
        )
        body = json.encode(reply)
        await self._send_headers("application/json")
        if truncation and kind in _PAUSE_KINDS:
            await self._pause_response(truncation, lambda: b"\n")
        is_complete = kind in (None, "error", "finish", *_PAUSE_KINDS)
        await self._response.write(body if is_complete else body[: len(body) // 2])
        if truncation and kind in _DISCONNECT_KINDS:
            await self._close_connection(truncation)

    async def _send_headers(self, content_type: str) -> None:
        self._response.content_type = content_type
        self._record.status = 200
        await self._response.prepare(self._http_request)

    async def _pause_response(self, truncation: Truncation, encode_keepalive: Callable[[], bytes]) -> None:
        deadline = monotonic() + truncation.seconds
        while truncation.kind == "keepalive" and monotonic() + KEEPALIVE_SECONDS < deadline:
            await self._response.write(encode_keepalive())
            await asyncio.sleep(KEEPALIVE_SECONDS)
        await asyncio.sleep(deadline - monotonic())

    async def _close_connection(self, truncation: Truncation) -> None:
        while (transport := self._http_request.transport) and _count_unsent_bytes(transport):
            await asyncio.sleep(0.005)
        await asyncio.sleep(DISCONNECT_DELAY_SECONDS)
        if truncation.kind == "outage":
            self._start_outage(truncation.seconds)
        elif transport and truncation.kind == "eof":
            transport.close()
        else:
            reset_connection(transport)


def reset_connection(transport: asyncio.Transport | None) -> None:
    """Close `transport` with a TCP RST."""
    if transport and not transport.is_closing():
        no_linger = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, no_linger)
        transport.abort()


def _count_unsent_bytes(transport: asyncio.Transport) -> int:
    """Return the number of buffered bytes that a reset would discard."""
    byte_count = transport.get_write_buffer_size()
    if sys.platform == "linux" and not transport.is_closing():
        from fcntl import ioctl
        from termios import TIOCOUTQ

        queued = ioctl(transport.get_extra_info("socket").fileno(), TIOCOUTQ, bytes(4))
        byte_count += int.from_bytes(queued, sys.byteorder)
    return byte_count


def _iterate_positions(output: ModelOutput) -> Iterator[Position]:
    for index, part in enumerate(output.parts):
        for count in range(len(part.tokens) + 1):
            yield index, count
    yield len(output.parts), 0


def _truncate_at(output: ModelOutput, position: Position, truncation: Truncation) -> ModelOutput:
    index, count = position
    return output.truncate_output(
        sum(len(part.tokens) for part in output.parts[:index]) + count, truncation.reason
    )


def _locate_truncation(truncation: Truncation, output: ModelOutput) -> Position | None:
    """Return the position of `truncation`, or None if `output` ends before it."""
    parts = output.parts
    part_indices = [index for index, part in enumerate(parts) if part.kind == truncation.position]
    match truncation.position:
        case "start":
            return 0, 0
        case "end":
            return len(parts), 0
        case "text" if truncation.count == 0:
            return [part.kind for part in parts].count("reasoning"), 0
        case "text" | "reasoning" if part_indices and truncation.count <= len(parts[part_indices[0]].tokens):
            return part_indices[0], truncation.count
        case "tool" if truncation.count <= len(part_indices):
            index = part_indices[truncation.count - 1]
            return index, len(parts[index].tokens) // 2
        case "middle" | "anywhere" | "chars":
            token_count = output.token_count // 2 if truncation.position == "middle" else truncation.count
            if truncation.position == "chars":
                lengths = list(accumulate(len(token) for part in parts for token in part.tokens))
                if truncation.count >= max(lengths, default=0):
                    return None
                token_count = bisect(lengths, truncation.count)
            sent = output.truncate_output(token_count, "").parts
            if token_count <= output.token_count:
                return (len(sent) - 1, len(sent[-1].tokens)) if sent else (0, 0)
    return None
