"""A minimal-CPU upstream process that replays precomputed lab frames."""

import asyncio
import json
import random
import re
import ssl
import sys
import zlib
from functools import cache

import uvloop

from keepturn.lab import prose
from keepturn.lab.answer import split_words
from keepturn.lab.chat import LabChat
from keepturn.lab.messages import LabMessages
from keepturn.lab.model import ModelOutput, OutputPart
from keepturn.lab.responses import LabResponses

RESPONSE_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n%b\r\n"


def configure_upstream(directory, port, upstream):
    """A factory for `gateways.start_server`."""
    return [sys.executable, "-P", __file__, port], {}, {}


def configure_tls_upstream(directory, port, upstream):
    """Like `configure_upstream`, but over TLS with the `cert` and `key` files in the parent directory."""
    return [sys.executable, "-P", __file__, port, "../cert", "../key"], {}, {}


def build_messages(size, event_count, events_per_second=0, content_kind="text"):
    """Return about `size` bytes of messages that request `event_count` events.

    `content_kind` is text, gzip (compressed text), reasoning or tool. A rate of 0 is unlimited.
    """
    history = [
        {"role": ("user", "assistant")[index % 2], "content": prose(164, seed=index)}
        for index in range(size // 2000 * 2)
    ]
    return [
        *history,
        {"role": "user", "content": f"static:{event_count}:{events_per_second}:{content_kind}:"},
    ]


def build_expected_output(event_count, content_kind):
    """Return the concatenated deltas of a response."""
    return json.dumps({"text": prose(event_count)}) if content_kind == "tool" else prose(event_count)


@cache
def build_chunks(protocol_class, event_count, content_kind):
    request = {"model": "lab", "messages": [], "stream": True, "stream_options": {"include_usage": True}}
    protocol = protocol_class(request, 1, 0)
    deltas = split_words(build_expected_output(event_count, content_kind))
    parts = {
        "tool": [OutputPart("tool", deltas, "write")],
        "reasoning": [OutputPart("reasoning", deltas[:-10]), OutputPart("text", deltas[-10:])],
    }.get(content_kind, [OutputPart("text", deltas)])
    frames, pending = [], protocol.encode_stream_start()
    for index, part in enumerate(parts):
        frames.append(pending + protocol.encode_part_start(index, part))
        frames += [protocol.encode_delta(index, part, token) for token in part.tokens]
        pending = protocol.encode_part_end(index, part)
    frames.append(
        pending
        + protocol.encode_stream_end(ModelOutput(parts, "tools" if content_kind == "tool" else "stop"))
    )
    if content_kind == "gzip":
        compressor = zlib.compressobj(wbits=31)
        frames = [compressor.compress(frame) + compressor.flush(zlib.Z_SYNC_FLUSH) for frame in frames]
        frames[-1] += compressor.flush()
    head = RESPONSE_HEAD % (b"content-encoding: gzip\r\n" if content_kind == "gzip" else b"")
    chunks = [b"%x\r\n%b\r\n" % (len(frame), frame) for frame in frames if frame]
    return [head + chunks[0] + chunks[1], *chunks[2:-1], chunks[-1] + b"0\r\n\r\n"]


async def serve_connection(reader, writer):
    loop = asyncio.get_running_loop()
    try:
        while True:
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(re.search(rb"(?i)content-length: *(\d+)", head)[1]))
            protocol_class = next(
                protocol_class
                for protocol_class in (LabChat, LabMessages, LabResponses)
                if protocol_class.path.encode() in head.split()[1]
            )
            event_count, events_per_second, content_kind = body[body.rindex(b"static:") :].split(b":", 4)[1:4]
            first, *rest = chunks = build_chunks(protocol_class, int(event_count), content_kind.decode())
            writer.write(first if (events_per_second := float(events_per_second)) else b"".join(chunks))
            # Real streams are not synchronized.
            start_time = loop.time() + random.random() / (events_per_second or 1)
            for index, chunk in enumerate(rest if events_per_second else ()):
                await asyncio.sleep(start_time + index / events_per_second - loop.time())
                writer.write(chunk)
    except asyncio.IncompleteReadError, ConnectionError, RuntimeError:  # the client disconnected
        writer.close()


async def main(port, *certificate):
    tls = None
    if certificate:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(*certificate)
    server = await asyncio.start_server(
        serve_connection, "127.0.0.1", int(port), backlog=2048, limit=1 << 20, ssl=tls
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
