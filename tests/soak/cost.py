"""Checks the lab's billed output against the cost limits in docs/recovery.md."""

import re

MAX_BILLED_RETRIES, MAX_SMALL_ADVANCES, MIN_PROGRESS_CHARS = 5, 20, 128
REPEAT_COUNT = 100
"""Above every retry budget, but finite: a budget that fails is reported instead of hanging the soak."""
_OVERLOAD_STEP = re.compile(r"\+(error|finish)@")


def repeat_last_fault_randomly(script, random_source):
    """Repeat the last fault in 10% of scripts, if it is billed. Unbilled faults are retried without limit."""
    *first, last = script
    is_billed = "+" in last or last == "bad-json"
    return [*first, f"{last}*{REPEAT_COUNT}"] if is_billed and random_source.random() < 0.1 else script


def find_cost_violations(requests, script, answer_size):
    """Yield a message for each exceeded limit. `answer_size` is in characters."""
    requests = [request for request in requests if request.billed or not _OVERLOAD_STEP.search(request.step)]
    max_advances = answer_size // MIN_PROGRESS_CHARS
    max_wasted = 1 + MAX_BILLED_RETRIES + max_advances
    max_requests = len(script) + max_wasted + (MAX_SMALL_ADVANCES + max_advances) + max_advances
    if len(requests) > max_requests:
        yield f"{len(requests)} requests, but the limit is {max_requests}"
    # Each earlier fault may cause a regeneration that still makes progress.
    max_billed = (max_wasted + len(script)) * answer_size
    if (billed := sum(request.billed for request in requests)) > max_billed:
        yield f"{billed:,} characters were billed, but the limit is {max_billed:,}"
