"""Describes the replies that need no recovery, which the bundle delivers while the sidecar restarts."""

from msgspec.structs import replace

from keepturn.dsh.messages import Message
from keepturn.engine.detectors.markup import TAG_START
from keepturn.engine.failures.finish import FinishedReply, classify_finish
from keepturn.engine.output.partial import PartialToolCall

_FINISH_KINDS = ("stop", "tool-calls", "max-tokens")
_SAMPLE_REPLIES = {
    "calls": FinishedReply("", calls=[PartialToolCall("tool", "{}")]),
    "markup": FinishedReply("", has_content=True, ends_in_markup=True),
    "text": FinishedReply("", has_content=True),
    "empty": FinishedReply(""),
}
"""By the content type that `bundle/turns/received-output.js` reports."""


class HealthyReplies(Message):
    finish_kinds: dict[str, list[str]]
    """By content type."""
    markup_pattern: str
    """A JavaScript regular expression. Text that matches it has the content type `markup`."""


def describe_healthy_replies() -> HealthyReplies:
    finish_kinds = {
        content_type: [kind for kind in _FINISH_KINDS if classify_finish(replace(reply, reason=kind)) is None]
        for content_type, reply in _SAMPLE_REPLIES.items()
    }
    return HealthyReplies(finish_kinds, TAG_START.pattern)
