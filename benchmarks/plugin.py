"""The CPU time that the plugin and its sidecar add to DSH's startup and to a healthy turn."""

import time
from collections import defaultdict
from contextlib import ExitStack, closing
from functools import partial
from random import Random
from statistics import median

from benchmarks import workloads
from benchmarks.integrations import build_noop_tools_row, run_dsh_turn
from benchmarks.measure import collect_interleaved_samples, compute_absolute_overhead, get_idle_cpu_seconds
from benchmarks.report import Goal, print_table
from keepturn.lab import Answer, Lab, prose
from tests.support.dsh_harness import DshHost

HOST_SETTINGS = {"Stock DSH": None, "Keepturn": {}}
BOOT, BOOT_COUNT, REPEATS = "Boot, with a first turn of one word", 4, 2
WORDS_PER_SECOND, FIRST_TOKEN_SECONDS = 50, 1
"""Typical values for a real model."""
TURNS = {
    "A turn of 150 words": Answer(prose(150)),
    "A turn with a 1.5 KB call": Answer(
        "Now.", tool_calls=[workloads.generate_command_call(1500, Random(0))], after_tools="Done."
    ),
}


def measure_boot(directory, lab, order, samples, turns):
    """JIT optimization differs between host processes, so turns are compared over several boots."""
    hosts = {}

    def record_sample(description, action, name):
        cpu = get_idle_cpu_seconds(hosts[name].process) if name in hosts else 0
        start_time = time.perf_counter()
        action(name)
        samples[description, "time", name].append(time.perf_counter() - start_time)
        samples[description, "CPU", name].append(get_idle_cpu_seconds(hosts[name].process) - cpu)

    def start_host(name):
        rows = [build_noop_tools_row(directory, workloads.TOOLS)]
        hosts[name] = stack.enter_context(
            closing(DshHost(directory / name, lab.url, HOST_SETTINGS[name], rows=rows))
        )
        run_turn(name)

    def run_turn(name):
        assert run_dsh_turn(hosts[name], "Go.") == (lab.answer.text, list(lab.answer.tool_calls))

    with ExitStack() as stack:
        lab.load([], Answer("Ready."))
        collect_interleaved_samples(order, 1, partial(record_sample, BOOT, start_host))
        for description, answer in turns.items():
            lab.load([], answer)
            collect_interleaved_samples(order, 1, run_turn)
            lab.load([f"slow:{FIRST_TOKEN_SECONDS}+pace:{WORDS_PER_SECOND}*"])
            collect_interleaved_samples(order, REPEATS, partial(record_sample, description, run_turn))


def run_benchmark(home):
    samples = defaultdict(list)
    with Lab(keep_bodies=False) as lab:
        measure_boot(home, lab, HOST_SETTINGS, defaultdict(list), {})  # creates the DSH home directories
        for number in range(BOOT_COUNT):
            measure_boot(home, lab, list(HOST_SETTINGS)[:: -1 if number % 2 else 1], samples, TURNS)

    rows = []
    for description in (BOOT, *TURNS):
        baseline = samples[description, "CPU", "Stock DSH"]
        overhead = compute_absolute_overhead(samples[description, "CPU", "Keepturn"], baseline)
        rows.append((description, f"{median(baseline) * 1000:,.0f}", f"{overhead * 1000:+,.0f}"))
        if description != BOOT:
            duration = min(samples[description, "time", "Stock DSH"])  # machine load can only increase it
            yield Goal(
                f"Plugin. {description}: CPU added, relative to its duration",
                overhead / duration,
                "{:+.1%}",
                maximum=0.01,
            )
    print_table("Milliseconds of CPU", ("", "Stock DSH", "Added by the plugin"), rows)
