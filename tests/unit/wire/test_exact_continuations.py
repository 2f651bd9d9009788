"""Real Markdown and code, truncated at seeded offsets on the wire, where text cannot be replaced."""

import json
import re
import sysconfig
from functools import cache
from importlib.metadata import distributions
from pathlib import Path
from random import Random

import pytest

from keepturn.lab import prose
from keepturn.lab.text_behaviors import TEXT_BEHAVIORS, SplitText
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_chunk,
    build_request,
    encode_events,
    extract_text,
)

MAX_LENGTH = 6000
OVERLAP_INTRODUCTION = "must begin with exactly this text:\n"


def take_lines(text, length=MAX_LENGTH):
    return text[:length].rpartition("\n")[0].strip("\n")


@cache
def load_modules():
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [take_lines(path.read_text("utf-8")) for path in paths if path.stat().st_size > MAX_LENGTH]


@cache
def load_readmes():
    metadata = (each.metadata for each in distributions())
    texts = {
        each["Description"].strip()
        for each in metadata
        if "markdown" in each.get("Description-Content-Type", "") and each["Name"] != "keepturn"
    }
    return sorted(text for text in texts if 1000 < len(text) < 30_000)


def build_snippet_then_file(random_source):
    lines = random_source.choice(load_modules()).split("\n")
    start = random_source.choice([0, random_source.randrange(len(lines) - 20)])
    snippet, file = "\n".join(lines[start : start + 20]), "\n".join(lines)
    return f"Change this part:\n\n```python\n{snippet}\n```\n\nThe complete file:\n\n```python\n{file}\n```"


def build_nested_fences(random_source):
    fence = random_source.choice(["```", "````"])
    readme = random_source.choice([text for text in load_readmes() if "```" in text])
    return f"Here is the README:\n\n{fence}markdown\n{readme}\n{fence}\n\nSave it in the project's root."


CORPUS = {
    "markdown": lambda random_source: random_source.choice(load_readmes()),
    "code": lambda random_source: f"The module:\n\n```python\n{random_source.choice(load_modules())}\n```",
    "snippet then file": build_snippet_then_file,
    "nested fences": build_nested_fences,
}


def encode_text(text):
    return [encode_events(build_chunk(content=text[i : i + 90])) for i in range(0, len(text), 90)]


def run_truncated(text, offset, behavior=TEXT_BEHAVIORS["obedient"]):
    """Return the client's text and the exchange's record. An unchanged request gets a different answer."""

    def continue_text(request):
        *_, assistant, user = [{}, *json.loads(request.body)["messages"]]
        overlap = user["content"].partition(OVERLAP_INTRODUCTION)[2]
        start = text.find(overlap, len(assistant.get("content", "").removesuffix("…")))
        reply = "A new sample, which has other words."
        if overlap and start >= 0:
            reply = behavior(SplitText(text[:start], overlap, text[start + len(overlap) :], user["content"]))
        return [*encode_text(reply), encode_events(build_chunk("stop"), "[DONE]")]

    first = [encode_events(build_chunk(content=text[:offset])), RESET]
    record = ExchangeHarness().run_exchange(build_request("chat"), first, continue_text)
    return extract_text(record.data), record


@pytest.mark.parametrize("kind", CORPUS)
def test_compliant_model_finishes_99_percent_of_truncation_offsets(kind):
    random_source, sample_count, failures = Random(24), 200, []
    for _ in range(sample_count):
        text = CORPUS[kind](random_source)
        offset = random_source.randrange(1, len(text))
        answer, record = run_truncated(text, offset)
        assert text.startswith(answer) if record.end.has_failed else answer == text
        if record.end.has_failed:
            failures.append(text[len(answer) - 80 : len(answer) + 80])
    assert len(failures) <= sample_count // 100, failures


INTRODUCTION = "".join(f"{prose(10, seed)}\n" for seed in range(6))
TABLE = "| Plan | Price |\n|---|---|\n| Free | 0 |\n| Team | 9 |\n"


@pytest.mark.parametrize(
    "ending",
    [
        f'\n[build-system]\nrequires = ["hatchling"]\n\n[project]\nname = "demo"\n\n{prose(12, 9)}',
        f"\n{TABLE}\n{TABLE.replace('9', '12')}\n{prose(12, 9)}",
        f"\n```markdown\n# Demo\n\n```sh\npip install demo\n```\n\nRun it.\n```\n\n{prose(12, 9)}",
        "\nThat is all.\n\nSorry for the long answer. (It needed the detail.)\n\nGood luck!",
    ],
    ids=["section header", "second table", "nested fence", "finished sentence"],
)
def test_compliant_model_finishes_at_every_offset_around_a_suspicious_line(ending):
    text = INTRODUCTION + ending
    for offset in range(len(INTRODUCTION) - 3, len(text) + 1):
        answer, record = run_truncated(text, offset)
        assert (answer, record.end.has_failed) == (text, False), text[:offset]


def finish_line(split):
    return split.overlap + split.rest.partition("\n")[0]


def get_block(split):
    return split.complete[split.complete.index("```") :]


MISBEHAVIORS = {
    **{
        name: TEXT_BEHAVIORS[name]
        for name in ("relapse", "encore", "regret", "content", "twice", "dots", "refence", "fenced", "tagged")
    },
    "line then restart": lambda split: f"{finish_line(split)}\n{split.complete}",
    "line then block": lambda split: f"{finish_line(split)}\n{get_block(split)}",
    "line then fence": lambda split: split.overlap + split.rest.replace("\n", "\n```python\n", 1),
    "closed then block": lambda split: f"{finish_line(split)}\n```\n\nIn full:\n\n{get_block(split)}",
    "rest then block": lambda split: f"{split.overlap}{split.rest}\n\n{get_block(split)}",
    "line then copy": lambda split: (
        split.overlap
        + split.rest.replace("\n", "\n" + "".join(split.complete.splitlines(keepends=True)[3:30]), 1)
    ),
    "line only": finish_line,
}


@pytest.mark.parametrize("name", MISBEHAVIORS)
def test_model_that_misbehaves_at_every_attempt_gets_no_wrong_answer_accepted(name):
    functions = (
        f"def total_{n}(order):\n    return sum(line.price_{n} for line in order)\n\n" for n in range(30)
    )
    text = f"These functions compute the totals of an order:\n\n```python\n{''.join(functions)}```"
    for offset in range(800, len(text) - 200, 37):
        answer, record = run_truncated(text, offset, MISBEHAVIORS[name])
        assert record.end.has_failed or answer.rstrip() == text, offset
        assert len(re.findall(r"def total_5\b", answer)) == 1, offset
