import pytest

from keepturn.lab import Answer, prose
from tests.support.dsh_harness import ADAPTERS
from tests.support.faults import TEXT_ANSWER
from tests.support.waiting import wait_until

FIVE_RETRY_LABELS = [f"{n}/5" for n in range(1, 6)]


@pytest.mark.parametrize("adapter", ADAPTERS)
def test_idle_stream_is_closed_and_resumed_and_slow_first_content_completes(start_host, lab, adapter):
    host = start_host({"silence_ms": 400, "first_content_ms": 1000}, adapter=adapter)
    for step in ("stall@100", "keepalive@100", "hang"):
        lab.load([step], TEXT_ANSWER)
        turn = host.run_turn()
        assert (turn.texts, turn.retries[0]["failure"]["code"]) == ([TEXT_ANSWER.text], "TIMEOUT"), step
        wait_until(lambda: lab.requests[0].client_closed)

    lab.load(["slow:1.5*"], TEXT_ANSWER)
    assert host.run_turn().texts == [TEXT_ANSWER.text]


def test_stream_that_always_stalls_after_one_token_fails_after_five_retries(start_host, lab):
    host = start_host({"silence_ms": 20})
    lab.load(["stall@1*"], Answer(prose(50)))
    turn = host.run_turn()
    assert (turn.retry_counts, turn.error["code"]) == (FIVE_RETRY_LABELS, "TIMEOUT")


def test_deadline_ends_an_active_stream(start_host, lab):
    lab.load("pace:200", Answer(prose(20_000)))
    assert start_host({"deadlineMs": 2000}).run_turn().error["code"] == "DEADLINE"
    assert len(lab.requests) <= 1
