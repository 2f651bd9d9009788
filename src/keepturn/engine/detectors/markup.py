"""Detect a tool call that arrives as text, in the model's native markup, because the server did not parse it.

Such text is never converted to a call. It is buffered, so that the model can be reprompted for a valid call.
Markup inside a sentence, backticks or a code fence is an example, and is not buffered.
"""

import re
from collections.abc import Callable, Collection

_OPENING_TAGS = (
    *("<|DSML|", "<|tool▁calls▁begin|>", "<|tool_calls_section_begin|>", "<tool_call>", "<function_calls>"),
    *("<function=", "<invokename=", "<minimax:tool_call>"),
)
_MAX_NAME_OFFSET = 200
"""The tool's name must appear within this many characters of the opening tag."""
TAG_START = re.compile(r"(?:(?<=[\n.!。！])|^)[ \t]{0,3}(<)")
"""The DSH bundle uses this pattern too, so it must also be valid in JavaScript."""
_CLOSING_TAG = re.compile(
    r"</[^<>\n]{0,24}(?:calls?|invoke|function)>|<[^<>\n]{0,24}(?:calls▁|section_)end.>"
)
_MAX_TAG_LENGTH = 64


class MarkupDetector:
    """`get_tool_names` returns the request's tools. It is called only after a possible opening tag."""

    def __init__(self, get_tool_names: Callable[[], Collection[str]]) -> None:
        self._get_tool_names = get_tool_names
        self._unscanned_parts: list[str] = []
        """The text whose code fences are not yet included in `_fence_count`."""
        self._fence_count = 0
        self._head = self._tail = ""
        self.buffered_length = 0
        """The number of trailing characters that may be a tool call."""
        self.is_call = False

    def feed_text(self, delta: str) -> None:
        if self.buffered_length:
            self._extend_candidate(delta)
        elif "<" in delta:
            self._find_opening_tag(delta)
        self._unscanned_parts.append(delta)

    def _find_opening_tag(self, delta: str) -> None:
        unscanned = "".join(self._unscanned_parts)
        # Keep the last characters, because a fence or a line's indentation may span two deltas.
        counted = unscanned[:-8].rstrip("`~")
        self._fence_count += _count_fences(counted)
        self._unscanned_parts = [lookbehind := unscanned[len(counted) :]]
        text = lookbehind + delta
        for match in TAG_START.finditer(text, max(len(lookbehind) - 3, 0)):
            index = match.start(1)
            if (
                index >= len(lookbehind)
                and _matches_opening_tag(text[index : index + _MAX_TAG_LENGTH])
                and self._get_tool_names()
            ):
                if (self._fence_count + _count_fences(text[:index])) % 2 == 0:
                    self._extend_candidate(text[index:])
                return

    def _extend_candidate(self, delta: str) -> None:
        self.buffered_length += len(delta)
        self._head += delta[: _MAX_NAME_OFFSET - len(self._head)]
        self._tail = (self._tail + delta)[-_MAX_NAME_OFFSET - len(delta) :]
        names = () if self.is_call else self._get_tool_names()
        self.is_call |= any(
            re.search(rf"""["'=>.\n]{re.escape(name)}["'>:<\n]""", self._head) for name in names
        )
        *closed_parts, trailing_text = _CLOSING_TAG.split(self._tail)
        is_example = closed_parts and trailing_text.strip() and not trailing_text.lstrip().startswith("<")
        if (
            is_example
            or not _matches_opening_tag(self._head)
            or (self.buffered_length >= _MAX_NAME_OFFSET and not self.is_call)
        ):
            self.buffered_length, self.is_call, self._head, self._tail = 0, False, "", ""


def _matches_opening_tag(text: str) -> bool:
    normalized = re.sub(r"[｜‖|][｜‖| ]*", "|", text[:_MAX_TAG_LENGTH]).replace(" ", "")
    return any(tag.startswith(normalized) or normalized.startswith(tag) for tag in _OPENING_TAGS)


def _count_fences(text: str) -> int:
    return len(re.findall(r"`{3,}|~{3,}", text))
