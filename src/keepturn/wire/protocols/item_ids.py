"""Ids of Responses items whose reasoning item was dropped.

OpenAI rejects an item id that it issued if the reasoning item generated with it is missing. It also checks
that an id has the prefix of the item's type, and requires an id for most built-in tool calls.
"""

from hashlib import sha256

from keepturn.wire.codec import JsonObject, encode_json

_TYPES_WITH_OPTIONAL_ID = ("message", "function_call", "custom_tool_call")


def is_generated_item(item: JsonObject) -> bool:
    """Whether `item` has an id and a type that a model generates after reasoning."""
    item_type = str(item.get("type"))
    is_generated = item_type.endswith("_call") or item_type in ("message", "mcp_approval_request", "program")
    return is_generated and isinstance(item.get("id"), str)


def replace_item_id(item: JsonObject) -> JsonObject:
    """Return `item` under a new id with the same prefix. It is deterministic, for the prompt cache."""
    if not is_generated_item(item):
        return item
    prefix, separator, _ = item["id"].partition("_")
    return item | {
        "id": f"{prefix if separator else 'item'}_{sha256(encode_json(item['id'])).hexdigest()[:32]}"
    }


def detach_input_item(item: JsonObject) -> JsonObject:
    """Return `item` for a request's `input`, with no id that the server could look up."""
    if item.get("type") in _TYPES_WITH_OPTIONAL_ID:
        return {key: value for key, value in item.items() if key != "id"}
    return replace_item_id(item)
