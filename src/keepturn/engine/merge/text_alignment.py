"""Finds and verifies the overlap at the start of a text continuation.

The overlap is a suffix of the partial text that is too long and too rare to occur by chance. Models do not
reproduce whitespace and letter case faithfully, so positions here are indices into the normalized text.
"""

import re

from keepturn.engine.continuation.request import ContinuationRequest, ContinuationStrategy
from keepturn.engine.merge import overlap, text_analysis
from keepturn.engine.merge.errors import MergeError, MergeFailureReason
from keepturn.engine.merge.reasoning import split_inline_reasoning
from keepturn.engine.merge.text_analysis import normalize_text, skip_characters
from keepturn.engine.output.partial import count_content_bytes

MAX_PREAMBLE_LENGTH = 200
MIN_REPEATED_BYTES = 12
_MAX_ALIGNMENTS = 32
_ELLIPSIS = re.compile(r"\s*(?:\.{3}|…+)")


class TextAligner:
    def __init__(self, request: ContinuationRequest) -> None:
        self._request = request
        self.answer = split_inline_reasoning(request.partial.text)[1]
        self.normalized = normalize_text(self.answer)
        self._requested_start, self._min_start, self._withheld_start = (
            len(self.normalized) - len(normalize_text(request.partial.text[index:]))
            for index in (request.overlap_start, request.min_overlap_start, request.overlap_end)
        )
        self._table_header = [*map(normalize_text, text_analysis.find_trailing_rows(self.answer)[:2])]
        self.characters_needed = 0
        """How many more characters to wait for before aligning again. This keeps a long overlap linear."""

    @property
    def has_withheld_text(self) -> bool:
        return self._withheld_start < len(self.normalized)

    def strip_overlap(self, reply: str, *, has_ended: bool) -> str | None:
        """Return what follows the overlap in `reply`, or `None` if the overlap may still be arriving."""
        self.characters_needed = 0
        if self._request.strategy is ContinuationStrategy.PREFILL:  # some servers echo the prefill first
            normalized = normalize_text(reply)
            if len(self.normalized) >= MIN_REPEATED_BYTES and normalized.startswith(self.normalized):
                return reply[skip_characters(reply, len(self.normalized)) :]
            return None if not has_ended and self._is_partial_match(normalized, 0) else reply
        preambles = self._find_preambles(reply)
        for preamble_end, has_fence in preambles:
            text = reply[preamble_end:]
            normalized = normalize_text(text)
            starts = [
                start for start in self._find_starts(normalized) if not has_fence or self._is_in_code(start)
            ]
            if matches := [start for start in starts if normalized.startswith(self.normalized[start:])]:
                if self._withheld_start in matches and len(matches) > 1:  # it repeated nothing, or everything
                    raise MergeError(MergeFailureReason.AMBIGUOUS_OVERLAP)
                start = self._requested_start if self._requested_start in matches else matches[0]
                end = skip_characters(text, len(self.normalized) - start)
                if self._is_sufficient(start, text[:end], text[end:]):
                    return text[end:]
                if not text[end:].strip():
                    return None
            if any(self._is_partial_match(normalized, start) for start in starts):
                return None
        may_be_preamble = len(reply) < MAX_PREAMBLE_LENGTH and "\n" not in reply[preambles[-1][0] :].lstrip()
        if may_be_preamble and not self._request.is_restart:
            return None
        raise MergeError(MergeFailureReason.NO_OVERLAP)

    def starts_with_overlap(self, text: str) -> bool:
        """Return whether `text`, which follows the overlap, begins with the overlap a second time."""
        normalized = normalize_text(text)
        starts = (
            i for i in self._find_starts(normalized) if i == self._requested_start or i >= self._min_start
        )
        prefixes = (self.normalized[start : start + len(normalized)] for start in starts)
        return any(
            normalized.startswith(each) and count_content_bytes(each) >= MIN_REPEATED_BYTES
            for each in prefixes
        )

    def contains_overlap(self, text: str) -> bool:
        """Return whether `text` has the last sentence of the partial text anywhere."""
        start = overlap.find_text_overlap(self.answer.rstrip()) or 0
        return normalize_text(self.answer[start:]).rstrip(".:!?。：") in normalize_text(text)

    def _find_preambles(self, reply: str) -> list[tuple[int, bool]]:
        """Return each index at which the overlap may start, and whether a code fence precedes it."""
        preambles, has_fence = [(0, False)], False
        for line in re.finditer(
            r"\s*(.*)\n", "" if self._request.is_restart else reply[:MAX_PREAMBLE_LENGTH]
        ):
            is_header = normalize_text(line[1]) in self._table_header
            if text_analysis.is_fence(line[1]):
                if has_fence:
                    break
                has_fence = True
            elif not (is_header or (text_analysis.is_preamble(line[1]) and not has_fence)):
                break
            preambles.append((line.end(), has_fence))
        ellipses = [
            (match.end(), fence) for end, fence in preambles if (match := _ELLIPSIS.match(reply, end))
        ]
        return sorted(preambles + ellipses)

    def _find_starts(self, normalized_reply: str) -> list[int]:
        """Return the positions in the partial text at which `normalized_reply` could have started."""
        if self._request.is_restart:
            return [0]
        starts, index = {0, self._requested_start, self._min_start}, len(self.normalized)
        prefix = normalized_reply[: 8 if normalized_reply[:8].isascii() else 4]  # within MIN_REPEATED_BYTES
        for _ in range(_MAX_ALIGNMENTS):
            if (index := self.normalized.rfind(prefix, 0, index + len(prefix) - 1)) < 0:
                break
            starts.add(index)
        if self._request.strategy is ContinuationStrategy.SHORT_OVERLAP:
            return sorted(starts | {self._withheld_start})
        return sorted(start for start in starts if start < self._withheld_start)

    def _is_partial_match(self, normalized_reply: str, start: int) -> bool:
        remaining = len(self.normalized) - start - len(normalized_reply)
        if is_match := remaining > 0 and self.normalized.startswith(normalized_reply, start):
            self.characters_needed = min(remaining - 1, len(normalized_reply) // 4)
        return is_match

    def _is_sufficient(self, start: int, repeated: str, rest: str) -> bool:
        """Return whether `repeated`, which matches the partial text from `start`, verifies the position."""
        request = self._request
        if request.is_restart:
            return True
        unprompted = repeated[skip_characters(repeated, self._withheld_start - start) :]
        if unprompted.count("\n") != request.partial.text[request.overlap_end :].rstrip().count("\n"):
            return False  # a new line that happens to begin with the withheld text
        original = self.answer[self._get_answer_index(start) :]
        if text_analysis.is_reindented(original, repeated):
            return False
        if start in (self._requested_start, self._min_start):
            return True
        if start == self._withheld_start:
            return self.normalized.find(self.normalized[start:], self._min_start) == start
        if not overlap.is_unique_suffix(self.normalized, start):
            return False
        # Similar lines recur by themselves, so an overlap shorter than requested must stay within one line.
        whitespace = text_analysis.get_trailing_whitespace(
            self.answer
        ) + text_analysis.get_leading_whitespace(rest)
        is_within_line = bool(rest.strip()) and "\n" not in original + whitespace
        return start < self._min_start or (
            is_within_line and count_content_bytes(original) >= MIN_REPEATED_BYTES
        )

    def _get_answer_index(self, position: int) -> int:
        return skip_characters(self.answer, position + 1) - 1

    def _is_in_code(self, position: int) -> bool:
        return bool(text_analysis.find_open_fence(self.answer[: self._get_answer_index(position)]))
