"""A non-compliant continuation ends in the exact reply, in every integration."""

import argparse
import inspect
import json

import pytest

from keepturn.lab import Answer, Reply, ToolCall, prose
from tests.support.exchange_harness import encode_events
from tests.support.integrations import TurnOutput, run_wire_turn

SOURCE = inspect.getsource(argparse)[:6000].rpartition("\n")[0] + "\n"
OLD_CODE = "".join(
    f"def total_{n}(order):\n    return sum(line.price_{n} for line in order)\n\n\n" for n in range(10)
)
NEW_CODE = OLD_CODE.replace("sum(", "math.fsum(")
TABLE = "| Plan | Sync |\n|---|---|\n" + "".join(
    f"| plan {n * n % 7} | included in the price |\n" for n in range(60)
)

WRITE = ToolCall("write", {"file_path": "a.py", "content": SOURCE})
EDIT = ToolCall("edit", {"file_path": "billing.py", "old_string": OLD_CODE, "new_string": NEW_CODE})
BASH = ToolCall("bash", {"description": "Record a line", "command": "echo once >> log.txt"})
SENTENCE = "I have read the report, and will now write the summary into a new file."

SCENARIOS = {
    "edit with the second half of both strings": ("reset@chars:450 halves*", [EDIT]),
    "path and line count of the second half": (
        "reset@chars:3000 halves*",
        [ToolCall("save_file", {"content": SOURCE, "path": "billing.py", "line_count": SOURCE.count("\n")})],
    ),
    "finished call made again": ("reset@chars:3000 calls-again*", [BASH, WRITE]),
    "entire file after the truncated line": ("reset@chars:3000 line-then-restart*", [WRITE]),
    "reworded file after the truncated line": ("reset@chars:3000 line-then-reworded*", [WRITE]),
    "restart with a block moved": ("reset@chars:5000 moved*", [WRITE]),
    "array restarted": (
        "reset@chars:480 relapse*",
        [
            ToolCall(
                "send_email",
                {"recipients": [f"user{n}@example.com" for n in range(40)], "recipient_count": 40},
            )
        ],
    ),
    "overlap omitted among repeating lines": (
        "reset@chars:700 plain*",
        [ToolCall("write", {"file_path": "plans.md", "content": TABLE})],
    ),
    "placeholder comment": ("reset@chars:3000 placeholder*", [WRITE]),
    "ellipsis in a one-line value": (
        "reset@chars:2000 dots*",
        [ToolCall("write", {"file_path": "a.txt", "content": prose(600).replace("\n", " ")})],
    ),
    "here-document reopened": (
        "reset@chars:3000 reopened*",
        [ToolCall("bash", {"description": "Write", "command": f"cat > b.py <<'EOF'\n{SOURCE}EOF"})],
    ),
    "call closed after the truncated line": ("reset@chars:3000 line-only*", [WRITE]),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_non_compliant_call_continuation_delivers_intended_calls(lab, run_turn, scenario):
    script, calls = SCENARIOS[scenario]
    lab.load(script, Answer("I will do it.", tool_calls=calls))
    assert run_turn() == TurnOutput("I will do it.", [(call.name, call.arguments) for call in calls])
    assert lab.requests[1].prompt.note.saved_calls


def test_arguments_after_merged_value_are_requested_with_that_value_in_view(lab, run_turn):
    lab.load("reset@chars:450 halves*", Answer(tool_calls=[EDIT]))
    assert run_turn().calls == [("edit", EDIT.arguments)]
    assert json.dumps(OLD_CODE) in lab.requests[2].prompt.last_turn
    assert "second half" not in lab.requests[2].prompt.last_turn


@pytest.mark.parametrize("behavior", ["call-first", "call-first+preamble"])
def test_text_after_call_without_overlap_is_not_delivered_twice(lab, run_turn, behavior):
    lab.load(f"reset@chars:{len(SENTENCE)} {behavior}", Answer(SENTENCE, tool_calls=[BASH]))
    assert run_turn() == TurnOutput(SENTENCE, [("bash", BASH.arguments)])


@pytest.mark.parametrize("word_count", [203, 208, 200])
def test_apology_after_completed_sentence_is_not_delivered(lab, run_turn, word_count):
    lab.load(f"reset@{word_count} apology", answer := Answer(prose(260)))
    assert run_turn().text == answer.text


@pytest.mark.parametrize("name", ["delete_records", "tool_without_required_arguments"])
def test_empty_block_closed_before_error_is_not_delivered(lab, connect_client, name):
    block = {"type": "tool_use", "id": "toolu_1", "name": name, "input": {}}
    events = encode_events(
        {
            "type": "message_start",
            "message": {"role": "assistant", "content": [], "usage": {"input_tokens": 1}},
        },
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_stop", "index": 0},
        {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}},
    )
    call = ToolCall(name, {"ids": [7]})
    lab.load([Reply(200, {"content-type": "text/event-stream"}, events)], Answer(tool_calls=[call]))
    assert run_wire_turn("messages", connect_client("messages", lab.url)).calls == [(name, call.arguments)]


def test_dsh_edit_continued_with_two_halves_keeps_every_function(lab, host):
    (path := host.directory / "work" / "billing.py").write_text(OLD_CODE)
    read = ToolCall("read", {"file_path": "billing.py"})
    lab.load("ok reset@chars:450 halves*", Answer(tool_calls=[read], after_tools=Answer(tool_calls=[EDIT])))
    host.run_turn()
    assert path.read_text() == NEW_CODE
