"""A repair applies to its own conversation, removes only rejected blocks, and ends with its cause."""

import json
import os

import pytest

from keepturn.lab import Answer, Lab, Reply, prose
from tests.support.dsh_harness import DEPLOY_CALL
from tests.support.sdk_clients import PROTOCOLS, SDK_ERRORS, USER_MESSAGE, run_sdk_turn

ANSWER = Answer(prose(20))
GO_ON = {"role": "user", "content": "go on"}
CALL = {"id": "call_00000001", "type": "function", "function": {"name": "read", "arguments": "{}"}}
INVALID_SIGNATURE = "Invalid `signature` in `thinking` block"
INVALID_ENCRYPTED_CONTENT = "The encrypted content gAAA could not be verified."


def build_rejection(message):
    return Reply(400, {"content-type": "application/json"}, json.dumps({"error": {"message": message}}))


def build_reasoning_item(item_id, **fields):
    return {"type": "reasoning", "id": item_id, "summary": []} | fields


def build_tool_history(task, result):
    return [
        {"role": "user", "content": task},
        {"role": "assistant", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": CALL["id"], "content": result},
        GO_ON,
    ]


@pytest.fixture
def small_lab():
    with Lab([], ANSWER, context=20_000) as lab:
        yield lab


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_lowered_limit_skips_conversation_with_same_last_message(small_lab, connect_client, protocol):
    key = "max_output_tokens" if protocol == "responses" else "max_tokens"
    client = connect_client(protocol, small_lab.url)
    run_sdk_turn(protocol, client, [{"role": "user", "content": prose(4000)}, GO_ON], **{key: 16_000})
    small_lab.context = None
    run_sdk_turn(protocol, client, [{"role": "user", "content": prose(4100, seed=1)}, GO_ON], **{key: 16_000})

    _, repaired, unrelated = small_lab.requests
    assert repaired.body[key] < unrelated.body[key] == 16_000


@pytest.mark.parametrize(
    "later_history",
    [
        build_tool_history("Another task", prose(4000)),
        build_tool_history("Task", prose(3000)),
        [*build_tool_history("Task", "[pruned]"), {"role": "user", "content": prose(4100, seed=1)}],
    ],
    ids=["same-call-ids", "partly-pruned", "pruned-and-regrown"],
)
def test_lowered_limit_skips_request_without_rejected_history(small_lab, connect_client, later_history):
    client = connect_client("chat", small_lab.url)
    run_sdk_turn("chat", client, build_tool_history("Task", prose(4000)), max_tokens=16_000)
    small_lab.context = None
    run_sdk_turn("chat", client, later_history, max_tokens=16_000)

    _, repaired, later = small_lab.requests
    assert repaired.body["max_tokens"] < later.body["max_tokens"] == 16_000


def test_lowered_limit_skips_another_server_side_conversation(lab, connect_client):
    lab.load([build_rejection("This model supports at most 4598 completion tokens")], ANSWER)
    client = connect_client("responses", lab.url)
    for response_id in ("resp_a", "resp_b"):
        run_sdk_turn("responses", client, [GO_ON], previous_response_id=response_id, max_output_tokens=16_000)
    assert [request.body["max_output_tokens"] for request in lab.requests] == [16_000, 4598, 16_000]


def test_lowered_limit_survives_moved_cache_control(small_lab, connect_client):
    block = {"type": "text", "text": prose(4000), "cache_control": {"type": "ephemeral"}}
    client = connect_client("messages", small_lab.url)
    first = run_sdk_turn("messages", client, [{"role": "user", "content": [block]}], max_tokens=16_000)
    run_sdk_turn(
        "messages",
        client,
        [{"content": block["text"], "role": "user"}, *first.next_messages],
        max_tokens=16_000,
    )
    assert [request.step for request in small_lab.requests] == ["refused", "ok", "ok"]


def test_dsh_lowered_limit_ends_after_compaction(host, lab):
    session = os.urandom(8).hex()
    lab.load([], ANSWER)
    host.run_turn(prose(300, seed=1), session)
    requested = lab.requests[0].prompt.ceiling
    rejection = (
        f"This model's maximum context length is {requested} tokens and your request has 99 input tokens"
    )
    lab.load([build_rejection(rejection), "ok", "ok", "overflow"])
    for prompt in ("Second.", "Third.", prose(3000, seed=2)):
        host.run_turn(prompt, session)

    first, repaired, inherited, *_, compacted = (request.prompt.ceiling for request in lab.requests)
    assert first == compacted == requested > repaired > inherited


def test_foreign_reasoning_keeps_tool_calls_of_message_with_only_thinking(lab, connect_client):
    history = build_tool_history("Task", "ok")
    history[1]["content"] = [{"type": "thinking", "thinking": "Hm.", "signature": "foreign"}]
    lab.load([build_rejection(INVALID_SIGNATURE)], ANSWER)
    run_sdk_turn("chat", connect_client("chat", lab.url), history)

    assert lab.requests[1].body["messages"] == [history[0], history[1] | {"content": None}, *history[2:]]


@pytest.mark.parametrize("item_id", [None, "rs_1", "rs_2"])
@pytest.mark.parametrize(
    ("message", "fields"),
    [(INVALID_ENCRYPTED_CONTENT, {"encrypted_content": "gAAA"}), ("Item with id 'rs_1' not found.", {})],
)
def test_reasoning_repair_keeps_later_reasoning_text(lab, connect_client, message, fields, item_id):
    history = [USER_MESSAGE, build_reasoning_item("rs_1", **fields), build_reasoning_item(None), GO_ON]
    later_item = build_reasoning_item(item_id, content=[{"type": "reasoning_text", "text": "Hm."}])
    lab.load([build_rejection(message)], ANSWER)
    client = connect_client("responses", lab.url)
    run_sdk_turn("responses", client, history)
    run_sdk_turn("responses", client, [*history, later_item, GO_ON])

    assert lab.requests[2].body["input"] == [*lab.requests[1].body["input"], later_item, GO_ON]
    assert history[1] not in lab.requests[2].body["input"]


def test_foreign_reasoning_stays_removed_after_history_edit(lab, connect_client):
    foreign_item = build_reasoning_item("rs_1", encrypted_content="gAAA")
    lab.load([build_rejection(INVALID_ENCRYPTED_CONTENT)], ANSWER)
    client = connect_client("responses", lab.url)
    run_sdk_turn("responses", client, [USER_MESSAGE, foreign_item, GO_ON])
    run_sdk_turn("responses", client, [foreign_item, USER_MESSAGE])
    assert lab.requests[2].body["input"] == [USER_MESSAGE]


def test_reasoning_repair_detaches_only_items_of_removed_reasoning(lab, connect_client):
    call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "read", "arguments": "{}"}
    history = [
        USER_MESSAGE,
        build_reasoning_item("rs_1", encrypted_content="gAAA"),
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "mcp_approval_request", "id": "mcpr_1"},
        call,
        {"type": "mcp_approval_response", "approval_request_id": "mcpr_1", "approve": True},
        {"type": "function_call_output", "call_id": "call_1", "output": "ok"},
    ]
    later_items = [build_reasoning_item("rs_2", encrypted_content="gBBB"), call | {"id": "fc_2"}, history[-1]]
    lab.load([build_rejection(INVALID_ENCRYPTED_CONTENT)], ANSWER)
    client = connect_client("responses", lab.url)
    run_sdk_turn("responses", client, history)
    run_sdk_turn("responses", client, history + later_items)

    _, search, approval, detached_call, approval_response, _ = repaired = lab.requests[1].body["input"]
    assert search["id"].startswith("ws_") and search["id"] != "ws_1"
    assert approval_response["approval_request_id"] == approval["id"] != "mcpr_1"
    assert "id" not in detached_call
    assert lab.requests[2].body["input"] == repaired + later_items


LATER_FAILURES = pytest.mark.parametrize(
    "later_steps",
    [
        ["reset@10", *[build_rejection("A later problem.")] * 9],
        [Reply(402, {"content-type": "application/json"}, '{"error": {"message": "A later problem."}}')] * 9,
    ],
    ids=["rejection-after-content", "account-failure"],
)
REASONED_ANSWER = Answer(prose(40), prose(20, seed=1), (DEPLOY_CALL,), Answer(prose(40)))


@LATER_FAILURES
def test_wire_reports_later_failure_after_successful_repair(lab, connect_client, later_steps):
    history = [USER_MESSAGE, build_reasoning_item("rs_1", encrypted_content="gAAA"), GO_ON]
    lab.load([build_rejection(INVALID_ENCRYPTED_CONTENT), *later_steps], Answer(prose(40)))
    with pytest.raises(SDK_ERRORS, match="A later problem"):
        run_sdk_turn("responses", connect_client("responses", lab.url), history)


@LATER_FAILURES
def test_dsh_reports_later_failure_after_successful_repair(start_host, lab, later_steps):
    lab.load(["ok", build_rejection(INVALID_SIGNATURE), *later_steps], REASONED_ANSWER)
    assert "A later problem" in start_host({}).run_turn().error["message"]
