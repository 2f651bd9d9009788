"""A gateway's overhead on healthy requests: CPU time, time to the first byte, and memory."""

import asyncio
import resource
import time
from contextlib import ExitStack
from statistics import median

import uvloop

from benchmarks import load_client
from benchmarks.gateways import GATEWAYS, start_server
from benchmarks.measure import get_idle_cpu_seconds, get_rss_megabytes, measure_medians
from benchmarks.report import Goal, print_table
from benchmarks.static_upstream import build_messages, configure_upstream
from keepturn.lab import prose

RELAY = "Keepturn relay"
SIZES = {"2 KB": 2_000, "400 KB": 400_000}
SHORT_EVENT_COUNT = 5
"""The number of events in an answer when the per-request cost is measured."""
STREAM_COUNT, EVENTS_PER_SECOND, EVENT_COUNT = 20, 25, 100
"""Low enough for every gateway. An overloaded one receives events in batches, which costs less CPU."""


async def send_requests(server, body, connections, seconds, max_requests=5000):
    """Send requests for `seconds`, and return the time to the first byte of each."""
    deadline, latencies = time.monotonic() + seconds, []

    async def run_worker():
        while time.monotonic() < deadline and len(latencies) < max_requests:
            latencies.append(await send_request(body))

    async with load_client.open_client(server, prose(SHORT_EVENT_COUNT)) as send_request:
        await asyncio.gather(*(run_worker() for _ in range(connections)))
    return latencies


async def run_streams(server, count, events, events_per_second, on_first_byte=lambda: None):
    body = load_client.build_body(build_messages(SIZES["2 KB"], events, events_per_second))
    async with load_client.open_client(server, prose(events), on_first_byte) as send_request:
        await asyncio.gather(*(send_request(body) for _ in range(count)))


def measure_cpu(server, coroutine):
    before = get_idle_cpu_seconds(server.process)
    result = uvloop.run(coroutine)
    return get_idle_cpu_seconds(server.process) - before, result


def measure_request_cpu_ms(server, body):
    cpu, latencies = measure_cpu(server, send_requests(server, body, connections=8, seconds=0.6))
    return cpu / len(latencies) * 1000


def measure_event_cpu_us(server):
    """Subtract the cost of short streams from that of long ones, to isolate the cost of the events."""
    short, long = (
        measure_cpu(server, run_streams(server, STREAM_COUNT, n, EVENTS_PER_SECOND))[0]
        for n in (SHORT_EVENT_COUNT, SHORT_EVENT_COUNT + EVENT_COUNT)
    )
    return (long - short) / (STREAM_COUNT * EVENT_COUNT) * 1e6


def measure_first_byte_ms(server, body):
    return (
        median(uvloop.run(send_requests(server, body, connections=1, seconds=0.3, max_requests=200))) * 1000
    )


def measure_loaded_megabytes(server, count=1000):
    """Sample when the last stream starts. Each lasts 8 s, so all are open unless the gateway is too slow."""
    samples, start_time = [], time.monotonic()

    def on_first_byte():
        is_last = len(samples) == count - 1 and time.monotonic() - start_time < 7
        samples.append(get_rss_megabytes(server.process) if is_last else None)

    uvloop.run(run_streams(server, count, events=9, events_per_second=1, on_first_byte=on_first_byte))
    return samples[-1]


def run_benchmark(home, include_peers):
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    bodies = {
        name: load_client.build_body(build_messages(size, SHORT_EVENT_COUNT)) for name, size in SIZES.items()
    }
    with ExitStack() as stack:
        upstream = stack.enter_context(start_server(configure_upstream, home))
        servers = {
            name: stack.enter_context(start_server(factory, home, upstream.url))
            for name, factory in GATEWAYS.items()
            if include_peers or name == RELAY
        }

        def measure_servers(repeats, measure, *args, targets=servers):
            return measure_medians(targets, repeats, lambda name: measure(targets[name], *args))

        measure_servers(1, measure_first_byte_ms, bodies["2 KB"])
        idle = measure_servers(1, lambda server: get_rss_megabytes(server.process))
        # JIT warm-up.
        measure_servers(1, lambda server: uvloop.run(send_requests(server, bodies["2 KB"], 8, seconds=3)))
        request = {size: measure_servers(5, measure_request_cpu_ms, body) for size, body in bodies.items()}
        first_byte = {}
        for size, body in bodies.items():
            times = measure_servers(3, measure_first_byte_ms, body, targets=servers | {"direct": upstream})
            first_byte[size] = {name: times[name] - times["direct"] for name in servers}
        event = measure_servers(3, measure_event_cpu_us)
        fast_servers = {name: server for name, server in servers.items() if name != "LiteLLM"}
        loaded = measure_servers(1, measure_loaded_megabytes, targets=fast_servers)

    rows = {
        **{f"CPU per request, {size} (ms)": values for size, values in request.items()},
        "CPU per event (µs)": event,
        **{f"Added time to first byte, {size} (ms)": values for size, values in first_byte.items()},
        "Idle memory (MB)": idle,
        "With 1,000 open streams (MB)": loaded,
    }
    print_table(
        "Gateways on healthy requests, with each value as a multiple of the relay's",
        ("", *servers),
        [(description, *(format_cell(row, name) for name in servers)) for description, row in rows.items()],
    )
    yield Goal("Relay: idle memory", idle[RELAY], "{:.0f} MB", maximum=50)
    yield Goal("Relay: memory with 1,000 open streams", loaded[RELAY], "{:.0f} MB", maximum=150)
    if not include_peers:
        return
    for size, cost in request.items():
        description = f"CPU per {size} request: the relay over Portkey"
        yield Goal(description, cost[RELAY] / cost["Portkey"], "{:.2f}×", maximum=0.25)
    yield Goal(
        "CPU per event: the relay over Portkey", event[RELAY] / event["Portkey"], "{:.2f}×", maximum=0.5
    )


def format_cell(row, name):
    if name not in row:
        return "not run"
    value = f"{row[name]:.3g}" if row[name] < 100 else f"{row[name]:,.0f}"
    return value if name == RELAY else f"{value} ({row[name] / row[RELAY]:.1f}×)"
