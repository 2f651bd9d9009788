import json

import pytest

from keepturn.lab import Answer, ToolCall, prose
from tests.support.dsh_harness import take_words
from tests.support.faults import REASONING_ANSWER, TEXT_ANSWER
from tests.support.waiting import wait_until

DISPLAYED_TEXT = take_words(TEXT_ANSWER.text, 30)


def assert_aborted_with_text(displayed_text, turn, host, lab):
    assert turn.result.finish_reason == "aborted"
    assert turn.result.final_response == displayed_text
    assert [text for text in turn.texts if text] == [displayed_text]
    lab.load([], Answer("Next."))
    assert host.run_turn("And now?", turn.result.session_id).texts == ["Next."]
    history = json.dumps(lab.requests[0].body["messages"])
    assert history.count(json.dumps(displayed_text)[1:-1]) == 1
    assert "next message must" not in history


def test_stop_during_a_wait_aborts_without_another_retry(host, lab):
    lab.load(["503:600"])
    running = host.start_turn()
    running.wait_for_event("llm/retry")
    turn = running.stop_turn()

    assert turn.result.finish_reason == "aborted"
    assert (len(turn.retries), turn.get_event_data("llm/retry-started"), len(lab.requests)) == (1, [], 1)


@pytest.mark.parametrize("word_count", [30, 2], ids=["resumable", "too short to resume"])
def test_stop_during_a_wait_keeps_the_displayed_text(host, lab, word_count):
    lab.load([f"reset@{word_count}", "503:600"], TEXT_ANSWER)
    running = host.start_turn()
    running.wait_for_event("llm/retry", 2)
    assert_aborted_with_text(take_words(DISPLAYED_TEXT, word_count), running.stop_turn(), host, lab)


@pytest.mark.parametrize("second_step", ["hang", "stall@reasoning:1", "stall@2"])
def test_stop_before_the_overlap_is_verified_keeps_the_displayed_text(host, lab, second_step):
    lab.load(["reset@30", second_step], REASONING_ANSWER)
    running = host.start_turn()
    wait_until(lambda: len(lab.requests) == 2)
    if second_step != "hang":
        running.wait_for_text("Carrying")
    assert_aborted_with_text(DISPLAYED_TEXT, running.stop_turn(), host, lab)


def test_stop_after_the_merge_keeps_both_parts_once(host, lab):
    lab.load(["reset@30", "overlap:12+stall@42"], TEXT_ANSWER)
    running = host.start_turn()
    merged_text = take_words(TEXT_ANSWER.text, 60)
    running.wait_for_text(merged_text)
    assert_aborted_with_text(merged_text, running.stop_turn(), host, lab)


def test_stop_during_tool_execution_does_not_duplicate_the_text(host, lab):
    answer = Answer(prose(100), tool_calls=(ToolCall("deploy", {"seconds": 1}),))
    lab.load(["reset@tool"], answer)
    running = host.start_turn()
    wait_until(host.take_deployments)
    assert running.stop_turn().texts == [answer.text]


def test_disabling_the_plugin_ends_a_wait_and_the_host_retries(start_host, lab):
    host = start_host({"request_backoff": {"initial_delay_ms": 600_000}})
    sidecar = host.find_sidecar()
    lab.load(["reset@30", "503"], TEXT_ANSWER)
    running = host.start_turn()
    running.wait_for_event("llm/retry", 2)
    host.call_action("update", id="keepturn-patch", options={"disabled": True})

    assert running.wait_for_result().texts == [TEXT_ANSWER.text]
    assert not lab.requests[-1].prompt.note
    wait_until(lambda: not sidecar.is_running())

    host.call_action("update", id="keepturn-patch", options={"disabled": False})
    lab.load(["end@100"], TEXT_ANSWER)
    assert host.run_turn().texts == [TEXT_ANSWER.text]


def test_disabling_the_plugin_during_a_continuation_yields_a_complete_answer(start_host, lab):
    host = start_host({})
    lab.load(["reset@30", "stall:1@3"], TEXT_ANSWER)
    running = host.start_turn()
    wait_until(lambda: len(lab.requests) == 2)
    host.call_action("update", id="keepturn-patch", options={"disabled": True})

    assert running.wait_for_result().texts == [TEXT_ANSWER.text]
    assert not lab.requests[-1].prompt.note
