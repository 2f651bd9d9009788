import io
import sys

import pytest

from keepturn.cli import main


@pytest.fixture
def run_explain(capsys, monkeypatch, tmp_path):
    (config_path := tmp_path / "keepturn.toml").touch()
    monkeypatch.setenv("KEEPTURN_CONFIG", str(config_path))

    def run_command(*arguments):
        assert main(["explain", *arguments]) == 0
        return " ".join(capsys.readouterr().out.split())

    return run_command


def test_overview_lists_retry_delays_for_current_settings(run_explain):
    output = run_explain()
    assert "Key rejected retry 4 times after 0.25, 0.5, 1, 2 s" in output
    assert "Bad request stop at once" in output
    assert "30 s if the route has never answered" in output
    assert "Key rejected retry after 2, 5, 5, 5, 10 s, then every 20 s, without limit" in run_explain(
        "--preset", "relay"
    )
    assert "Truncation after progress resume 2 times at once; retry from" in run_explain(
        "--max-resumes-per-turn", "2"
    )


def test_response_from_arguments_or_stdin_is_classified(run_explain, monkeypatch):
    assert "Classified as QUOTA (account)" in run_explain("403", '{"error": {"message": "余额不足"}}')
    assert "stop at once: the wait is beyond the budget" in run_explain("429", "-H", "Retry-After: 4000")
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfprompt is too long\r\n\x1b[2J"))
    )
    output = run_explain("502", "-")
    assert "CONTEXT_WINDOW_EXCEEDED" in output
    assert "\x1b" not in output


def test_stream_is_classified_by_its_finish_reason(run_explain):
    text_event = 'data: {"choices": [{"delta": {"content": "Hi"}}]}\n\n'
    assert "STREAM_CLOSED (cut)" in run_explain("200", text_event + "data: [DONE]")
    assert "a complete reply" in run_explain(
        "200", text_event + 'data: {"choices": [{"finish_reason": "stop"}]}'
    )
