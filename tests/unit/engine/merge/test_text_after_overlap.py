"""Continuations with a correct overlap, followed by an error that small models were observed to make."""

import pytest
from msgspec.structs import replace

from keepturn.engine.continuation.prompts import build_continuation
from keepturn.engine.continuation.request import ContinuationStrategy
from keepturn.engine.output.partial import PartialOutput
from keepturn.lab import prose
from tests.support.text_merges import (
    CODE,
    JSON,
    LIST,
    PROSE,
    build_overlap_request,
    merge_deltas,
    split_deltas,
)

LONG_TABLE = "| River | Length | Sea |\n|---|---|---|\n" + "".join(
    f"| {prose(1, row)} | {row * 917} km | {prose(3, -row)} |\n" for row in range(1, 40)
)
FENCED_JSON = f"Three services:\n\n```json\n{JSON}\n```\n\nEach of them is an object, and has its own port."
FILLER = f" {prose(40)}\n\n"


def merge_continuation(partial_text, rest, strategy=ContinuationStrategy.OVERLAP, after_failures=False):
    request = replace(
        build_continuation(PartialOutput(partial_text), strategy), merge_failures=2 if after_failures else 0
    )
    return merge_deltas(request, split_deltas(partial_text[request.overlap_start :] + rest))


@pytest.mark.parametrize("strategy", [ContinuationStrategy.OVERLAP, ContinuationStrategy.SHORT_OVERLAP])
@pytest.mark.parametrize(
    ("text", "repeated"),
    [
        (PROSE, PROSE),
        (FENCED_JSON, FENCED_JSON),
        (FENCED_JSON, f"```json\n{JSON}\n```"),
        (CODE, CODE[CODE.index("```") :]),
    ],
    ids=["prose", "all", "json", "code"],
)
def test_restart_long_after_the_overlap_is_rejected_and_not_emitted(text, repeated, strategy):
    answer, is_merged = merge_continuation(text[:-9], text[-9:] + FILLER + repeated, strategy)
    assert not is_merged and answer.rstrip() == (text + FILLER).rstrip()


def test_block_with_a_repeated_prefix_is_accepted_after_two_merge_failures():
    edited_block = FENCED_JSON[FENCED_JSON.index("```") :].replace("3\n    }\n]", "5\n    }\n]")
    answer, is_merged = merge_continuation(FENCED_JSON[:-9], FENCED_JSON[-9:] + FILLER + edited_block)
    assert not is_merged
    assert merge_continuation(answer, f"\n\n{edited_block}", after_failures=True) == (
        FENCED_JSON + FILLER + edited_block,
        True,
    )


@pytest.mark.parametrize("copied_index", range(4))
@pytest.mark.parametrize("strategy", [ContinuationStrategy.OVERLAP, ContinuationStrategy.SHORT_OVERLAP])
def test_copy_of_any_part_of_the_partial_text_is_rejected(copied_index, strategy):
    parts = [
        f"CREATE TABLE t{n} (\n" + "".join(f"    c{n}{m} INT NOT NULL,\n" for m in range(9)) + ");\n\n"
        for n in range(6)
    ]
    text = "Six tables:\n\n```sql\n" + "".join(parts)
    truncation_index = text.index("c43")
    answer, is_merged = merge_continuation(
        text[: truncation_index + 3], f"{text[truncation_index + 3 :]}{parts[copied_index]}```", strategy
    )
    assert not is_merged and text.startswith(answer) and "t5" in answer


def test_truncated_code_block_is_not_reopened_inside_itself():
    partial_text = '```python\ndef merge(spans):\n    """Merges spans that overlap, and returns them'
    docstring = f" sorted.{FILLER}    ```\n    merge([])\n    ```\n\n"
    assert merge_continuation(partial_text, f'{docstring}    """\n```') == (
        f'{partial_text}{docstring}    """\n```',
        True,
    )
    assert (
        merge_continuation(partial_text, f"{docstring}    ```python\n    def merged():\n```")[0].count(
            "python"
        )
        == 1
    )


@pytest.mark.parametrize("strategy", [ContinuationStrategy.OVERLAP, ContinuationStrategy.SHORT_OVERLAP])
def test_continuation_that_ends_inside_the_truncated_code_block_is_rejected(strategy):
    for end in range(CODE.index("read(path)"), CODE.rindex("```"), 7):
        assert not merge_continuation(
            CODE[: CODE.index("read(path)")], CODE[CODE.index("read(path)") : end], strategy
        )[1]


@pytest.mark.parametrize("text", [LIST, LONG_TABLE])
def test_list_that_ends_with_the_truncated_item_is_accepted_only_with_short_overlap(text):
    partial_text, rest = text[: len(text) // 2 - 9], text[len(text) // 2 - 9 :].partition("\n")[0]
    assert merge_continuation(partial_text, rest) == (partial_text, False)
    assert merge_continuation(partial_text, rest, ContinuationStrategy.SHORT_OVERLAP) == (
        partial_text + rest,
        True,
    )


def test_list_that_ends_with_a_truncated_multiline_item_is_rejected():
    partial_text = f"1. **Brakes**\n   {prose(12)}\n\n2. **Paint**\n   {prose(12, 1)} Look"
    rest = f" {prose(30, 2)}\n\n   {prose(12, 3)}"
    assert merge_continuation(partial_text, rest) == (partial_text, False)
    for ending in ("\n\n3. **Tyres**", "\n\nThat is all."):
        assert merge_continuation(partial_text, rest + ending) == (partial_text + rest + ending, True)


def test_second_delimiter_row_in_a_table_is_rejected():
    rows = LONG_TABLE.splitlines(keepends=True)
    partial_text = "".join(rows[:5])[:-9]
    for index in range(5, len(rows)):
        answer, is_merged = merge_continuation(
            partial_text, "".join([*rows[:index], rows[1], *rows[index:]])[len(partial_text) :]
        )
        assert not is_merged and LONG_TABLE.startswith(answer)


def test_table_header_before_the_overlap_is_dropped():
    request = build_overlap_request(LONG_TABLE[:900])
    header = "".join(LONG_TABLE.splitlines(keepends=True)[:2])
    assert request.overlap_start > 700
    assert merge_deltas(request, split_deltas(header + LONG_TABLE[request.overlap_start :])) == (
        LONG_TABLE,
        True,
    )


def test_short_code_block_is_requested_in_full_and_its_last_lines_suffice_as_overlap():
    request = build_overlap_request(CODE[: CODE.index("(data)")])
    assert request.overlap_start == CODE.index("```") < CODE.index("log.") < request.min_overlap_start
    for start in (request.overlap_start, CODE.index("def"), CODE.index("    try"), request.min_overlap_start):
        assert merge_deltas(request, split_deltas(CODE[start:])) == (CODE, True)


def test_overlap_with_different_indentation_is_rejected():
    request = build_overlap_request(CODE[: CODE.index("(data)")])
    assert not merge_deltas(request, split_deltas(CODE[request.overlap_start :].replace("\n    ", "\n")))[1]


def test_blank_line_after_truncation_in_indentation_is_accepted():
    partial_text = CODE[: CODE.rindex("return [")]
    request = build_overlap_request(partial_text)
    continuation = CODE[request.overlap_start :].replace("\n    return [", "\n\n    return [")
    assert merge_deltas(request, split_deltas(continuation)) == (
        CODE.replace("return [", "\n    return ["),
        True,
    )
