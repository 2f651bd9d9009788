"""Replies that are costly to recover, run through an in-memory exchange. Sizes are in bytes of content."""

import json
import time
from itertools import batched

from keepturn.lab import prose
from tests.support.exchange_harness import RESET, ExchangeHarness, build_chunk, build_request, encode_events

_TRUNCATION_COUNT = 30


def measure_exchange_ms(request, *responses):
    """Return the CPU time and the record of one exchange, which must succeed."""
    start_time = time.process_time()
    record = ExchangeHarness().run_exchange(request, *responses)
    elapsed = time.process_time() - start_time
    assert not record.end.has_failed
    return elapsed * 1000, record


def encode_text(text, delta_length):
    chunks = (build_chunk(content=text[i : i + delta_length]) for i in range(0, len(text), delta_length))
    reads = (encode_events(*batch) for batch in batched(chunks, 200, strict=False))
    return [*reads, encode_events(build_chunk("stop"), "[DONE]")]


def measure_code_blocks_ms(size):
    text = "".join(
        f"Step {n}:\n\n```python\ntotal_{n} = sum(line.price_{n} for line in order_{n}.paid_lines)\n```\n\n"
        for n in range(size // 96)
    )
    end = text.index("sum(", len(text) // 2) + 3
    start = text.rindex("Step", 0, end)
    truncated = [encode_events(build_chunk(content=text[:end])), RESET]
    elapsed_ms, record = measure_exchange_ms(build_request("chat"), truncated, encode_text(text[start:], 40))
    assert len(record.requests) == 2
    return elapsed_ms


def measure_array_ms(size):
    head = '{"rows": ['
    arguments = json.dumps({"rows": [{"id": n, "email": f"user{n}@example.com"} for n in range(size // 48)]})
    step = len(arguments) // _TRUNCATION_COUNT

    def continue_call(request):
        opening = json.loads(request.body)["messages"][-1]["content"].rpartition(f"\n{head}")
        rest = arguments[arguments.index(opening[2]) if opening[1] else len(head) :]
        deltas = [head, *(rest[i : i + 100] for i in range(0, min(len(rest), step), 100))]
        calls = [
            {"id": "a", "function": {"name": "insert"}},
            *({"function": {"arguments": d}} for d in deltas),
        ]
        frames = [encode_events(build_chunk(tool_calls=[call | {"index": 0}])) for call in calls]
        return [*frames, RESET if len(rest) > step else encode_events(build_chunk("tool_calls"), "[DONE]")]

    elapsed_ms, record = measure_exchange_ms(build_request("chat"), continue_call)
    assert len(record.requests) >= _TRUNCATION_COUNT
    return elapsed_ms


def measure_non_streamed_retry_ms(size):
    text = prose(size // 6)
    elapsed_ms, record = measure_exchange_ms(
        build_request("chat", stream=False), [b'{"id"', RESET], encode_text(text, 4)
    )
    assert json.loads(record.data)["choices"][0]["message"]["content"] == text
    return elapsed_ms


def measure_comments_ms(size):
    comments = [b":\n\n" * 1000] * (size // 3000)
    return measure_exchange_ms(build_request("chat"), comments + encode_text("Done.", 5))[0]


HARD_REPLIES = {
    "Text with many code blocks": measure_code_blocks_ms,
    "An array argument with 30 truncations": measure_array_ms,
    "A non-streamed retry": measure_non_streamed_retry_ms,
    "SSE comments before the answer": measure_comments_ms,
}
