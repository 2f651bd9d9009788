"""Compute the minimal changes to a config. Unedited keys retain their spelling and `!!js` expressions."""

from collections.abc import Iterator
from typing import Any, Literal

from keepturn.dsh.messages import Message
from keepturn.engine.settings import normalize_key

type ConfigTable = dict[str, Any]

_EXPRESSION_KEY = "__jsExpr"
"""The key that marks a `!!js` value in the host's config. Such a value can only be replaced entirely."""


class ConfigChange(Message):
    op: Literal["set", "unset"]
    path: list[str]
    value: object = None


def replace_value(table: ConfigTable, path: list[str], value: object) -> ConfigTable:
    """Return a copy of `table` with `value` at `path`, in any key spelling. `None` removes the key."""
    key = next((key for key in table if normalize_key(key) == normalize_key(path[0])), path[0])
    if path[1:]:
        inner = table.get(key)
        value = replace_value(inner if isinstance(inner, dict) else {}, path[1:], value) or None
    return {k: v for k, v in (table | {key: value}).items() if k != key or value is not None}


def compute_changes(
    before: object, after: object, raw_before: object, path: tuple[str, ...] = ()
) -> Iterator[ConfigChange]:
    """`raw_before` is `before` as stored in the file, with its `!!js` expressions unevaluated."""
    if repr(before) == repr(after):  # unlike ==, this distinguishes 1 from True
        return
    raw_before = raw_before if isinstance(raw_before, dict) else {}
    if isinstance(before, dict) and isinstance(after, dict) and _EXPRESSION_KEY not in raw_before:
        for key in before | after:
            yield from compute_changes(before.get(key), after.get(key), raw_before.get(key), (*path, key))
    else:
        yield ConfigChange("unset" if after is None else "set", list(path), after)
