import json

import pytest

from tests.external.agents.harness import AGENTS

parametrize_agents = pytest.mark.parametrize("agent", AGENTS, ids=str)
OUTAGE_SECONDS = 660
"""Longer than each agent's retries, its 300 s idle timeout and Claude Code's 600 s request timeout."""


def assert_turn_complete(workspace, requests):
    """The history in the agent's next request shows the answer that the agent received."""
    answer = workspace.agent.answer
    assert workspace.exit_code == 0, workspace.output
    assert answer.after_tools in workspace.output
    assert len((workspace.project / "ran.txt").read_text().splitlines()) == 1
    history = json.dumps(workspace.lab.requests[-1].body)
    assert history.count(json.dumps(answer.text)) == history.count(answer.text[:60]) == 1
    assert "refused" not in [request.step for request in workspace.lab.requests]
    assert (len(workspace.lab.requests), workspace.read_outcomes()) == (requests, ["saved"])


@parametrize_agents
@pytest.mark.parametrize(
    "script",
    ["reset@100 ok", "reset@reasoning:40 ok", "reset@tool ok", "end@100 restart", "error@100 503 overlap"],
)
def test_truncated_reply_is_recovered_exactly(create_workspace, agent, script):
    assert_turn_complete(
        create_workspace(agent, script).start_agent().wait_for_exit(), len(script.split()) + 1
    )


@parametrize_agents
def test_agent_retries_when_no_merge_can_be_verified(create_workspace, agent):
    """Three continuations are rejected, and the original request then gets a reworded answer."""
    workspace = create_workspace(agent, "reset@100 aside*3 reworded").start_agent().wait_for_exit()
    assert workspace.exit_code == 0, workspace.output
    assert (len(workspace.lab.requests), workspace.read_outcomes()) == (7, ["failed"])
    assert agent.answer.after_tools in workspace.output
    assert len((workspace.project / "ran.txt").read_text().splitlines()) == 1
    history = json.dumps(workspace.lab.requests[-1].body)
    assert history.count(json.dumps(agent.answer.text)) == history.count(agent.answer.text[:60]) == 1
    assert "no can do" not in history + workspace.output


@parametrize_agents
def test_non_retryable_error_in_mid_stream_fails_without_looping(create_workspace, agent):
    workspace = create_workspace(agent, "reset@100 400*").start_agent().wait_for_exit()
    assert workspace.exit_code != 0
    assert "Invalid value" in workspace.output
    assert not (workspace.project / "ran.txt").exists()


@parametrize_agents
def test_agent_retries_do_not_multiply_keepturn_retries(create_workspace, agent):
    """Claude Code obeys x-should-retry. The other agents retry, and each retry costs one attempt."""
    workspace = create_workspace(agent, "503*").start_agent(run_flags=["--max-retries", "2"]).wait_for_exit()
    assert workspace.exit_code != 0
    assert len(workspace.lab.requests) == 2 + len(workspace.read_outcomes())


@pytest.mark.timeout(OUTAGE_SECONDS + 300)
def test_turn_completes_after_an_outage_longer_than_the_agent_timeouts(create_workspace):
    """Outages during and before an answer. All cases run concurrently, as each takes eleven minutes."""
    scripts = (f"outage:{OUTAGE_SECONDS}@100", f"ok outage:{OUTAGE_SECONDS}")
    workspaces = [create_workspace(agent, script).start_agent() for agent in AGENTS for script in scripts]
    for workspace in workspaces:
        workspace.wait_for_exit()
    for workspace in workspaces:
        assert_turn_complete(workspace, 3)
