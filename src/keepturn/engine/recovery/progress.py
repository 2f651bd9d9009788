"""The progress rule: whether an attempt has added enough to forgive earlier failures.

Small advances have a budget of their own, so that a few words per attempt cannot count as progress for ever.
"""

import zlib

from msgspec.structs import replace

from keepturn.engine.failures.failure import ARGUMENTS_PENDING, RUNAWAY, Kind
from keepturn.engine.output.partial import count_content_bytes
from keepturn.engine.recovery.messages import AttemptResult
from keepturn.engine.recovery.state import ProgressState

MIN_PROGRESS_BYTES = 24
"""More than a token or two. Less is also cheaper to regenerate than to continue."""
FULL_PROGRESS_BYTES = 128
"""Each multiple of this refunds one small advance and one billed attempt."""
_MAX_SMALL_ADVANCES = 20
_MAX_RESTARTS = 3
_MAX_REASONING_RESUMES = 30
"""A model can produce new reasoning indefinitely without approaching an answer."""
_DICTIONARY_LENGTH = 32_768
_MAX_COMPRESSION_RATIO = 8
"""Prose and code compress to about a third."""


def measure_progress(
    state: ProgressState, result: AttemptResult, restart_count: int
) -> tuple[ProgressState, int]:
    """Return the content bytes that the attempt has added, or 0 if they do not count as progress."""
    failure, partial = result.failure, result.partial
    if failure.kind is not Kind.LIMIT and partial.length > sum(state.lengths):
        state = replace(state, resume_count=state.resume_count + 1)
    if failure.kind is Kind.EMPTY or failure.code == RUNAWAY.code:
        return state, 0
    text_length, reasoning_length, arguments_length = state.lengths
    arguments = "".join(call.arguments for call in partial.calls)
    new_bytes = _count_new_bytes(partial.text, text_length) + _count_new_bytes(arguments, arguments_length)
    may_count_reasoning = state.reasoning_resume_count < _MAX_REASONING_RESUMES
    if failure.code == ARGUMENTS_PENDING.code:  # it has completed a value, however short the remainder
        new_bytes = max(new_bytes, MIN_PROGRESS_BYTES)
    elif new_bytes < MIN_PROGRESS_BYTES and not (text_length or arguments_length) and may_count_reasoning:
        new_bytes = count_content_bytes(partial.reasoning[reasoning_length:])
        if new_bytes >= MIN_PROGRESS_BYTES:
            state = replace(state, reasoning_resume_count=state.reasoning_resume_count + 1)
    min_bytes = (
        FULL_PROGRESS_BYTES if state.small_advance_count >= _MAX_SMALL_ADVANCES else MIN_PROGRESS_BYTES
    )
    if new_bytes < min_bytes or restart_count > _MAX_RESTARTS:
        return state, 0
    small_advance_count = max(state.small_advance_count - (new_bytes // FULL_PROGRESS_BYTES or -1), 0)
    return replace(
        state, small_advance_count=small_advance_count, advance_count=state.advance_count + 1
    ), new_bytes


def _count_new_bytes(text: str, start: int) -> int:
    """Return the content bytes of `text[start:]`, or fewer if it is nearly a copy of earlier text."""
    added, earlier = text[start:], text[max(start - _DICTIONARY_LENGTH, 0) : start]
    if text.find(added) < start:
        return 0
    compressor = zlib.compressobj(wbits=-zlib.MAX_WBITS, zdict=earlier.encode(errors="replace"))
    compressed = compressor.compress(added.encode(errors="replace")) + compressor.flush()
    return min(count_content_bytes(added), _MAX_COMPRESSION_RATIO * len(compressed))
