"""The CPU time that `wrap()` adds to the SDK on a healthy stream."""

import asyncio
import ssl
import time
from dataclasses import dataclass
from functools import partial
from itertools import product

import httpx2

import keepturn
from benchmarks.gateways import start_server
from benchmarks.measure import (
    collect_interleaved_samples,
    compute_absolute_overhead,
    compute_relative_overhead,
)
from benchmarks.report import Goal, print_table
from benchmarks.static_upstream import (
    build_expected_output,
    build_messages,
    configure_tls_upstream,
    configure_upstream,
)
from tests.support.certificate import make_certificate
from tests.support.sdk_clients import PROTOCOLS, create_unwrapped_client, prepare_sdk_call


@dataclass
class StreamCase:
    event_count: int
    repeat_count: int
    events_per_second: int = 0
    """0 sends all events at once."""
    content_kind: str = "text"
    request_bytes: int = 2_000
    tls: bool = False


ONE_WORD_CASE = "A request with an answer of one word"
BURSTS = {
    "2,000 events at once": StreamCase(2000, 9),
    "400 events, 400 KB request": StreamCase(400, 15, request_bytes=400_000),
    "400 events of reasoning": StreamCase(400, 15, content_kind="reasoning"),
    "400 events of a tool call": StreamCase(400, 15, content_kind="tool"),
    "400 events, gzip, TLS": StreamCase(400, 15, content_kind="gzip", tls=True),
}
CASES = {
    ONE_WORD_CASE: StreamCase(1, 201),
    **BURSTS,
    "100 events, one by one": StreamCase(100, 15, events_per_second=1000),
}
MODES = ("sync", "async")


def extract_delta_text(protocol, event):
    if protocol == "responses":
        return event.delta if event.type.endswith(".delta") else ""
    if protocol == "messages":
        delta = event.delta.to_dict() if event.type == "content_block_delta" else {}
        return delta.get("text") or delta.get("thinking") or delta.get("partial_json") or ""
    delta = event.choices[0].delta.to_dict() if event.choices else {}
    arguments = "".join(call["function"]["arguments"] for call in delta.get("tool_calls", ()))
    return delta.get("content") or delta.get("reasoning_content") or arguments


async def read_async_stream(create):
    return [event async for event in await create()]


def collect_cpu_samples(protocol, create_client, read_stream, case):
    clients = {"unwrapped": create_client(), "wrapped": keepturn.wrap(create_client())}
    messages = build_messages(case.request_bytes, case.event_count, case.events_per_second, case.content_kind)
    expected = build_expected_output(case.event_count, case.content_kind)

    def measure_cpu(name):
        resource, arguments = prepare_sdk_call(protocol, clients[name], messages, stream=True)
        start_time = time.process_time()
        events = read_stream(partial(resource.create, **arguments))
        elapsed = time.process_time() - start_time
        assert "".join(extract_delta_text(protocol, event) for event in events) == expected
        return elapsed

    collect_interleaved_samples(clients, 1, measure_cpu)
    samples = collect_interleaved_samples(clients, case.repeat_count, measure_cpu)
    return samples["wrapped"], samples["unwrapped"]


def run_benchmark(home):
    make_certificate(home)
    with (
        start_server(configure_upstream, home) as plain,
        start_server(configure_tls_upstream, home) as secure,
        asyncio.Runner() as runner,
    ):
        tls_context = ssl.create_default_context(cafile=home / "cert")
        readers = {
            "sync": lambda create: list(create()),
            "async": lambda create: runner.get_loop().run_until_complete(read_async_stream(create)),
        }

        def create_client(protocol, mode, case):
            url = secure.url.replace("http", "https") if case.tls else plain.url
            http = (httpx2.AsyncClient if mode == "async" else httpx2.Client)(verify=tls_context)
            return create_unwrapped_client(protocol, url, is_async=mode == "async", http_client=http)

        samples = {
            (name, protocol, mode): collect_cpu_samples(
                protocol, partial(create_client, protocol, mode, case), readers[mode], case
            )
            for (name, case), protocol, mode in product(CASES.items(), PROTOCOLS, MODES)
        }

    columns = list(product(PROTOCOLS, MODES))
    headers = ("", *(f"{protocol.title()}, {mode}" for protocol, mode in columns))
    per_request = [compute_absolute_overhead(*samples[ONE_WORD_CASE, *column]) * 1000 for column in columns]
    overheads = {
        name: [compute_relative_overhead(*samples[name, *column]) for column in columns] for name in CASES
    }
    rows = [(name, *map("{:+.0%}".format, overheads[name])) for name in CASES if name != ONE_WORD_CASE]
    print_table(
        "CPU that `wrap()` adds", headers, [(ONE_WORD_CASE, *map("{:.2f} ms".format, per_request)), *rows]
    )
    burst = max(max(overheads[name]) for name in BURSTS)
    yield Goal("`wrap()`: CPU added to a burst, worst case", burst, "{:+.0%}", maximum=0.5)
    yield Goal("`wrap()`: CPU added to a request, worst case", max(per_request), "{:.2f} ms", maximum=0.5)
