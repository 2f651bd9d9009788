from dataclasses import replace

import pytest

from keepturn.lab import Answer
from tests.external.agents.harness import AGENTS, CLAUDE, CODEX


def build_tool_rounds(agent, rounds):
    return replace(
        agent.answer, after_tools=build_tool_rounds(agent, rounds - 1) if rounds > 1 else Answer("All done.")
    )


@pytest.mark.parametrize("agent", [CLAUDE, CODEX], ids=str)
def test_session_continues_after_upstream_account_rotation(create_workspace, agent):
    workspace = create_workspace(agent)
    workspace.lab.load("ok rotate", build_tool_rounds(agent, 5))
    workspace.start_agent().wait_for_exit()

    assert (workspace.exit_code, "All done." in workspace.output) == (0, True), workspace.output
    assert len((workspace.project / "ran.txt").read_text().splitlines()) == 5
    assert [request.step for request in workspace.lab.requests] == ["ok", "rotate", "refused", *["ok"] * 4]
    assert workspace.read_outcomes() == ["saved"]


def test_codex_without_keepturn_fails_after_account_rotation(create_workspace):
    workspace = create_workspace(CODEX)
    workspace.lab.load("ok rotate", build_tool_rounds(CODEX, 5))
    workspace.start_agent(run_flags=None).wait_for_exit()
    assert (workspace.exit_code != 0, "could not be verified" in workspace.output) == (True, True), (
        workspace.output
    )


@pytest.mark.parametrize("agent", AGENTS, ids=str)
def test_call_sent_as_markup_is_executed_once(create_workspace, agent):
    workspace = create_workspace(agent, "markup").start_agent().wait_for_exit()

    assert (workspace.exit_code, agent.answer.after_tools in workspace.output) == (0, True), workspace.output
    assert len((workspace.project / "ran.txt").read_text().splitlines()) == 1
    assert "DSML" not in workspace.output + str(workspace.lab.requests[-1].body)
