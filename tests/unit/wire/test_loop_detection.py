import json

import pytest

from keepturn.engine.settings import PRESETS
from keepturn.lab import prose
from keepturn.lab.model import LOOP
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_chunk,
    build_request,
    encode_events,
    extract_text,
)
from tests.support.wire_samples import MAX_BILLED_ATTEMPTS, respond_per_attempt


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("word_count", [5, 20, 60])
def test_text_loop_that_adds_one_line_per_attempt_fails_within_30_requests(preset, word_count):
    line = prose(word_count).replace("\n\n", " ")
    text = "".join(f"\n{number}. {line}" for number in range(1, 200)).lstrip()

    def respond_with_next_line(request):
        _, *appended = [message["content"] for message in json.loads(request.body)["messages"]]
        start = len(appended[0].strip("…")) if appended else 0
        overlap = appended[1].partition("this text:\n")[2] if appended else ""
        start = text.index(overlap, start)
        return [
            encode_events(build_chunk(content=text[start : text.index("\n", start + len(overlap) + 9)])),
            RESET,
        ]

    result = ExchangeHarness(preset=preset).run_exchange(build_request("chat"), respond_with_next_line)
    assert result.end.has_failed and len(result.requests) <= 30 and text.startswith(extract_text(result.data))


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "looping_chunk",
    [
        build_chunk(reasoning_content=LOOP * 10),
        build_chunk(tool_calls=[{"index": 0, "function": {"arguments": " " * 400}}]),
    ],
    ids=["loop", "spaces"],
)
def test_output_that_loops_in_every_attempt_exhausts_the_budget(preset, looping_chunk):
    result = ExchangeHarness(preset=preset).run_exchange(
        build_request("chat"), respond_per_attempt(lambda _: [encode_events(looping_chunk)] * 100)
    )
    assert result.end.has_failed and len(result.requests) <= MAX_BILLED_ATTEMPTS
