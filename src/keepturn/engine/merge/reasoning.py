"""Merges reasoning. It is not the answer, so it needs no verified overlap, but it must not be duplicated."""

import re

_OPEN_TAG, _CLOSE_TAG = "<think>", "</think>"
_INLINE_REASONING = re.compile(r"\s*<think>(.*?)(</think>\s*|\Z)", re.DOTALL)
_MIN_RESTART_LENGTH = 24
"""A shorter common prefix could occur by chance."""


def split_inline_reasoning(text: str) -> tuple[str, str]:
    """Return the content of the `<think>` block at the start of `text`, and the answer after it."""
    match = _INLINE_REASONING.match(text)
    return (match[1], text[match.end() :]) if match else ("", text)


def requires_reasoning_in_history(model: str) -> bool:
    """With tools, DeepSeek refuses a turn without reasoning. It does not bind reasoning to the history."""
    return "deepseek" in model.lower()


class ReasoningMerger:
    """Appends a continuation's reasoning to `partial_reasoning`, without any prefix that the two share."""

    def __init__(self, partial_reasoning: str) -> None:
        self._partial = partial_reasoning
        self._repeated_length: int | None = 0 if partial_reasoning else None

    def feed_reasoning(self, text: str) -> str:
        if self._repeated_length is None:
            return text
        expected = self._partial[self._repeated_length : self._repeated_length + len(text)]
        shared = next((index for index, char in enumerate(expected) if char != text[index]), len(expected))
        repeated_length = self._repeated_length = self._repeated_length + shared
        if shared == len(text):
            return ""
        self._repeated_length = None
        if repeated_length == len(self._partial):
            return text[shared:]
        if repeated_length < _MIN_RESTART_LENGTH:
            text = self._partial[:repeated_length] + text[shared:]
        return text if text[0].isspace() or self._partial[-1].isspace() else f"\n\n{text}"


class InlineReasoningFilter:
    """Removes a leading `<think>` block from a continuation, or appends it to one that was truncated."""

    def __init__(self, partial_text: str) -> None:
        match = _INLINE_REASONING.match(partial_text)
        self._open_block = ReasoningMerger(match[1]) if match and not match[2] else None
        self._buffer = ""
        self._is_in_block = False
        self._is_in_answer = not partial_text.strip()

    def split_text(self, text: str) -> tuple[str, str]:
        """Return the text to append to the truncated block, and the text that belongs to the answer."""
        if self._is_in_answer:
            return "", text
        self._buffer += text
        if not self._is_in_block:
            start = self._buffer.lstrip()
            if _OPEN_TAG.startswith(start):
                return "", ""
            if not start.startswith(_OPEN_TAG):
                return self._close_block("", separator="\n\n"), self._buffer
            self._buffer, self._is_in_block = start.removeprefix(_OPEN_TAG), True
        reasoning, close_tag, answer = self._buffer.partition(_CLOSE_TAG)
        if close_tag:
            return self._close_block(reasoning), answer
        self._buffer = reasoning[-len(_CLOSE_TAG) :]
        return self._extend_block(reasoning[: -len(_CLOSE_TAG)]), ""

    def _close_block(self, reasoning: str, separator: str = "") -> str:
        self._is_in_answer = True
        return self._extend_block(reasoning) + (_CLOSE_TAG + separator if self._open_block else "")

    def _extend_block(self, reasoning: str) -> str:
        return self._open_block.feed_reasoning(reasoning) if self._open_block and reasoning else ""
