"""Recovery latency: the time from a truncation, or the end of an outage, to the next request."""

import time
from math import inf

from benchmarks.integrations import EXACT, KEEPTURN_INTEGRATIONS, start_integrations
from benchmarks.measure import measure_medians
from benchmarks.report import Goal, print_table
from keepturn.lab import Answer, prose

TRUNCATIONS = {
    "Truncated after 200 words": (["reset@200"], Answer(prose(220)), ""),
    "Truncated after 2,000 words, 400 KB prompt": (
        ["pace:2000+reset@2000"],
        Answer(prose(2020)),
        prose(65_000),
    ),
}
OUTAGE_SECONDS = (4.1, 21.1)
"""Fractional, so that an outage does not end exactly when a probe is sent."""
TIMEOUT_SECONDS = 12


def get_retry_latency_ms(result):
    """Return the milliseconds from the truncation to the next request, or infinity if the turn failed."""
    return (result.requests[1].time - result.requests[0].ended) * 1000 if result.outcome == EXACT else inf


def measure_truncation(integrations, truncation):
    return measure_medians(
        integrations, 3, lambda name: get_retry_latency_ms(integrations[name].run_turn(*truncation))
    )


def measure_outage(integrations, seconds):
    turns = {
        name: integration.start_turn([f"outage:{seconds}"], Answer(prose(20)))
        for name, integration in integrations.items()
    }
    deadline, latencies = time.monotonic() + seconds + TIMEOUT_SECONDS, {}
    for name, wait_for_result in turns.items():
        result, outage = wait_for_result(deadline), integrations[name].lab.outages[-1]
        latencies[name] = (result.requests[1].time - outage.ended) * 1000 if result.outcome == EXACT else inf
    return latencies


def run_benchmark(home, include_peers):
    with start_integrations(home, include_peers=include_peers) as integrations:
        truncations = {
            description: measure_truncation(integrations, truncation)
            for description, truncation in TRUNCATIONS.items()
        }
        outages = {
            f"Outage of {seconds} s": measure_outage(integrations, seconds) for seconds in OUTAGE_SECONDS
        }

    columns = truncations | outages
    rows = [
        (
            name,
            *(
                "fails" if latencies[name] == inf else f"{latencies[name]:,.0f}"
                for latencies in columns.values()
            ),
        )
        for name in integrations
    ]
    print_table("Milliseconds until the next request", ("", *columns), rows)
    for description, group, limit in (("a truncation", truncations, 50), ("an outage's end", outages, 1000)):
        worst = max(latencies[name] for latencies in group.values() for name in KEEPTURN_INTEGRATIONS)
        yield Goal(f"From {description} to the next request, worst case", worst, "{:,.0f} ms", maximum=limit)
