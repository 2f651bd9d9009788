"""Replaces each value of each event with one of another type, in a first attempt and in a continuation."""

import copy
from collections import Counter

import pytest

from keepturn.lab import Answer
from tests.support.exchange_harness import (
    PATHS,
    RESET,
    RICH_ANSWER,
    ExchangeHarness,
    build_request,
    capture_response,
    encode_events,
    get_delta_text,
    parse_events,
)

TEXT_ANSWER = Answer(RICH_ANSWER.text, RICH_ANSWER.reasoning)
REPLACEMENTS = (None, 7, "x", [7], {"x": 7})
TERMINAL_MARKERS = {
    "chat": (b"data: [DONE]",),
    "messages": (b"event: message_stop",),
    "responses": (b"event: response.completed", b"event: response.incomplete"),
}


def iterate_paths(value, path=()):
    children = (
        value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    )
    for key, child in children:
        yield (*path, key)
        yield from iterate_paths(child, (*path, key))


def generate_malformed_streams(events):
    """Yield the index of the malformed event and the stream, for each path in each event type."""
    visited = set()
    for index, event in enumerate(events):
        for path in iterate_paths(event):
            if (event.get("type"), path) in visited:
                continue
            visited.add((event.get("type"), path))
            for replacement in REPLACEMENTS:
                parent = malformed = copy.deepcopy(event)
                for key in path[:-1]:
                    parent = parent[key]
                parent[path[-1]] = replacement
                yield index, [*events[:index], malformed, *events[index + 1 :]]


def assert_valid_outcome(protocol, result):
    """The client gets a visible error or one terminated stream, and no text twice."""
    if result.head.status >= 400:
        assert result.end.has_failed and b'"error"' in result.data
        return
    assert result.data.endswith(b"\n\n")
    events = parse_events(result.data)
    if result.end.has_failed:
        assert result.end.should_abort and events[-1]["error"]
    else:
        assert sum(map(result.data.count, TERMINAL_MARKERS[protocol])) == 1
    text = "".join(map(get_delta_text, events))
    assert Counter(text.replace("x", "")) <= Counter(RICH_ANSWER.text)


@pytest.mark.parametrize("ending", ["ok", "reasoning-only", "limit@8", "finish:content_filter@3"])
@pytest.mark.parametrize("protocol", PATHS)
def test_malformed_event_ends_in_error_or_terminated_stream_without_duplicate_text(protocol, ending):
    healthy = (
        capture_response(protocol) if ending == "ok" else capture_response(protocol, TEXT_ANSWER, ending)
    )
    events = parse_events(healthy)
    for index, malformed in generate_malformed_streams(events):
        scenarios = [
            ([encode_events(*malformed[: index + 2]), RESET], [healthy]),
            ([encode_events(*malformed[: len(malformed) * 2 // 3]), RESET], ["keep-alive", healthy]),
            ([encode_events(*events[: len(events) // 6]), RESET], [encode_events(*malformed)]),
            ([encode_events(*events[: len(events) // 2]), RESET], [encode_events(*malformed)]),
            ([encode_events(*malformed[: index + 1]), "keep-alive", encode_events(*malformed[index + 1 :])],),
        ]
        for replies in scenarios:
            assert_valid_outcome(
                protocol, ExchangeHarness(max_retries=1).run_exchange(build_request(protocol), *replies)
            )
