import logging

import pytest

from keepturn import Action
from tests.support.faults import TEXT_ANSWER
from tests.support.sdk_clients import SDK_ERRORS, create_wrapped_client, run_sdk_turn


def test_each_recovery_emits_one_warning_and_one_event(lab, caplog):
    def record_and_raise(event):
        events.append(event)
        raise RuntimeError("error in on_event")

    events = []
    lab.load("503 reset@100", TEXT_ANSWER)
    assert (
        run_sdk_turn("chat", create_wrapped_client("chat", lab.url, on_event=record_and_raise)).text
        == TEXT_ANSWER.text
    )
    assert [event.action for event in events] == [Action.RETRY, Action.RESUME]
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert warnings == list(map(str, events))


def test_events_and_logs_contain_no_prompt_output_or_key_and_no_file_is_written(
    lab, caplog, monkeypatch, tmp_path
):
    for variable in ("KEEPTURN_STATE_DIR", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path))
    events = []
    lab.load("503 reset@100 401*", TEXT_ANSWER)
    with pytest.raises(SDK_ERRORS):
        run_sdk_turn("chat", create_wrapped_client("chat", lab.url, on_event=events.append))
    reported = f"{events} {caplog.text}"
    assert events[-1].action is Action.GIVE_UP and not any(tmp_path.iterdir())
    assert [secret for secret in ("Hello", TEXT_ANSWER.text[:20], "primary-key") if secret in reported] == []
