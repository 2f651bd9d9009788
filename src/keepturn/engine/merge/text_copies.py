"""Finds copies of the partial text in a continuation. Each lookup takes text that starts a line."""

from bisect import bisect_left
from collections import Counter

from keepturn.engine.merge.errors import MergeError, MergeFailureReason
from keepturn.engine.merge.text_analysis import find_code_blocks, normalize_text, skip_characters
from keepturn.engine.output.partial import count_content_bytes

MAX_BUFFER_LENGTH = 4000
"""The most text that is buffered for one lookup."""
_MAX_COMPARED_BLOCK_LENGTH = 3000
_MIN_COPY_LENGTH, _COPY_LENGTH, _REPEATED_COPY_LENGTH = 60, 120, 400
"""Non-whitespace characters. Code may repeat itself, so the limit rises when the model writes it again."""
_HISTORY_LENGTH = 32_768


class CopyIndex:
    def __init__(self, partial_text: str, first_added: str, *, is_repeated: bool) -> None:
        is_long_enough = count_content_bytes(partial_text) >= _MIN_COPY_LENGTH
        self._normalized = normalize_text(partial_text if is_long_enough else partial_text + first_added)
        self._history = normalize_text(partial_text[-_HISTORY_LENGTH:])
        self._copy_length = _REPEATED_COPY_LENGTH if is_repeated else _COPY_LENGTH
        blocks = [
            normalize_text(block[:_MAX_COMPARED_BLOCK_LENGTH]) for block in find_code_blocks(partial_text)
        ]
        counts = Counter(block[: self._copy_length] for block in blocks)
        self._head = self._normalized[: self._copy_length]
        openings = {self._head, *(opening for opening, count in counts.items() if count == 1)}
        self._openings = sorted(each for each in openings if count_content_bytes(each) >= _MIN_COPY_LENGTH)
        """The beginnings of the answer and of its code blocks."""
        self._restarts = blocks[-1:]
        """A model that completes its message repeats one of these blocks, and does so in every sample."""
        if blocks and self._normalized.startswith(blocks[0]):  # a later file may begin with this snippet
            self._head, self._restarts = "", [blocks[0], blocks[-1]]

    def find_copy(self, text: str) -> MergeFailureReason | None:
        """Return the kind of copy that `text` begins with. Raise `MergeError` if it restarts the answer."""
        prefix = self._get_prefix(text)
        index = bisect_left(self._openings, f"{prefix}\0") - 1
        if index >= 0 and prefix.startswith(opening := self._openings[index]):
            if self._normalized.count(opening) > 1:
                del self._openings[index]
            elif opening == self._head:
                raise MergeError(MergeFailureReason.RESTART)
            else:
                return MergeFailureReason.RESTART
        if len(prefix) < self._copy_length or prefix not in self._history:
            return None
        first_line = normalize_text(text.lstrip().partition("\n")[0])[: self._copy_length]
        # A line that the partial text already has more than once is boilerplate.
        return MergeFailureReason.COPY if self._history.count(first_line) == 1 else None

    def may_become_copy(self, text: str) -> bool:
        prefix = self._get_prefix(text)
        index = bisect_left(self._openings, prefix)
        return len(prefix) < self._copy_length and (
            prefix in self._history
            or any(each.startswith(prefix) for each in self._openings[index : index + 1])
        )

    def may_repeat_block(self, text: str) -> bool:
        """Return whether `text` could still become the last code block. Raise `MergeError` once it has."""
        normalized = normalize_text(text)
        if normalized.startswith(tuple(self._restarts)):
            raise MergeError(MergeFailureReason.RESTART)
        return any(block.startswith(normalized) for block in self._restarts)

    def contains_text(self, text: str) -> bool:
        return normalize_text(text) in self._history

    def _get_prefix(self, text: str) -> str:
        return normalize_text(text[: skip_characters(text, self._copy_length)])
