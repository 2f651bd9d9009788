import json

import pytest

from keepturn.lab import Answer
from tests.support.dsh_harness import FAST_BACKOFF, take_words
from tests.support.faults import REASONING_ANSWER, TEXT_ANSWER

PARTIAL_TEXT = take_words(TEXT_ANSWER.text, 100)


def assert_partial_text_saved(turn, host, lab):
    assert [text for text in turn.texts if text] == [PARTIAL_TEXT]
    lab.load([], Answer("Next."))
    assert host.run_turn("Go on.", turn.result.session_id).texts == ["Next."]
    assert json.dumps(lab.requests[0].body["messages"]).count(json.dumps(PARTIAL_TEXT)[1:-1]) == 1


@pytest.mark.parametrize("script", ["reset@100 404*", "finish:content_filter@100"])
def test_failed_turn_saves_its_partial_text_as_interrupted(host, lab, script):
    lab.load(script, REASONING_ANSWER)
    turn = host.run_turn()
    assert turn.result.finish_reason == "error"
    assert turn.get_event_data("assistant/message")[-1]["interrupted"]
    assert_partial_text_saved(turn, host, lab)


def test_partial_text_is_saved_when_later_attempts_end_in_an_error_or_at_the_token_limit(start_host, lab):
    host = start_host(FAST_BACKOFF | {"continue_on_limit": 1})
    rejected_continuations = "reset@100 400 400 400"  # the next request is then sent unchanged
    finish_reasons = {
        "reset@100 402*": "error",
        "limit@100 402*": "error",
        f"{rejected_continuations} reasoning-only*": "error",
        f"{rejected_continuations} limit@3 limit@1*": "max-tokens",
    }
    for script, finish_reason in finish_reasons.items():
        lab.load(
            script,
            Answer(TEXT_ANSWER.text, "One two three four five.")
            if rejected_continuations in script
            else TEXT_ANSWER,
        )
        turn = host.run_turn()
        assert turn.result.finish_reason == finish_reason, script
        assert_partial_text_saved(turn, host, lab)
