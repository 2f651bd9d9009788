"""The session of `session.py` on a simulated clock, so that long calls are delivered live."""

from benchmarks import session, workloads
from benchmarks.report import Goal, print_table
from tests.support.exchange_harness import ExchangeHarness, build_request, parse_with_sdk
from tests.support.sdk_clients import get_expected_calls
from tests.support.wire_samples import serve_lab

CLIENT_RETRIES = 5
"""The default of Codex and OpenCode. Claude Code makes 10."""
TOOLS = [{"type": "function", "function": tool} for tool in workloads.TOOLS]


def run_reply(harness, lab, get_response, reply, lifetimes, retries):
    """Return whether the client got the exact reply, and how many characters were generated."""

    def get_timed_response(request):
        head, *chunks = get_response(request)
        frames = b"".join(chunks).split(b"\n\n")[:-1]
        delay = lab.requests[-1].billed / session.CHARS_PER_SECOND / len(frames)
        return [
            session.FIRST_TOKEN_SECONDS,
            head,
            *(part for frame in frames for part in (delay, frame + b"\n\n")),
        ]

    if lifetimes[0] > reply.answer.size:
        harness.now += session.FIRST_TOKEN_SECONDS + reply.answer.size / session.CHARS_PER_SECOND
        return True, reply.answer.size
    lab.load([f"end@chars:{count}" for count in lifetimes], reply.answer)
    for _ in range(1 + retries):
        result = harness.run_exchange(build_request("chat", tools=TOOLS), get_timed_response)
        if not result.end.has_failed:
            actual = parse_with_sdk("chat", result.data)
            assert (actual.text, actual.calls) == (reply.answer.text, get_expected_calls(reply.answer))
            return len(lab.requests) <= len(lifetimes), lab.billed
    return False, lab.billed


def run_benchmark(home):
    description, rows = "The session, three times", []
    replies = session.build_workloads()[description]
    size = sum(reply.answer.size for reply in replies)
    with serve_lab([], replies[0].answer) as (lab, get_response):
        for is_shared in (True, False):
            for retries in (CLIENT_RETRIES, 0):
                shared, results = ExchangeHarness(), []
                for number, reply in enumerate(replies):
                    harness = shared if is_shared else ExchangeHarness()
                    lifetimes = session.generate_lifetimes(f"{description} {number}")
                    results.append(run_reply(harness, lab, get_response, reply, lifetimes, retries))
                lost = [reply for reply, (is_exact, _) in zip(replies, results, strict=True) if not is_exact]
                discarded = (
                    sum(billed for _, billed in results) - size + sum(reply.answer.size for reply in lost)
                )
                route = "one route for the session" if is_shared else "a new route for each reply"
                rows.append((f"{retries} client retries, {route}", len(lost), f"{discarded / size:.1%}"))
                if retries:
                    yield Goal(
                        f"Live calls: lost with a retrying client, {route}", len(lost), "{}", maximum=0
                    )
    print_table(f"Live calls: {len(replies):,} replies", ("", "Lost", "Discarded"), rows)
