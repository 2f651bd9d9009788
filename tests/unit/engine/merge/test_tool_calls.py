import json
from collections import Counter

import pytest

from keepturn.engine.merge.errors import MergeError, MergeFailureReason
from keepturn.engine.merge.tool_calls import ToolCallMerger
from keepturn.engine.output.partial import PartialToolCall
from keepturn.engine.output.partial_json import serialize_partial_json
from keepturn.lab import ToolCall, prose
from tests.support.agent_tools import SCHEMAS
from tests.support.truncated_calls import SINGLE_STRING_WRITES, Case

HEAD = "".join(f"RELEASE_NAME_{n} = {n * n}\n" for n in range(20)) + "WINDOWS_CLIENT_RELEASES = {\n"
ROWS = "".join(f"    ({n}, 500): 'Windows, edition {n * 7}',\n" for n in range(600, 609)) + "}\n"


def build_call(name, truncate_at=None, **arguments):
    return PartialToolCall(name, json.dumps(arguments)[:truncate_at], "id")


def merge_remainder(content, offset, rest, earlier=(), later=()):
    """Truncate a write at `offset` of `content`, and continue it with `rest(withheld and later text)`."""
    truncated = PartialToolCall("write", json.dumps({"file_path": "a.py", "content": content[:offset]})[:-2])
    merger = ToolCallMerger([*earlier, truncated])
    overlap = merger.opening[-1]["arguments"]["content"]
    remainder = content[len(merger.retained[-1]["arguments"]["content"]) :]
    reply = [build_call("write", file_path="a.py", content=overlap + rest(remainder)), *later]
    return merger.merge_finished(reply, SCHEMAS, 0)


def assert_rejected(reason, *arguments, **options):
    with pytest.raises(MergeError) as raised:
        merge_remainder(*arguments, **options)
    assert raised.value.reason is reason


@pytest.mark.parametrize("first_seed", range(0, 800, 200))
def test_random_non_compliant_continuations_never_deliver_wrong_call(first_seed):
    outcomes = {seed: Case.from_seed(seed).run_exchange() for seed in range(first_seed, first_seed + 200)}
    assert [seed for seed, outcome in outcomes.items() if outcome not in ("merged", "regenerated")] == []


@pytest.mark.parametrize("seed", [20585, 25900])
def test_restart_of_near_identical_functions_and_truncated_second_overlap_are_rejected(seed):
    assert Case.from_seed(seed).run_exchange() != "wrong"


def test_names_listed_first_and_defined_later_merge_when_two_samples_agree():
    names = [f"{letter}{number}_code" for letter in "abcd" for number in range(5)]
    content = (
        "".join(f"# {name}\n" for name in names)
        + "".join(f"first{n} = second{n} + third{n}\n" for n in range(60))
        + "".join(f"{name} = ()\n" for name in names)
    )
    call = ToolCall("write", {"file_path": "a.py", "content": content})
    case = Case([call], "obedient", [call.json.index("first50")], 9)
    assert case.run_exchange() == "merged"
    assert [event.code for event in case.events] == ["TRANSPORT", "RESUME_MISMATCH"]


def test_compliant_model_merges_95_percent_of_single_string_writes():
    cases = (
        Case.from_seed(seed, behavior="obedient", tools=SINGLE_STRING_WRITES, max_file_length=30_000)
        for seed in range(300)
    )
    outcomes = Counter(case.run_exchange() for case in cases)
    assert outcomes.keys() <= {"merged", "regenerated"}
    assert outcomes["merged"] >= 0.95 * 300


@pytest.mark.parametrize("start", ["# and", "        a", "x = 1\ny"])
def test_short_truncated_string_is_requested_in_full(start):
    arguments = {"file_path": "a.py", "old_string": HEAD, "new_string": start}
    merger = ToolCallMerger([build_call("edit", -2, **arguments)])
    opening = '{"file_path": "a.py", "old_string": "[as before]", "new_string": '
    assert serialize_partial_json(merger.opening[0]["arguments"]) == opening
    complete = arguments | {"new_string": f"{start} the rest"}
    assert (
        json.loads(merger.merge_finished([build_call("edit", **complete)], SCHEMAS, 0)[0].arguments)
        == complete
    )


