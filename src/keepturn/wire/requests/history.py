"""Reads a request's history in any protocol, and removes reasoning so that the remainder stays valid."""

from collections.abc import Callable, Iterator

from keepturn.wire.codec import JsonObject
from keepturn.wire.protocols.item_ids import detach_input_item

type ReasoningFilter = Callable[[JsonObject, str], JsonObject | None]
"""Takes a reasoning block and the key of its signature. Returns its replacement, or `None` to remove it."""

GEMINI_SIGNATURE_KEY = "thought_signature"
# Compaction items are encrypted too, but they hold the conversation and are never removed.
_SIGNATURE_KEYS = {
    "thinking": "signature",
    "signature_delta": "signature",
    "redacted_thinking": "data",
    "reasoning": "encrypted_content",
    "reasoning.text": "signature",
    "reasoning.encrypted": "data",
}


def get_signature_key(block: JsonObject) -> str | None:
    if GEMINI_SIGNATURE_KEY in block:
        return GEMINI_SIGNATURE_KEY
    return _SIGNATURE_KEYS.get(str(block.get("type")))


def get_history(body: JsonObject) -> list[JsonObject]:
    return next((body[key] for key in ("messages", "input") if isinstance(body.get(key), list)), [])


def hash_content(value: object) -> int:
    """Hash a history entry or block, ignoring the differences that clients introduce between turns.

    Codex reorders keys. Claude Code moves `cache_control`, and wraps a string in a text block to carry it.
    """
    return hash(tuple(_iterate_scalars(value)))


def _iterate_scalars(value: object) -> Iterator[object]:
    pending = [value]
    while pending:
        match pending.pop():
            case dict(table):
                pending += (table[key] for key in sorted(table) if key not in ("type", "cache_control"))
            case list(items):
                pending += items
            case scalar if scalar is not None:
                yield scalar


def filter_reasoning(history: list[JsonObject], reasoning_filter: ReasoningFilter) -> None:
    """Apply `reasoning_filter` to every reasoning block of `history`, in place."""

    def filter_block(block: JsonObject) -> JsonObject | None:
        return reasoning_filter(block, key) if (key := get_signature_key(block)) else block

    entries, follows_removed_item = list(history), False
    new_ids: dict[object, object] = {}
    history.clear()
    for original in entries:
        entry = filter_block(original)
        if entry is None or entry.get("type") == "reasoning" or entry.get("role") == "user":
            follows_removed_item = entry is None
        elif follows_removed_item:
            entry = detach_input_item(entry)
            new_ids[original.get("id")] = entry.get("id")
        if entry and (request_id := entry.get("approval_request_id")):
            entry["approval_request_id"] = new_ids.get(request_id, request_id)
        if entry is not None and (entry.get("role") != "assistant" or _filter_message(entry, filter_block)):
            history.append(entry)


def _filter_message(message: JsonObject, filter_block: Callable[[JsonObject], JsonObject | None]) -> bool:
    """Filter the reasoning inside an assistant message. Return `False` if the message had nothing else."""
    for call in message.get("tool_calls") or ():
        if google := (call.get("extra_content") or {}).get("google"):
            filtered = filter_block(google)
            call["extra_content"] = {"google": filtered} if filtered else {}
    if details := message.get("reasoning_details"):
        remaining = [filter_block(detail) for detail in details]
        if None in remaining:  # text details may have lost their signature; `data` details are self-contained
            remaining = [detail for detail in remaining if detail and detail.get("data")]
        message["reasoning_details"] = remaining
        if not remaining:
            del message["reasoning_details"]
    if not (isinstance(blocks := message.get("content"), list) and blocks):
        return True
    message["content"] = list(filter(None, map(filter_block, blocks))) or None
    return any(map(message.get, ("content", "tool_calls", "function_call", "refusal", "audio")))
