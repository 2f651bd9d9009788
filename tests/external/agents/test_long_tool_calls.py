"""Each agent writes 50 KB with its own tool, over connections that carry at most 10 KB each."""

import argparse
import json
from pathlib import Path

import pytest

from keepturn.lab import Answer, ToolCall
from tests.external.agents.harness import CLAUDE, CODEX, OPENCODE

SOURCE = Path(argparse.__file__).read_text(encoding="utf-8")
CONTENT = SOURCE[: SOURCE.index("\n", 50_000) + 1]
RESET_SCRIPT = "reset@chars:10000 reset@chars:700 end@chars:6000 error@chars:9000 reset@chars:10000*"


def build_write_call(path):
    return ToolCall("Write", {"file_path": str(path), "content": CONTENT})


def build_path_last_call(path):
    return ToolCall("write", {"content": CONTENT, "filePath": str(path)})


def build_here_document_call(path):
    return ToolCall("exec_command", {"cmd": f"cat >> {path.name} <<'THE_END'\n{CONTENT}THE_END"})


def build_patch_call(path):
    lines = "".join(f"+{line}" for line in CONTENT.splitlines(keepends=True))
    return ToolCall("apply_patch", f"*** Begin Patch\n*** Add File: {path.name}\n{lines}*** End Patch\n")


def iterate_call_arguments(request):
    """The arguments of each call in the history, in any protocol."""
    for item in request.body.get("messages") or request.body["input"]:
        blocks = item["content"] if isinstance(item.get("content"), list) else []
        for entry in (item, *blocks, *(call["function"] for call in item.get("tool_calls", ()))):
            if "arguments" in entry:
                yield json.loads(entry["arguments"])
            elif "input" in entry:
                yield entry["input"]


@pytest.mark.parametrize(
    ("agent", "flags", "make_call"),
    [
        (CLAUDE, ["--permission-mode", "acceptEdits"], build_write_call),
        (CODEX, [], build_here_document_call),
        (CODEX, ["--model", "gpt-5.5"], build_patch_call),  # Codex offers this tool only to known models
        (OPENCODE, [], build_path_last_call),
    ],
    ids=["claude", "codex", "codex-apply_patch", "opencode"],
)
def test_file_is_exact_after_repeated_truncations(create_workspace, agent, flags, make_call):
    workspace = create_workspace(agent, RESET_SCRIPT)
    call = make_call(path := workspace.project / "long.py")
    workspace.lab.answer = Answer(
        "I will write it.", "It is a long file.", (call,), after_tools="It is written."
    )
    workspace.start_agent(*flags).wait_for_exit()

    assert workspace.exit_code == 0, workspace.output
    assert path.read_bytes() == CONTENT.encode()
    *attempts, next_turn = workspace.lab.requests
    assert list(iterate_call_arguments(next_turn)) == [call.arguments]
    assert max(request.billed for request in attempts) <= len(CONTENT) / 5
    assert "refused" not in [request.step for request in workspace.lab.requests]
    assert workspace.read_outcomes() == ["saved"]
