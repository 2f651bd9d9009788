"""OpenAI checks the prefix of an item id, and rejects an id that it issued without its reasoning item."""

import pytest

from keepturn.lab import Reply, prose
from tests.support.exchange_harness import encode_events
from tests.support.sdk_clients import USER_MESSAGE, prepare_sdk_call

TEXT = prose(40)
RESPONSE = {"id": "resp_1", "object": "response", "created_at": 1, "model": "lab", "output": []}
REASONING = {"type": "reasoning", "id": "rs_2", "summary": [], "encrypted_content": "gAAA"}
MESSAGE = {"type": "message", "id": "msg_1", "role": "assistant", "status": "in_progress", "content": []}
ITEMS = {
    "fc": {"type": "function_call", "call_id": "call_1", "name": "read", "arguments": "{}"},
    "ctc": {"type": "custom_tool_call", "call_id": "call_1", "name": "patch", "input": "text"},
    "tsc": {"type": "tool_search_call", "call_id": "call_1", "execution": "client", "arguments": {"q": "x"}},
    "apc": {
        "type": "apply_patch_call",
        "call_id": "call_1",
        "operation": {"type": "delete_file", "path": "a"},
    },
    "sh": {"type": "shell_call", "call_id": "call_1", "action": {"commands": ["ls"]}},
    "ws": {"type": "web_search_call", "action": {"type": "search", "query": "x"}},
}


def build_item_events(index, item):
    stages = ("added", "done")
    return [
        {"type": f"response.output_item.{stage}", "output_index": index, "item": item} for stage in stages
    ]


def build_text_events(index, text):
    position = {"item_id": "msg_1", "output_index": index, "content_index": 0}
    return [
        build_item_events(index, MESSAGE)[0],
        {"type": "response.content_part.added", **position, "part": {"type": "output_text", "text": ""}},
        {"type": "response.output_text.delta", **position, "delta": text},
    ]


def build_reply(*events):
    body = encode_events({"type": "response.created", "response": RESPONSE}, *events)
    return Reply(200, {"content-type": "text/event-stream"}, body)


@pytest.mark.parametrize("prefix", ITEMS)
def test_item_after_dropped_reasoning_gets_new_id_with_same_prefix(lab, connect_client, prefix):
    item = ITEMS[prefix] | {"id": f"{prefix}_issued", "status": "completed"}
    message = MESSAGE | {"status": "completed", "content": [{"type": "output_text", "text": TEXT}]}
    continuation = build_reply(
        *build_item_events(0, REASONING),
        *build_text_events(1, TEXT),
        build_item_events(1, message)[1],
        build_item_events(2, item)[0],
        {"type": f"response.{item['type']}.in_progress", "output_index": 2, "item_id": item["id"]},
        build_item_events(2, item)[1],
        {"type": "response.completed", "response": RESPONSE | {"output": [REASONING, message, item]}},
    )
    lab.load([build_reply(*build_text_events(0, TEXT[:120])), continuation])
    resource, arguments = prepare_sdk_call(
        "responses", connect_client("responses", lab.url), [USER_MESSAGE], stream=True
    )
    events = list(resource.create(**arguments))

    delivered_message, delivered_item = events[-1].response.output
    assert delivered_message.content[0].text == TEXT
    assert delivered_item.id.startswith(f"{prefix}_") and delivered_item.type == item["type"]
    item_ids = {event.item.id for event in events if hasattr(event, "item")}
    item_ids |= {event.item_id for event in events if hasattr(event, "item_id")}
    assert item_ids == {"msg_1", delivered_item.id} and item["id"] not in item_ids
