"""How the scripted model continues truncated text: as requested, or with a fault of real models."""

import re
from collections.abc import Callable
from typing import NamedTuple

from keepturn.lab.answer import split_words


class SplitText(NamedTuple):
    """An answer, split at the position that the continuation prompt specifies."""

    before: str
    overlap: str
    """The text that the prompt requests at the start of the continuation."""
    rest: str
    prompt: str

    @property
    def complete(self) -> str:
        return self.before + self.overlap + self.rest

    @property
    def partial(self) -> str:
        return self.before + self.overlap


def repeat_last_words(split: SplitText, word_count: int) -> str:
    return "".join(split_words(split.partial)[::-1][:word_count][::-1]).lstrip() + split.rest


def _get_prompt_fragment(split: SplitText) -> str:
    tags = re.findall(r"</\w+-\w+>", split.prompt)
    return str(tags[-1] if tags else "\n\n" + split.prompt.partition(".")[0])


TEXT_BEHAVIORS: dict[str, Callable[[SplitText], str]] = {
    "obedient": lambda split: split.overlap + split.rest,
    "plain": lambda split: split.rest,
    "trimmed": lambda split: split.rest.lstrip(),
    "restart": lambda split: split.complete,
    "nothing": lambda split: split.overlap,
    "titled": lambda split: (
        "".join(f"{title} (part two)\n\n" for title in split.before[:60].splitlines()[:1])
        + split.overlap
        + split.rest
    ),
    "relapse": lambda split: f"{split.overlap}\n\n{split.complete}",
    "encore": lambda split: f"{split.overlap}{split.rest}\n\n{split.complete}",
    "regret": lambda split: f"{split.overlap}\n\nMy bad, I lost the thread there.\n\n{split.rest.lstrip()}",
    "apology": lambda split: (
        split.overlap
        + re.sub(r"(?<=[.。])(?=\s|$)", " Sorry, my previous message was cut off.", split.rest, count=1)
    ),
    "content": lambda split: f"{split.overlap}\n\n(Nothing further needs adding.)",
    "twice": lambda split: f"{split.overlap}\n{split.overlap}{split.rest}",
    "split": lambda split: f"{split.overlap}\n{split.rest.lstrip()}",
    "dots": lambda split: f"{split.overlap}...{split.rest}",
    "refence": lambda split: f"{split.overlap}\n```python\n{split.rest.lstrip()}",
    "quoting": lambda split: f"I had got as far as: {split.overlap}\n\nAnd now the remainder:\n{split.rest}",
    "musing": lambda split: (
        f"<think>\nI am to open with {split.overlap} and then go on.\n</think>\n\n{split.overlap}{split.rest}"
    ),
    "tagged": lambda split: split.overlap + split.rest + _get_prompt_fragment(split),
    "aside": lambda split: " no can do, as I have no way of telling what came before this point in the text.",
    "line-again": lambda split: split.partial.rpartition("\n")[2] + split.rest,
    "next-line": lambda split: "\n" + split.rest.partition("\n")[2],
    "fenced": lambda split: f"```json\n{split.complete}\n```",
}