@pytest.mark.parametrize("indent", ["", "  ", "\t", " " * 8])
def test_reindented_truncated_line_is_rejected(indent):
    content, offset = HEAD + ROWS, len(HEAD) + 30
    assert json.loads(merge_remainder(content, offset, str)[0].arguments)["content"] == content
    assert_rejected(
        MergeFailureReason.INDENTATION_CHANGED, content, offset, lambda rest: indent + rest.lstrip()
    )


@pytest.mark.parametrize(
    ("passage", "reason"),
    [
        ("    // ... existing code ...\n", MergeFailureReason.PLACEHOLDER),
        ("    # 其余部分保持不变\n", MergeFailureReason.PLACEHOLDER),
        ("    ...\n", MergeFailureReason.PLACEHOLDER),
        ("[as before]\n", MergeFailureReason.PLACEHOLDER),
        ("def load(path):\n    return open(path).read()\n", MergeFailureReason.COPY),
        ("cat >> a.py <<'END'\n", MergeFailureReason.WRAPPER_REOPENED),
    ],
)
def test_fault_far_into_remainder_is_rejected(passage, reason):
    head = f"cat > a.py <<'EOF'\nimport os\n\ndef load(path):\n    return open(path).read()\n\n{HEAD}"
    assert_rejected(
        reason, head + ROWS, len(head), lambda rest: f"{rest}{prose(300)}\n{passage}{prose(50, 1)}\n"
    )


@pytest.mark.parametrize(
    "arguments",
    [
        {"command": "make deploy", "description": "Deploy"},
        {"description": "Ship it", "command": "make  deploy\n"},
        {"description": "Deploy", "command": "make deploy", "timeoutMs": 5000},
    ],
)
def test_call_with_same_effect_as_finished_call_is_rejected(arguments):
    earlier = [build_call("bash", description="Deploy", command="make deploy")]
    options = {"earlier": earlier, "later": [build_call("bash", **arguments)]}
    assert_rejected(MergeFailureReason.DUPLICATE_CALL, HEAD + ROWS, len(HEAD), str, **options)


def test_second_version_of_merged_file_is_rejected_and_other_calls_pass():
    rewrite, other = (
        build_call("write", file_path=path, content=HEAD + ROWS[:-40]) for path in ("a.py", "b.py")
    )
    assert_rejected(MergeFailureReason.DUPLICATE_CALL, HEAD + ROWS, len(HEAD), str, later=[rewrite])
    assert merge_remainder(HEAD + ROWS, len(HEAD), str, later=[other])[1].arguments == other.arguments


def test_finished_call_that_violates_its_schema_is_rejected():
    earlier = [build_call("delete_records", filter="all")]
    assert_rejected(MergeFailureReason.SCHEMA_MISMATCH, HEAD + ROWS, len(HEAD), str, earlier=earlier)


def test_file_that_ends_at_truncated_line_is_merged_after_second_sample():
    call = ToolCall("write", {"file_path": "a.py", "content": HEAD + ROWS})
    case = Case([call], "obedient", [len(call.json) - 12], 9)
    assert case.run_exchange() == "merged"
    assert [event.code for event in case.events] == ["TRANSPORT", "RESUME_MISMATCH"]


@pytest.mark.parametrize("offset", range(-700, 0, 53))
def test_finished_array_items_are_retained(offset):
    edits = [{"oldText": prose(40, seed), "newText": prose(40, seed + 100)} for seed in range(100)]
    call = ToolCall("multi_edit", {"path": "a.py", "edits": edits})
    case = Case([call], "obedient", [len(call.json) + offset], 9)
    assert case.run_exchange() == "merged"
    assert len(case.last_reply[0].json) < 1500
