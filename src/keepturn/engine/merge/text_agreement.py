"""Accepts a suspicious line of text when two independent samples agree on it.

A correct answer may repeat a snippet, nest a code fence, or have a line such as `[build-system]`. A model
that misbehaves does so near the position that it was given. So the line is accepted if two consecutive
samples have it at the same position, and one of them wrote `MIN_DISTANCE` lines to get there. If the first
sample did not, a later one is requested from that much earlier.
"""

import re
from zlib import crc32

from keepturn.engine.continuation.request import ContinuationRequest
from keepturn.engine.merge.errors import MergeError, MergeFailureReason
from keepturn.engine.merge.reasoning import split_inline_reasoning
from keepturn.engine.merge.text_analysis import normalize_text

MIN_DISTANCE = 5
"""Non-blank lines. Fewer may be the rest of a line, a closing fence and the introduction of a restart."""
_COMPARED_LENGTH = 20
_NEAR_FLAG = 1
"""Set in the fingerprint of a line that is less than `MIN_DISTANCE` from the start of its sample."""
_LINE = re.compile(r"\S.*")


class AgreementCheck:
    def __init__(self, request: ContinuationRequest) -> None:
        self._previous_fingerprint = request.fingerprint
        self._start_line = count_lines(split_inline_reasoning(request.partial.text[: request.overlap_end])[1])

    def require_agreement(self, reason: MergeFailureReason, line_number: int, line: str) -> None:
        """Raise `MergeError` unless `line` is confirmed. `line_number` counts non-blank lines from 1."""
        excerpt = f"{line_number}:{normalize_text(line)[:_COMPARED_LENGTH]}"
        distant = (crc32(excerpt.encode(errors="replace")) or 1) << 1
        is_near = line_number - self._start_line < MIN_DISTANCE
        if self._previous_fingerprint not in ((distant,) if is_near else (distant, distant | _NEAR_FLAG)):
            raise MergeError(reason, distant | _NEAR_FLAG if is_near else distant)


def is_near_start(fingerprint: int) -> bool:
    return bool(fingerprint & _NEAR_FLAG)


def find_confirmation_start(answer: str, fingerprint: int) -> int:
    """Return the index from which a sample must be written to confirm `fingerprint`, or 0 if any will do."""
    lines = [*_LINE.finditer(answer)] if is_near_start(fingerprint) else []
    return lines[-MIN_DISTANCE - 1].end() if len(lines) > MIN_DISTANCE else 0


def count_lines(text: str) -> int:
    """Return the number of non-blank lines."""
    return len(_LINE.findall(text))
