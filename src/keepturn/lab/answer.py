"""The content that the scripted model generates."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import cycle
from random import Random

_UNSPACED = r"\u2e80-\ua4cf\uff00-\uffef"
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)|\s+")

_SENTENCE = [
    choices.split()
    for choices in (
        "The One That Another Every This",
        "quiet patient young careful weary clever cheerful stubborn honest nimble solemn eager",
        "pilot baker sailor weaver farmer keeper miller tailor porter mason ranger potter",
        "carried mended painted counted traded weighed borrowed polished lifted packed found hid",
        "a some his her our their",
        "heavy broken narrow wooden copper faded dusty round spare plain sturdy small",
        "lantern basket ladder barrel compass kettle ledger anchor saddle blanket hammer parcel",
        "near behind beside beyond under past",
        "gate pier shed dock bridge tower barn mill well lock yard road",
    )
]


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Mapping[str, object] | str = field(default_factory=dict)
    """A string is the input of a free-form tool."""

    @property
    def json(self) -> str:
        if isinstance(self.arguments, str):
            return self.arguments
        return json.dumps(dict(self.arguments), ensure_ascii=False)


@dataclass(frozen=True)
class Answer:
    text: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    after_tools: str | Answer = "Done."
    """The reply to a tool result. An `Answer` here can call tools again."""

    @property
    def size(self) -> int:
        """The number of characters billed for one reply without faults."""
        return len(self.text) + len(self.reasoning) + sum(len(call.json) for call in self.tool_calls)

    @property
    def reworded(self) -> str:
        """The text of the `reworded` behavior. It has the same first word, and differs by the third."""
        tokens = split_words(self.text)
        fillers = cycle((" rather", " indeed", " also"))
        for index in range(min(1, len(tokens) - 1), len(tokens), 5) if tokens else ():
            tokens[index] += next(fillers)
        return "".join(tokens)

    def get_reply_after(self, tool_rounds: int) -> Answer:
        """Return the reply that follows `tool_rounds` rounds of tool results."""
        if not tool_rounds:
            return self
        if isinstance(self.after_tools, str):
            return Answer(self.after_tools)
        return (
            self.after_tools.get_reply_after(tool_rounds - 1)
            if self.after_tools.tool_calls
            else self.after_tools
        )


def split_words(text: str) -> list[str]:
    """Split `text` into tokens: a word with its leading whitespace, or one CJK character."""
    return _WORD.findall(text)


def prose(words: int, seed: int = 0) -> str:
    """Return readable text of exactly `words` words. Sentences are numbered, so each is unique."""
    random_source = Random(seed)
    sentence_count = words // (len(_SENTENCE) + 1) + 1
    columns = [random_source.choices(choices, k=sentence_count) for choices in _SENTENCE]
    tokens: list[str] = []
    for number, (first, *rest) in enumerate(zip(*columns, strict=True)):
        separator = " " if number % 5 else "\n\n"
        tokens += [separator + first, *(f" {token}" for token in rest), f" {number + 1}."]
    return "".join(tokens[:words]).lstrip()
