"""`./dev replay DIRECTORY`: replays recordings of real providers, such as vercel/ai's `__fixtures__`.

A stream is `*.chunks.txt`, with one event per line. A non-streaming reply is `*.json`. Each must pass through
unchanged in one request. Each stream is also truncated at every event and then sent in full. The result must
be an error, or equal what the SDK assembles from the complete stream.
"""

import argparse
import json
import sys
import warnings
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_request,
    encode_events,
    parse_with_sdk,
)

TERMINAL_EVENTS = ("message_stop", "response.completed", "response.incomplete", "response.failed")


def detect_protocol(event):
    match event:
        case {"choices": [] | [{"delta": _} | {"message": _}, *_]}:
            return "chat"
        case {"type": "message_start" | "message"}:
            return "messages"
        case {"type": "response.created"} | {"object": "response"}:
            return "responses"
    return None


def read_streams(path):
    """Yield each stream in `path`. A file may contain the replies of several steps."""
    events = []
    for line in filter(str.strip, path.read_text(encoding="utf-8").splitlines()):
        events.append(json.loads(line))
        if events[-1].get("type") in TERMINAL_EVENTS:
            yield events
            events = []
    if events:
        yield [*events, "[DONE]"]


def summarize_stream(protocol, data):
    """Return the result that the SDK assembles from `data`, without ids."""
    parsed = parse_with_sdk.__wrapped__(protocol, data)
    kinds = [
        getattr(part, "type", "")
        for part in getattr(parsed.raw, "output", None) or getattr(parsed.raw, "content", ())
    ]
    return parsed.text, parsed.reasoning, parsed.calls, parsed.finish_reason, kinds


def replay_stream(name, protocol, events, counts):
    frames = [encode_events(event) for event in events]
    complete = b"".join(frames)
    if not replay_complete(name, build_request(protocol), complete, counts):
        return
    try:
        expected = summarize_stream(protocol, complete)
    except Exception:
        counts["streams that the SDK cannot assemble"] += 1
        return
    for frame_count in range(1, len(frames)):
        result = ExchangeHarness().run_exchange(
            build_request(protocol), [b"".join(frames[:frame_count]), RESET], complete
        )
        try:
            if result.end.has_failed:
                outcome = "an error"
            else:
                outcome = (
                    "the same result" if summarize_stream(protocol, result.data) == expected else "WRONG"
                )
        except Exception as error:
            outcome = f"WRONG ({error!r:.80})"
        counts[f"truncations that gave {outcome}"] += 1
        if "WRONG" in outcome:
            print(f"{name}, truncated after {frame_count} events: {outcome}")


def replay_complete(name, request, reply, counts):
    result = ExchangeHarness().run_exchange(request, reply)
    if passed := (result.data, len(result.requests)) == (reply, 1):
        counts["replies passed through unchanged"] += 1
    else:
        counts["replies changed or retried"] += 1
        print(f"{name}: {len(result.requests)} requests; {result.events[-1:] and result.events[-1]}")
    return passed


def main():
    parser = argparse.ArgumentParser(prog="./dev replay", description=__doc__)
    parser.add_argument("directory", type=Path)
    counts = Counter()
    warnings.simplefilter("ignore")  # the SDK warns about unknown event types
    for path in sorted(parser.parse_args().directory.rglob("*")):
        with suppress(json.JSONDecodeError):
            if path.name.endswith(".chunks.txt"):
                for events in read_streams(path):
                    if protocol := detect_protocol(events[0]):
                        replay_stream(path.name, protocol, events, counts)
            elif path.suffix == ".json" and (
                protocol := detect_protocol(json.loads(reply := path.read_bytes()))
            ):
                replay_complete(path.name, build_request(protocol, stream=False), reply, counts)
    print(*(f"{count:7,} {label}" for label, count in sorted(counts.items())), sep="\n")
    return 1 if not counts or any("WRONG" in label for label in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
