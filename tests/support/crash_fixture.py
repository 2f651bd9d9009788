"""Creates real crashes: runs turns in DSH up to known points, then kills the host with SIGKILL."""

import json
from contextlib import closing

from keepturn.lab import Answer, ToolCall, prose
from tests.support.dsh_harness import DshHost
from tests.support.session_logs import read_event_data
from tests.support.waiting import wait_until

CRASH_PROMPT_TEXT = "The process that runs you died"
SLOW_DEPLOY = ToolCall("deploy", {"note": "release 2.4.1 to production", "seconds": 600})
DEPLOY_ANSWER = Answer(
    "The tests pass, so I am deploying.", tool_calls=(SLOW_DEPLOY,), after_tools="Checked."
)
TEXT_ANSWER = Answer(prose(200))


def kill_process(process):
    process.kill()
    process.wait(30)


def create_crashed_sessions(directory, lab, **options):
    """Return a DSH home with one healthy session and five interrupted ones."""
    with closing(DshHost(directory, lab.url, {}, **options)) as host:
        home = host.home
        lab.load([], TEXT_ANSWER)
        host.harness.run("Summarise the changelog", session_id="healthy")
        host.call_action("flush", session="healthy")

        lab.load([], DEPLOY_ANSWER)
        host.start_turn("Ship release 2.4.1", "in-tool")
        stopped = host.start_turn("Deploy to staging", "stopped")
        wait_until(
            lambda: (
                (directory / "deployed").exists() and (directory / "deployed").read_text().count("\n") == 2
            )
        )
        host.call_action("stop", session=stopped.session)  # the tool ignores the cancellation
        wait_until(lambda: "stop" in json.dumps(read_event_data(home, "stopped", "agent/inbox/spliced")[2:]))

        lab.load([])
        task = {
            "description": "Ship the release",
            "prompt": f"Deploy. {lab.register('child', [], DEPLOY_ANSWER)}",
        }
        lab.answer = Answer("I am handing this on.", tool_calls=(ToolCall("subagent", task),))
        host.start_turn("Release in the background", "delegated")
        wait_until(
            lambda: (
                (directory / "deployed").read_text().count("\n") == 3
                and read_event_data(home, "delegated", "turn/end")
            )
        )

        lab.load(["stall@50", "end@100", "hang"], TEXT_ANSWER)
        host.start_turn("Explain the retry policy", "in-stream").wait_for_text(TEXT_ANSWER.text[:100])
        host.start_turn("Write the migration guide", "in-resume")
        wait_until(lambda: len(lab.requests) == 3 and read_event_data(home, "in-resume", "llm/retry-started"))
        host.take_deployments()
        kill_process(host.process)
    return home
