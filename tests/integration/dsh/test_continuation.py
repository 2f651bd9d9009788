import argparse
import json
from pathlib import Path

import pytest

from keepturn.lab import Answer, ToolCall, prose
from tests.support.dsh_harness import DEPLOY_CALL, build_pi_ai_row
from tests.support.faults import FAULTS, REASONING_ANSWER, TEXT_ANSWER

SOURCE = Path(argparse.__file__).read_text(encoding="utf-8")
CONTENT = SOURCE[: SOURCE.index("\n", 50_000) + 1]
TRUNCATION_SCRIPT = "reset@chars:10000 reset@chars:700 end@chars:6000 error@chars:9000 reset@chars:10000*"


def test_50_kb_file_is_written_once_when_connections_reset_every_10_kb(host, lab):
    call = ToolCall("write", {"file_path": "long.py", "content": CONTENT})
    lab.load(
        TRUNCATION_SCRIPT,
        Answer("I will write it.", "It is a long file.", (call,), after_tools="It is written."),
    )
    turn = host.run_turn()

    assert (host.directory / "work" / "long.py").read_bytes() == CONTENT.encode()
    assert [json.loads(logged_call["arguments"]) for logged_call in turn.get_event_data("tool/call")] == [
        call.arguments
    ]
    assert turn.texts == ["I will write it.", "It is written."]
    *attempts, next_turn = lab.requests
    assert max(request.billed for request in attempts) <= len(CONTENT) / 5
    history = json.dumps(next_turn.body["messages"])
    assert history.count("class HelpFormatter") == 1
    assert "cut off" not in history


def test_truncations_regenerate_at_most_5_percent_of_the_output(host, lab):
    answer_size = billed = 0
    for fault in (fault for fault in FAULTS if fault.is_truncation and not fault.tool_calls):
        lab.load(fault.script, fault.answer)
        host.run_turn()
        answer_size, billed = answer_size + fault.answer.size, billed + lab.billed
    assert answer_size <= billed <= answer_size * 1.05


@pytest.mark.parametrize(
    "behavior", ["plain", "trimmed", "overlap:1", "overlap:3", "nothing", "preamble+plain"]
)
def test_continuation_that_ignores_the_prompt_yields_the_exact_answer(host, lab, behavior):
    lab.load(["reset@203", behavior], TEXT_ANSWER)
    assert host.run_turn().texts == [TEXT_ANSWER.text]


def test_reworded_restart_is_never_mixed_with_the_partial_text(host, lab):
    lab.load(["reset@203", "reworded*"], TEXT_ANSWER)
    assert host.run_turn().texts in ([TEXT_ANSWER.reworded], [TEXT_ANSWER.text])


def test_truncation_after_the_last_word_does_not_regenerate_the_answer(host, lab):
    lab.load(["reset@end"], TEXT_ANSWER)
    assert host.run_turn().texts == [TEXT_ANSWER.text]
    assert lab.billed < TEXT_ANSWER.size + 150, "only the last sentence is generated again, in two requests"


def test_later_requests_contain_the_answer_once_and_no_continuation_prompt(host, lab):
    lab.load(["reset@reasoning:40", "reset@100", "503", "eof@100"], REASONING_ANSWER)
    first = host.run_turn()
    prompts = [request.prompt.note for request in lab.requests]
    host.run_turn("And then?", first.result.session_id)

    assert REASONING_ANSWER.reasoning[:200] in json.dumps(lab.requests[3].body["messages"])
    assert [bool(prompt) for prompt in prompts] == [False, True, True, True, True]
    history = json.dumps(lab.requests[-1].body["messages"])
    assert (
        history.count(json.dumps(TEXT_ANSWER.text)[1:200]) == history.count(json.dumps(TEXT_ANSWER.text)) == 1
    )
    assert "next message must" not in history


@pytest.mark.parametrize("script", [["503"], ["reset@2"], ["reset@start"]], ids=str)
def test_request_is_retried_unchanged_when_the_partial_output_is_too_short(host, lab, script):
    lab.load(script, TEXT_ANSWER)
    assert host.run_turn().texts == [TEXT_ANSWER.text]
    assert lab.requests[0].body["messages"] == lab.requests[1].body["messages"]


def test_merged_message_keeps_the_signature_of_the_continuation(host, lab):
    lab.load(["reset@100"], REASONING_ANSWER)
    (merged_message,) = host.run_turn().get_event_data("assistant/message")
    blocks = merged_message["message"]["source"]["replayState"]["blocks"]
    assert [block["type"] for block in blocks] == ["reasoning", "text"]
    assert blocks[0].get("signature") or blocks[0].get("thinkingSignature")


@pytest.mark.parametrize("api", ["anthropic-messages", "openai-responses"])
def test_pi_ai_resumes_on_the_messages_and_responses_protocols(start_host, lab, api):
    base_url = lab.url + ("/v1" if api == "openai-responses" else "")
    host = start_host({}, adapter="pi-ai", rows=[build_pi_ai_row(relay={"api": api, "baseURL": base_url})])
    answer = Answer(prose(200), prose(40, seed=1), (DEPLOY_CALL,), "Done.")
    lab.load(["429:1", "reset@80", "end@80", "reset@tool"], answer)
    assert host.run_turn().texts == [answer.text, "Done."]
    assert host.take_deployments() == [DEPLOY_CALL.arguments]
