"""Checks that CPU time is linear in the size of the answer and of the DSH log."""

import time
from contextlib import closing
from statistics import median

import uvloop

from benchmarks import gateways, load_client
from benchmarks.hard_replies import HARD_REPLIES
from benchmarks.integrations import run_dsh_turn
from benchmarks.measure import get_idle_cpu_seconds, measure_medians
from benchmarks.report import Goal, print_table
from keepturn.engine.continuation.prompts import build_continuation
from keepturn.engine.continuation.request import ContinuationStrategy
from keepturn.engine.merge.text import TextEnd, TextMerger
from keepturn.engine.output.partial import PartialOutput
from keepturn.lab import Answer, Lab, prose
from keepturn.lab.answer import split_words
from tests.support.dsh_harness import DshHost

WORD_COUNTS = (16_500, 165_000)
"""100 KB and 1 MB."""
TURN_COUNTS = (100, 1000)
MAX_COST_RATIO = 15
"""The maximum cost ratio for ten times the input. A quadratic algorithm has a ratio of 100."""


def measure_merge_ms(word_count, restart):
    tokens = split_words(text := prose(word_count))
    partial_text = "".join(tokens[: word_count * 9 // 10])
    start_time = time.process_time()
    request = build_continuation(PartialOutput(partial_text), ContinuationStrategy.OVERLAP)
    merger = TextMerger(request)
    rest = "".join(
        map(merger.feed_text, tokens if restart else split_words(text[request.overlap_start :]))
    ) + merger.end_text(TextEnd.STOP)
    elapsed = time.process_time() - start_time
    assert partial_text + rest == text
    return elapsed * 1000


def measure_resume_ms(lab, process, send_request, word_count):
    """Return the CPU time for an answer that is truncated at 90% and resumed."""
    lab.load([f"reset@{word_count * 9 // 10}"], Answer(prose(word_count)))
    before = get_idle_cpu_seconds(process)
    send_request(lab.answer.text)
    assert len(lab.requests) == 2
    return (get_idle_cpu_seconds(process) - before) * 1000


def measure_relay(home, lab):
    async def send_request(text):
        async with load_client.open_client(relay, text) as send:
            await send(load_client.build_body([{"role": "user", "content": "Go."}]))

    with gateways.start_server(gateways.configure_relay, home, lab.url) as relay:
        return measure_medians(
            WORD_COUNTS,
            3,
            lambda word_count: measure_resume_ms(
                lab, relay.process, lambda text: uvloop.run(send_request(text)), word_count
            ),
        )


def measure_dsh(home, lab):
    session = None

    def send_request(text):
        assert run_dsh_turn(host, "Go.", session) == (text, [])

    with closing(DshHost(home / "dsh", lab.url, {})) as host:
        measure_resume_ms(lab, host.process, send_request, WORD_COUNTS[0])
        by_size = measure_medians(
            WORD_COUNTS, 1, lambda word_count: measure_resume_ms(lab, host.process, send_request, word_count)
        )
        session, by_turns, completed_turns = "long", {}, 0
        for turn_count in TURN_COUNTS:
            lab.load([], Answer("Done."))
            for _ in range(turn_count - completed_turns):
                send_request("Done.")
            by_turns[turn_count] = median(
                measure_resume_ms(lab, host.process, send_request, 400) for _ in range(5)
            )
            completed_turns = turn_count + 5
    return by_size, by_turns


def run_benchmark(home):
    rows = {
        "TextMerger, 100 KB and 1 MB": measure_medians(
            WORD_COUNTS, 5, lambda word_count: measure_merge_ms(word_count, restart=False)
        ),
        "TextMerger after a restart, 100 KB and 1 MB": measure_medians(
            WORD_COUNTS, 3, lambda word_count: measure_merge_ms(word_count, restart=True)
        ),
    }
    for description, measure_ms in HARD_REPLIES.items():
        rows[f"{description}, 100 KB and 1 MB"] = measure_medians((100_000, 1_000_000), 3, measure_ms)
    with Lab(keep_bodies=False) as lab:
        rows["A resumed answer in the relay, 100 KB and 1 MB"] = measure_relay(home, lab)
        by_size, by_turns = measure_dsh(home, lab)
    rows["A resumed answer in DSH, 100 KB and 1 MB"] = by_size
    rows["A resumed answer in a DSH log of 100 and 1,000 turns"] = by_turns

    costs = {description: tuple(row.values()) for description, row in rows.items()}
    cells = [
        (description, f"{base_ms:,.1f}", f"{scaled_ms:,.1f}", f"{scaled_ms / base_ms:.1f}×")
        for description, (base_ms, scaled_ms) in costs.items()
    ]
    print_table("Scaling", ("", "CPU (ms)", "At ten times", "Ratio"), cells)
    worst = max(scaled_ms / base_ms for base_ms, scaled_ms in costs.values())
    yield Goal("Cost ratio at ten times the input, worst case", worst, "{:.1f}×", maximum=MAX_COST_RATIO)
