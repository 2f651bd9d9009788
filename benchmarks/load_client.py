"""A low-overhead Chat client. It verifies every answer, so a failing gateway cannot appear fast."""

import time
from contextlib import asynccontextmanager

import aiohttp
from msgspec import json


def build_body(messages):
    return json.encode({"model": "lab", "stream": True, "messages": messages})


def verify_stream(stream, expected_text):
    frames = [line[5:] for line in stream.splitlines() if line.startswith(b"data:")]
    choices = [choice for frame in frames[:-1] for choice in json.decode(frame).get("choices", ())]
    actual_text = "".join(choice["delta"].get("content") or "" for choice in choices)
    if actual_text != expected_text or not any(choice.get("finish_reason") == "stop" for choice in choices):
        raise AssertionError(f"the stream does not match expected_text; it ends with {stream[-500:]!r}")


@asynccontextmanager
async def open_client(server, expected_text, on_first_byte=lambda: None):
    """Yield a function that sends a body and returns the time to the first byte, in seconds."""
    headers = server.headers | {"content-type": "application/json"}
    streams = set()

    async def send_request(body):
        start_time = time.perf_counter()
        async with session.post(f"{server.url}/v1/chat/completions", data=body) as response:
            first_chunk = await response.content.readany()
            latency = time.perf_counter() - start_time
            on_first_byte()
            streams.add(first_chunk + await response.content.read())
        return latency

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), headers=headers) as session:
        yield send_request
    for stream in streams:
        verify_stream(stream, expected_text)
