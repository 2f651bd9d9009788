import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from keepturn.lab import Answer, ToolCall, prose
from tests.support.dsh_harness import take_words
from tests.support.legacy_session import LEGACY_ANSWER, append_legacy_turn
from tests.support.session_logs import copy_session, read_event_data
from tests.support.web_harness import (
    DshWebServer,
    assert_shown_once,
    create_sessions,
    expand_last_turn,
    send_prompt,
    wait_for_turn_ends,
)

LONG_ANSWER = Answer(prose(1500), reasoning=prose(60, seed=1))
SESSIONS = ["reading", "following", "failed", "limited", "reworded", "long-call"]
# Records the answer's viewport position in each frame, or "not once" if it is missing or duplicated.
RECORD_POSITIONS_SCRIPT = """(words) => {
  window.tops = new Set();
  const recordPosition = () => {
    const answers = [...document.querySelectorAll("[data-chat-group-part=response]")];
    const found = answers.filter((answer) => answer.textContent.includes(words));
    tops.add(found.length === 1 ? found[0].getBoundingClientRect().top : "not once");
    window.frameId = requestAnimationFrame(recordPosition);
  };
  recordPosition();
}"""


@pytest.fixture(scope="module")
def web(tmp_path_factory, shared_lab, browser):
    directory = tmp_path_factory.mktemp("web")
    home = create_sessions(directory, shared_lab, SESSIONS)
    copy_session(home, "first", "first-release", append_legacy_turn)
    with closing(DshWebServer(directory, shared_lab.url)) as server:
        server.write_settings(
            {"continueOnLimit": 1, "requestBackoff": {"initialDelayMs": 1, "maxDelayMs": 5}}
        )
        yield server.start_server()


def wait_for_words(tab, word_count):
    words = " ".join(LONG_ANSWER.text.split()[word_count - 5 : word_count])
    expect(tab.page.locator("[data-chat-group-part=response]").last).to_contain_text(words)


def test_answer_keeps_scroll_position_across_resumes(web, get_tab, lab):
    tab = get_tab(web)
    lab.load(["stall@800", "503", "slow:2+stall@200", "slow:1+stall@200"], LONG_ANSWER)
    send_prompt(tab, "reading")
    wait_for_words(tab, 800)
    tab.page.mouse.move(700, 300)
    tab.page.mouse.wheel(0, -150)
    expect(tab.page.locator("[data-chat-following-tail]")).to_have_count(0)
    tab.page.wait_for_timeout(500)  # until smooth scrolling ends
    tab.page.evaluate(RECORD_POSITIONS_SCRIPT, take_words(LONG_ANSWER.text, 5))

    for word_count in (950, 1100):
        lab.go_down(0.1)
        expect(tab.page.locator(".keepturn-pending")).to_contain_text(
            "Resuming the truncated answer · keeping"
        )
        wait_for_words(tab, word_count)
    tops = tab.page.evaluate("cancelAnimationFrame(frameId), [...tops]")
    tab.click_stop()

    assert "not once" not in tops
    assert max(tops) - min(tops) <= 2
    assert max(tops) < 0, "expected the top of the answer to be above the viewport"
    assert wait_for_turn_ends(web, "reading", 2)[-1] == "aborted"


def test_partial_output_survives_reload_and_auto_scroll_continues(web, get_tab, lab):
    tab = get_tab(web)
    lab.load(["reset@800", "hang", "stall@500"], LONG_ANSWER)
    send_prompt(tab, "following")
    expect(tab.page.locator(".keepturn-pending")).to_be_in_viewport()
    tab.page.reload()
    tab.open_session("following")
    assert_shown_once(tab, take_words(LONG_ANSWER.text, 800))
    expect(tab.page.locator(".keepturn-pending")).to_be_in_viewport()

    lab.go_down(0.1)
    wait_for_words(tab, 1250)
    expect(tab.page.locator("[data-chat-group-part=response] p").last).to_be_in_viewport()
    expect(tab.page.locator("[data-chat-following-tail]")).to_have_count(1)
    tab.click_stop()
    wait_for_turn_ends(web, "following", 2)


@pytest.mark.parametrize(("session", "fault"), [("failed", "reset@300"), ("limited", "limit@360")])
def test_failed_turn_keeps_partial_text_and_shows_incomplete_row(web, get_tab, lab, session, fault):
    tab = get_tab(web)
    lab.load([fault, "402*"], LONG_ANSWER)
    send_prompt(tab, session)

    assert wait_for_turn_ends(web, session, 2)[-1] == "error"
    expect(tab.page.locator(".keepturn-row")).to_have_text(["Could not complete the answer"])
    assert_shown_once(tab, take_words(LONG_ANSWER.text, 300))


def test_regenerated_answer_row_reports_no_reused_output(web, get_tab, lab):
    tab = get_tab(web)
    lab.load(["reset@100", "reset@100", "reworded*3"], answer := Answer(prose(400)))
    send_prompt(tab, "reworded")

    assert wait_for_turn_ends(web, "reworded", 2)[-1] == "completed"
    expect(tab.page.locator(".keepturn-row")).to_have_text(["Regenerated the answer"])
    assert_shown_once(tab, answer.text)


def test_resumed_tool_call_row_shows_partial_argument_length(web, get_tab, lab):
    tab = get_tab(web)
    call = ToolCall("deploy", {"note": prose(600, seed=2)})
    lab.load(["reset@tool"], Answer("", tool_calls=(call,), after_tools="Done."))
    send_prompt(tab, "long-call")

    assert wait_for_turn_ends(web, "long-call", 2)[-1] == "completed"
    argument_length = read_event_data(web.home, "long-call", "llm/retry")[0]["keepturn"]["keptArguments"]
    row = f"Resumed a truncated answer · kept {argument_length:,} characters of a tool call"
    expect(tab.page.locator(".keepturn-row")).to_have_text([row])
    assert web.take_deployments() == [call.arguments]


def test_first_release_log_shows_its_rows_and_accepts_new_turn(web, get_tab, lab):
    tab = get_tab(web)
    tab.open_session("first-release")
    expand_last_turn(tab)
    rows = [
        "Resumed a truncated answer · kept 30 characters of text",
        "Continued past the token limit · kept 51 characters of text",
    ]
    expect(tab.page.locator(".keepturn-row")).to_have_text(
        [*rows, re.compile("^Switched to gone/m1 · .* key")]
    )
    expect(tab.page.get_by_text(rows[0])).to_be_visible()
    assert_shown_once(tab, LEGACY_ANSWER)

    lab.load([], Answer("Still here."))
    tab.send_message("And now?")
    assert wait_for_turn_ends(web, "first-release", 3)[-1] == "completed"
    assert "Go on from" not in str(lab.requests[0].body["messages"])
