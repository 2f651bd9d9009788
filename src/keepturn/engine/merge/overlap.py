"""Selects the overlap: the end of the partial output, which a continuation repeats to show its position."""

import re
from collections.abc import Iterable

from keepturn.engine.merge import text_analysis
from keepturn.engine.output.partial import count_content_bytes

MIN_OVERLAP_BYTES = 24
"""A shorter overlap could occur by chance."""
MAX_OVERLAP_LENGTH = 2000
SHORT_BLOCKS, LONG_BLOCKS, NO_BLOCKS = range(600), range(600, MAX_OVERLAP_LENGTH), range(0)
_MAX_SENTENCE_BYTES = 120
_MAX_LINE_LENGTH = 400
_MIN_WITHHELD_BYTES = 16

_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\ua4cf\uff00-\uffef"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]{{1,24}}")
"""A word, or one character of a script that is written without spaces."""
_INDENT = re.compile(r"[ \t]+\S")
_LINE_BREAK = re.compile("\n")
_SENTENCE_BREAK = re.compile(r"\n+|(?<=\D[.!?]) +|[。！？]+")


def find_text_overlap(text: str) -> int | None:
    """Return the overlap's start index in answer text, preferably that of a sentence or a line."""
    starts = (index for index in _find_starts(text, _SENTENCE_BREAK) if not _could_recur_next(text, index))
    start = _find_last_unique(text, list(starts))
    if start is None or count_content_bytes(text[start:]) > _MAX_SENTENCE_BYTES:
        return _find_last_unique(text, find_word_starts(text), 2 * MIN_OVERLAP_BYTES) or start
    return start


def extend_to_block(text: str, start: int, block_lengths: range) -> int:
    """Move `start` to the start of its code block, table or list, if that has one of `block_lengths`.

    A small model does not begin in the middle of a block. It invents a header, or treats it as complete.
    """
    lines = text[: start + len(text[start:].partition("\n")[0])]
    if text_analysis.find_open_fence(lines):
        block_start = len(lines) - len(text_analysis.find_code_blocks(lines)[-1])
    else:
        block_start = len("".join(lines[:start].rpartition("\n\n")[:2]))
    is_multiline = "\n" in text[block_start:].partition("\n\n")[0]
    can_extend = is_multiline and len(text) - block_start in block_lengths
    return block_start if can_extend and is_unique_suffix(text, block_start) else start


def find_argument_overlap(text: str, withheld: str) -> int | None:
    """Return the overlap's start index in a string argument. `withheld` is known to follow `text`."""

    def filter_unambiguous(starts: Iterable[int]) -> list[int]:
        return [index for index in starts if not is_ambiguous(text, text[index:], withheld)]

    lines = _find_starts(text, _LINE_BREAK)
    # Only an overlap with an indented line shows that the model preserves indentation.
    indented = [
        index for index in lines if len(text) - index <= _MAX_LINE_LENGTH and _INDENT.match(text, index)
    ]
    start = _find_last_unique(text, filter_unambiguous(i for i in lines if not indented or i <= indented[-1]))
    if start is None or len(text) - start > _MAX_LINE_LENGTH:
        return (
            _find_last_unique(text, filter_unambiguous(find_word_starts(text)), 2 * MIN_OVERLAP_BYTES)
            or start
        )
    return start


def find_withheld_start(text: str, *, complete_lines: bool) -> int:
    """Return the start index of the last lines of `text`, or of its last words if the last line is long."""
    line_start = text.rfind("\n", 0, len(text.rstrip())) + 1
    by_lines = line_start and (complete_lines or len(text) - line_start <= _MAX_LINE_LENGTH)
    starts = [*_find_starts(text[:line_start], _LINE_BREAK)] if by_lines else find_word_starts(text)
    return next((i for i in reversed(starts) if count_content_bytes(text[i:]) >= _MIN_WITHHELD_BYTES), 0)


def is_ambiguous(text: str, repeated: str, withheld: str) -> bool:
    """Return whether `repeated + withheld` can also be read as a shorter suffix of `text`, then `withheld`.

    The shortest such suffix is empty: the model has omitted the overlap, which recurs in the data.
    """
    reply, index = repeated[: 2 * MAX_OVERLAP_LENGTH] + withheld, -1
    while 0 <= (index := reply.find(withheld, index + 1)) < len(reply) - len(withheld):
        if text.endswith(reply[:index]):
            return True
    return False


def find_word_starts(text: str) -> list[int]:
    return [word.start() for word in _WORD.finditer(text, max(len(text) - MAX_OVERLAP_LENGTH, 0))]


def is_unique_suffix(text: str, start: int) -> bool:
    """Return whether `text[start:]` occurs only once, and does not end with its own beginning."""
    suffix = text[start:].strip()
    index = 0
    while (index := suffix.find(suffix[:8], index + 1)) > 0:
        if suffix.startswith(suffix[index:]):
            return False
    return text.find(suffix) >= start


def _find_starts(text: str, separator: re.Pattern[str]) -> list[int]:
    window_start = max(len(text) - MAX_OVERLAP_LENGTH, 0)
    starts = [match.end() for match in separator.finditer(text, window_start)]
    return starts if window_start else [0, *starts]


def _find_last_unique(text: str, starts: list[int], min_bytes: int = MIN_OVERLAP_BYTES) -> int | None:
    candidates = (
        start for start in reversed(starts) if start == 0 or count_content_bytes(text[start:]) >= min_bytes
    )
    return next((start for start in candidates if is_unique_suffix(text, start)), None)


def _could_recur_next(text: str, start: int) -> bool:
    """Return whether a model that skips to the next line is likely to begin with the lines from `start`."""
    if text[start - 1 : start] != "\n":
        return False
    _, line_break, last_line = text[start:].rpartition("\n")
    if not line_break:
        return count_content_bytes(last_line) < 2 * MIN_OVERLAP_BYTES
    previous_line = text[max(start - _MAX_LINE_LENGTH, 0) : start].rstrip().rpartition("\n")[2]
    return previous_line.startswith(last_line) or text.startswith(last_line, start)
