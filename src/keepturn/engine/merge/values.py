"""Merges a continuation's arguments into the retained ones. The reply must begin with their opening.

A model that is asked for the second half of a value may describe only that half in the other arguments: the
second half of `new_string`, a `line_count`, or a path that ends in `_part2`. So such a reply contributes
only that value and later array items. If it has more arguments, its object is left open, and they are
requested separately with the merged value in view.
"""

import json
from typing import Any

from keepturn.engine.merge import overlap, remainder
from keepturn.engine.merge.errors import MergeError, MergeFailureReason
from keepturn.engine.merge.opening import (
    AS_BEFORE,
    RetainedArray,
    RetainedString,
    build_opening,
    is_shortened,
    serialize_item,
)
from keepturn.engine.output.partial_json import (
    MissingValue,
    OpenArray,
    OpenObject,
    OpenString,
    is_open,
)

_MAX_HEADER_LINES = 3
_MOVED_SAMPLE_LENGTH = 60


class IncompleteOverlapError(Exception):
    """The reply is truncated before the end of the overlap."""


class ShortRemainderError(Exception):
    """The reply is truncated after the overlap, but before it has added enough to verify."""


class ValueMerger:
    """Merges one reply. `accepted_fingerprint` is that of the `MergeError` of the previous sample."""

    def __init__(self, accepted_fingerprint: int) -> None:
        self._accepted_fingerprint = accepted_fingerprint
        self.has_pending_arguments = False

    def merge_value(self, retained: Any, reply: Any) -> Any:
        """Return the merged value, which is open if `reply` is, or if `has_pending_arguments` is set."""
        match retained, reply:
            case MissingValue(), _:
                return _check_new_value(reply)
            case RetainedString(), str():
                return self._merge_string(retained, reply)
            case OpenObject(), dict():
                return self._merge_object(retained, reply)
            case RetainedArray(), list():
                items = self.merge_items(retained, reply)
                if not self.has_pending_arguments:
                    remainder.check_array_remainder(
                        retained, items, is_open(reply), self._accepted_fingerprint
                    )
                    new_items = items[len(retained) :]
                    disagrees = new_items[: len(retained.withheld)] != retained.withheld
                    if (
                        is_open(reply)
                        and disagrees
                        and len(new_items) <= len(retained) - retained.overlap_start + 1
                    ):
                        raise ShortRemainderError  # it may be in a second copy of the overlap
                    # The model may have taken one item for its whole task. So ask whether more follow.
                    is_one_item = len(items) == len(retained.serialized_items) + 1
                    self.has_pending_arguments = (
                        is_one_item and is_shortened(retained) and not (retained.withheld or is_open(reply))
                    )
                return OpenArray(items) if is_open(reply) or self.has_pending_arguments else items
        raise MergeError(MergeFailureReason.CALL_CHANGED)

    def merge_items(self, retained: RetainedArray, reply: list[Any]) -> list[Any]:
        """Return all items of the merged array. The reply may repeat the overlap, or the entire array."""
        complete = retained[:-1] if is_open(retained[-1]) else retained
        for start in (retained.overlap_start, 0):
            if all(map(_is_repetition, complete[start:], reply, strict=False)):
                break
        else:
            raise MergeError(MergeFailureReason.NO_OVERLAP)
        new_items = reply[len(complete) - start :]
        if len(reply) < len(retained) - start or (is_open(reply) and not new_items):
            raise _build_incomplete_error(reply, MergeFailureReason.EARLY_END)
        if retained.withheld and start != retained.overlap_start:
            text = "".join(map(serialize_item, complete))
            if overlap.is_ambiguous(text, text, serialize_item(retained.withheld[0])):
                raise MergeError(MergeFailureReason.AMBIGUOUS_OVERLAP)
        if is_open(retained[-1]):
            complete.append(self.merge_value(retained[-1], new_items.pop(0)))
        return complete if self.has_pending_arguments else complete + _check_new_value(new_items)

    def _merge_object(self, retained: OpenObject, reply: dict[str, Any]) -> dict[str, Any]:
        merged = dict(retained)
        for key, member in retained.items():
            if not is_open(member):
                if not _is_repetition(member, reply.get(key, member)):
                    raise MergeError(MergeFailureReason.CALL_CHANGED)
            elif key not in reply:
                raise _build_incomplete_error(reply, MergeFailureReason.CALL_CHANGED)
            else:
                merged[key] = self.merge_value(member, reply[key])
                if is_open(merged[key]):
                    return OpenObject(merged)
        added = {key: member for key, member in reply.items() if key not in retained}
        if added and is_shortened(retained):
            self.has_pending_arguments = True
            return OpenObject(merged)
        merged |= _check_new_value(added)
        return OpenObject(merged) if is_open(reply) else merged

    def _merge_string(self, retained: RetainedString, reply: str) -> str:
        start = retained.overlap_start
        lead, repeated, rest = reply.partition(retained[start:])
        if not repeated:
            raise _build_incomplete_error(reply, MergeFailureReason.NO_OVERLAP)
        # A format may force its first lines on the model, as a patch does.
        is_header = (
            retained.startswith(lead) and lead.endswith("\n") and lead.count("\n") <= _MAX_HEADER_LINES
        )
        # A longer overlap than requested may be a restart in which the first lines were moved.
        omitted = retained[: start - len(lead)] if lead else ""
        is_suffix = retained.endswith(lead, 0, start) and not (
            omitted and omitted[:_MOVED_SAMPLE_LENGTH] in rest
        )
        if not (is_header or is_suffix):
            raise MergeError(MergeFailureReason.NO_OVERLAP)
        if overlap.is_ambiguous(retained, lead + repeated, retained.withheld):
            raise MergeError(MergeFailureReason.AMBIGUOUS_OVERLAP)
        rest = remainder.check_string_remainder(
            retained, _check_new_value(rest), is_open(reply), self._accepted_fingerprint
        )
        if not rest:
            raise ShortRemainderError
        return OpenString(retained + rest) if is_open(reply) else retained + rest


def _is_repetition(value: Any, reply: Any) -> bool:
    """Return whether `reply` is `value`, in full or abridged. A truncated `reply` is not compared yet."""
    if isinstance(value, dict) and isinstance(reply, dict):
        has_same_keys = reply.keys() <= value.keys() if is_open(reply) else reply.keys() == value.keys()
        return has_same_keys and all(_is_repetition(value[key], reply[key]) for key in reply)
    return is_open(reply) or reply == value or reply == build_opening(value)


def _build_incomplete_error(reply: Any, reason: MergeFailureReason) -> Exception:
    return IncompleteOverlapError() if is_open(reply) else MergeError(reason)


def _check_new_value[Value](value: Value) -> Value:
    if AS_BEFORE in json.dumps(value, ensure_ascii=False):
        raise MergeError(MergeFailureReason.PLACEHOLDER)
    return value
