import json
import re
from contextlib import closing
from itertools import groupby

import pytest
from playwright.sync_api import expect

from keepturn.lab import Answer, ToolCall, prose
from tests.support.session_logs import read_event_data
from tests.support.waiting import wait_until
from tests.support.web_harness import DshWebServer, create_sessions, send_prompt, wait_for_turn_ends

CONTENT = "\n".join(prose(12, seed) for seed in range(90))
LABELS = {
    "en-US": (
        "Resuming the tool call · waiting for the model",
        "Resuming the tool call · receiving",
        r"write · report\.md · [\d,]+ characters",
    ),
    "zh-CN": (
        "正在续写工具调用 · 等待模型响应",
        "正在续写工具调用 · 接收中",
        r"write · report\.md · [\d,]+ 个字符",
    ),
}
# Records what each frame shows. An element counts only if nothing covers it, such as the composer.
SAMPLE_FRAMES_SCRIPT = """() => {
  window.samples = [];
  const findUncovered = (selector) => [...document.querySelectorAll(selector)].find((element) => {
    const { left, top, height } = element.getBoundingClientRect();
    return height && element.contains(document.elementFromPoint(left + 30, top + height / 2));
  });
  const sampleFrame = () => {
    const replies = [...document.querySelectorAll("[data-chat-group-part=response]")];
    if (replies.at(-1).textContent.includes("Done.")) return; // the host then collapses the turn's rows
    const row = findUncovered(".keepturn-call, [data-chat-call-id]");
    const status = findUncovered("[data-chat-flow-kind=keepturn-calls] [role=status]");
    samples.push({ row: row?.textContent ?? "", status: status?.textContent ?? "" });
    requestAnimationFrame(sampleFrame);
  };
  sampleFrame();
}"""


@pytest.fixture(scope="module")
def web(tmp_path_factory, shared_lab, browser):
    directory = tmp_path_factory.mktemp("web")
    create_sessions(directory, shared_lab, list(LABELS))
    with closing(DshWebServer(directory, shared_lab.url)) as server:
        server.write_settings({"requestBackoff": {"initialDelayMs": 1, "maxDelayMs": 5}})
        yield server.start_server()


def read_size(row_text):
    return int(re.search(r"[\d,]+", row_text)[0].replace(",", ""))


@pytest.mark.parametrize(("locale", "word_count"), [("en-US", 330), ("zh-CN", 0)])
def test_resumed_call_row_is_visible_in_every_frame(web, get_tab, lab, locale, word_count):
    tab = get_tab(web, locale, locale=locale, viewport={"width": 1280, "height": 800})
    waiting_status, receiving_status, row_pattern = LABELS[locale]
    call = ToolCall("write", {"file_path": f"{locale}/report.md", "content": CONTENT})
    text = prose(word_count) if word_count else ""
    script = [
        f"stall@chars:{len(text) + 2000}",
        "503:1",
        "pace:150+eof@chars:2000",
        "stall@chars:1000",
        "pace:150",
    ]
    lab.load(script, Answer(text, tool_calls=(call,), after_tools="Done."))
    send_prompt(tab, session := locale)
    tab.page.mouse.move(1200, 100)  # a sidebar row's hover card would cover the chat
    expect(tab.page.locator("[data-chat-call-id]")).to_contain_text("report.md")
    expect(tab.page.locator("[data-chat-call-id]")).to_be_in_viewport()
    tab.page.evaluate(SAMPLE_FRAMES_SCRIPT)

    lab.go_down(0.1)
    wait_until(lambda: len(lab.requests) == 4)
    status = tab.page.locator(".keepturn-pending [role=status]")
    expect(status).to_have_text(receiving_status)
    expect(status).to_have_text(waiting_status)  # the stream has stalled
    stalled_size = read_size(tab.page.locator(".keepturn-call").inner_text())
    kept_size = read_event_data(web.home, session, "llm/retry")[-1]["keepturn"]["keptArguments"]
    lab.go_down(0.1)
    assert wait_for_turn_ends(web, session, 2)[-1] == "completed"
    expect(tab.page.get_by_text("Done.", exact=True)).to_be_visible()
    samples = tab.page.evaluate("samples")

    own_indices = [index for index, sample in enumerate(samples) if re.fullmatch(row_pattern, sample["row"])]
    assert all("report.md" in sample["row"] for sample in samples)
    statuses = [sample["status"] for sample in samples[own_indices[0] : own_indices[-1] + 1]]
    assert set(statuses) == {waiting_status, receiving_status}
    assert len(list(groupby(statuses))) >= 4
    sizes = [read_size(samples[index]["row"]) for index in own_indices]
    assert sizes == sorted(sizes)
    assert stalled_size > kept_size + 500, "expected the size to grow within an attempt"
    assert sizes[-1] <= len(json.dumps(call.arguments))
    (logged_call,) = read_event_data(web.home, session, "tool/call")
    assert json.loads(logged_call["arguments"]) == call.arguments
    expect(tab.page.locator(".keepturn-pending")).to_have_count(0)
