"""Runs an `Exchange` against in-memory responses, on a simulated clock that advances only during waits."""

import json
from dataclasses import dataclass, field
from functools import cache

from keepturn.engine.settings import load_settings
from keepturn.lab import Answer, Lab, ToolCall
from keepturn.wire.exchange.base import ExchangeResult
from keepturn.wire.exchange.factory import create_exchange
from keepturn.wire.http import ConnectionFailure, HttpRequest, ResponseHead
from keepturn.wire.routing.upstreams import Upstreams
from tests.support.sdk_clients import USER_MESSAGE, create_unwrapped_client, httpx, run_sdk_turn

PATHS = {"chat": "/v1/chat/completions", "messages": "/v1/messages", "responses": "/v1/responses"}
RESET = ConnectionFailure("reset")
REFUSED = ConnectionFailure("refused", connect_failed=True)
OK_HEAD = ResponseHead(200, [("Content-Type", "text/event-stream")])
RICH_ANSWER = Answer(
    "Snow fell 屋根\u2028overnight. The🦊 slept until noon.",
    reasoning="Something memorable about winter, briefly.",
    tool_calls=(ToolCall("write", {"text": "é\u2028"}), ToolCall("write")),
)


def build_request(protocol, host="https://primary.test", headers=(), **extra):
    history_key = "input" if protocol == "responses" else "messages"
    body = {"model": "lab", "stream": True, history_key: [USER_MESSAGE]} | extra
    if protocol == "messages":
        body.setdefault("max_tokens", 4000)
    return HttpRequest("POST", host + PATHS[protocol], list(headers), json.dumps(body).encode())


@cache
def capture_response(protocol, answer=RICH_ANSWER, script=""):
    """Return the streamed response body that the lab sends for `answer`."""
    with Lab(script, answer) as lab:
        lab_request = build_request(protocol, lab.url)
        return httpx.post(lab_request.url, content=lab_request.body, verify=False, trust_env=False).content


def encode_events(*events):
    """Return `events` as SSE frames. A string is used as the data field without JSON encoding."""

    def encode_frame(event):
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"

    return "".join(map(encode_frame, events)).encode()


def build_chunk(finish_reason=None, **delta):
    """Return a Chat Completions chunk with one choice."""
    return {"id": "c1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}


def parse_events(data):
    lines = [line[5:].strip() for line in data.splitlines() if line.startswith(b"data:")]
    return [json.loads(line) for line in lines if line != b"[DONE]"]


def get_delta_text(event):
    match event:
        case {"choices": [{"delta": {"content": str(text)}}]} | {"delta": {"text": str(text)}}:
            return text
        case {"type": "response.output_text.delta", "delta": str(text)}:
            return text
    return ""


def extract_text(data):
    return "".join(map(get_delta_text, parse_events(data)))


def truncate_before(data, marker):
    """Return the complete frames that precede the first frame containing `marker`."""
    return data[: data.rindex(b"\n\n", 0, data.index(marker)) + 2]


@cache
def parse_with_sdk(protocol, data):
    """Return the `SdkResult` that the SDK's stream accumulator builds from `data`."""
    transport = httpx.MockTransport(lambda _: httpx.Response(200, headers=OK_HEAD.headers, content=data))
    return run_sdk_turn(
        protocol,
        create_unwrapped_client(protocol, "http://sdk.test", http_client=httpx.Client(transport=transport)),
    )


@dataclass
class ExchangeRecord:
    """The bytes and head that the client received, the upstream requests, and the emitted events."""

    data: bytes = b""
    writes: list = field(default_factory=list)
    """The time and bytes of each write during an attempt."""
    requests: list = field(default_factory=list)
    events: list = field(default_factory=list)
    head: ResponseHead | None = None
    end: ExchangeResult | None = None

    @property
    def bodies(self):
        return [json.loads(upstream_request.body) for upstream_request in self.requests]


class ExchangeHarness:
    def __init__(self, environ=None, name=None, client=None, **settings):
        self.now = 0.0
        self.upstreams = Upstreams(
            load_settings(settings, {}),
            environ or {},
            name,
            client=client,
            clock=lambda: self.now,
            random_source=lambda: 0.5,
        )

    def run_exchange(self, client_request, *responses):
        """Send `client_request` and answer each attempt with the next of `responses`. The last one repeats.

        A response is one part, a list of parts, or a function from the request to either. A part is a
        `ResponseHead`, bytes, a delay in seconds, `"keep-alive"` or a `ConnectionFailure`.
        """
        exchange, record = create_exchange(self.upstreams, client_request), ExchangeRecord()
        while record.end is None:
            if isinstance(step := exchange.begin_attempt(), HttpRequest):
                response = responses[min(len(record.requests), len(responses) - 1)]
                record.requests.append(step)
                step = exchange.end_attempt(
                    self._feed_response(exchange, response(step) if callable(response) else response, record)
                )
            record.events += filter(None, [step.event])
            if isinstance(step, ExchangeResult):
                record.data, record.head, record.end = record.data + step.data, exchange.head, step
            else:
                self.now += step.seconds
        return record

    def _feed_response(self, exchange, response, record):
        has_head = False
        for part in response if isinstance(response, list) else [response]:
            if has_head and not exchange.is_reading:
                break
            remaining_seconds = exchange.get_time_left()
            if isinstance(part, ConnectionFailure):
                return part
            if isinstance(part, int | float):
                while remaining_seconds is not None and part > remaining_seconds:
                    self.now, part = self.now + remaining_seconds, part - remaining_seconds
                    if (remaining_seconds := exchange.get_time_left()) <= 1e-6:
                        return ConnectionFailure("timed out", timed_out=True)
                self.now += part
            elif part == "keep-alive":
                record.data += exchange.build_keep_alive()
            else:
                if not has_head:
                    exchange.receive_head(part if isinstance(part, ResponseHead) else OK_HEAD)
                    has_head = True
                if isinstance(part, bytes):
                    record.data += (data := exchange.feed_chunk(part))
                    record.writes += [(self.now, data)] if data else []
            assert exchange.head or not record.data
        return None
