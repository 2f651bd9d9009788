"""Checks on merged text, from the overlap to the end of the reply.

Each guard is a filter: `feed_text` returns the text that is safe to deliver, and buffers only what may be the
start of a fault. `flush_text` returns the buffer at the end. Both raise `MergeError`.
"""

import re

from keepturn.engine.continuation.request import ContinuationRequest
from keepturn.engine.merge import text_analysis
from keepturn.engine.merge.errors import MergeError, MergeFailureReason
from keepturn.engine.merge.text_agreement import AgreementCheck, count_lines
from keepturn.engine.merge.text_copies import MAX_BUFFER_LENGTH, CopyIndex

_MARKUP_PREFIX = re.compile(r"\s*(?:[`~]+[\w+#-]*\s*|\|[-|: ]*)")

_MAX_REMARK_LENGTH = 200
_REMARK_OPENERS = (
    *("sorry", "apolog", "oops", "my ", "i ", "i'", "it seems", "it looks", "it appears", "looks like"),
    *("continuing", "to continue", "resuming", "picking up", "(", "[", "*("),
    *("抱歉", "对不起", "不好意思", "刚才", "我的", "上一", "（"),
)
_SENTENCE_END = re.compile(r"[.!?:](?=\s)|[。！？\n]")


class PromptQuotationGuard:
    """Rejects a quotation of the continuation prompt."""

    def __init__(self, request: ContinuationRequest) -> None:
        self._markers = [marker for marker in request.markers if marker not in request.partial.text]
        prefixes = {re.escape(marker[:end]) for marker in self._markers for end in range(1, len(marker))}
        self._marker_prefix = re.compile(rf"\s{{0,9}}(?:{'|'.join(prefixes)}|</?[\w-]{{0,24}}|)\Z")
        self._buffer = ""

    def feed_text(self, text: str) -> str:
        if not self._markers:
            return text
        text = self._buffer + text
        if any(marker in text for marker in self._markers):
            raise MergeError(MergeFailureReason.PROMPT_QUOTED)
        match = self._marker_prefix.search(text, max(len(text) - 40, 0))
        self._buffer = match[0] if match else ""
        return text[: len(text) - len(self._buffer)]

    def flush_text(self) -> str:
        text, self._buffer = self._buffer, ""
        return text


class RemarkGuard:
    """Rejects a sentence in which the model mentions the truncation. It buffers those that open like one."""

    def __init__(self, partial_text: str) -> None:
        self._partial_text = partial_text
        self._buffer = ""
        self._previous_character = partial_text[-1:]
        self._is_at_sentence_start = bool(re.search(r"[.!?:。！？\n]\s*\Z", partial_text[-20:]))

    def feed_text(self, text: str) -> str:
        text, index = self._buffer + text, 0
        if self._previous_character in tuple(".!?:") and text[:1].isspace():
            self._is_at_sentence_start = True
        while index < len(text):
            end = _SENTENCE_END.search(text, index)
            if self._is_at_sentence_start:
                sentence = text[index : end.end() if end else None]
                if self._check_sentence(sentence) and not end and len(sentence) < _MAX_REMARK_LENGTH:
                    break
            self._is_at_sentence_start, index = end is not None, end.end() if end else len(text)
        self._buffer = text[index:]
        self._previous_character = text[index - 1 : index] or self._previous_character
        return text[:index]

    def flush_text(self) -> str:
        text, self._buffer = self._buffer, ""
        return text

    def _check_sentence(self, sentence: str) -> bool:
        """Return whether `sentence` could still become a remark."""
        opening = sentence.lstrip()[:_MAX_REMARK_LENGTH].lower()
        if not opening.startswith(_REMARK_OPENERS):
            return any(opener.startswith(opening) for opener in _REMARK_OPENERS)
        if text_analysis.has_truncation_phrase(opening, self._partial_text):
            raise MergeError(MergeFailureReason.REMARK)
        return True


class CopyGuard:
    """Rejects a line that begins a copy of the partial text, or reopens the truncated code block or table.

    A model sees the continuation as a new message, and tends to make it self-contained.
    """

    def __init__(self, partial_text: str, first_added: str, request: ContinuationRequest) -> None:
        self._agreement = AgreementCheck(request)
        self._copies = CopyIndex(partial_text, first_added, is_repeated=request.is_repeated)
        complete_lines, _, self._line = partial_text.rpartition("\n")
        """The delivered part of the current line."""
        self._line_number = count_lines(complete_lines) + 1
        self.open_fences = text_analysis.find_open_fences(complete_lines)
        """The opening lines of the truncated code block and of those inside it, until it is closed."""
        self._row_count = (
            0 if self.open_fences else len(text_analysis.find_trailing_rows(f"{complete_lines}\n"))
        )
        """The number of rows of the truncated table, until that table ends."""
        self._is_copy_confirmed = False
        """A second sample has confirmed the copy that the current line belongs to."""
        self._buffer = ""

    def feed_text(self, text: str) -> str:
        text, index = self._buffer + text, 0
        while index < len(text):
            end = text.find("\n", index) + 1
            line = self._line + text[index : end or None]
            may_be_copy = not self._line.strip() and self._check_copy(text[index : index + MAX_BUFFER_LENGTH])
            may_be_markup = not end and _MARKUP_PREFIX.fullmatch(line)
            if (may_be_copy or may_be_markup) and len(text) - index < MAX_BUFFER_LENGTH:
                break
            if end:
                self._check_line(line)
            self._line, index = "" if end else line[:MAX_BUFFER_LENGTH], end or len(text)
        self._buffer = text[index:]
        return text[:index]

    def flush_text(self) -> str:
        text, self._buffer = self._buffer, ""
        if self._copies.find_copy(text) and self._copies.may_repeat_block(text):
            raise MergeError(MergeFailureReason.RESTART)
        *lines, self._line = (self._line + text).split("\n")
        for line in (*lines, self._line):
            self._check_line(line)
        return text

    def _check_copy(self, text: str) -> bool:
        """Return whether `text`, which starts a line, could still become a copy."""
        if not (reason := self._copies.find_copy(text)):
            return self._copies.may_become_copy(text)
        if not self._is_copy_confirmed:
            self._agreement.require_agreement(reason, self._line_number, text.lstrip().partition("\n")[0])
            self._is_copy_confirmed = True
        return self._copies.may_repeat_block(text)

    def _check_line(self, line: str) -> None:
        if self._row_count > 1 and text_analysis.is_table_delimiter(line):
            raise MergeError(MergeFailureReason.WRAPPER_REOPENED)
        self._row_count = self._row_count + 1 if self._row_count and text_analysis.is_table_row(line) else 0
        if self.open_fences:
            opener = self.open_fences[0]
            if opener.strip() == line.strip() and not text_analysis.is_closing_fence(opener, line):
                self._agreement.require_agreement(
                    MergeFailureReason.WRAPPER_REOPENED, self._line_number, line
                )
            text_analysis.update_open_fences(self.open_fences, line)
        if line.strip():
            self._line_number += 1
            self._is_copy_confirmed = self._is_copy_confirmed and self._copies.contains_text(line)
