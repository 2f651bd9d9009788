"""Why a continuation was not merged."""

from enum import StrEnum

from keepturn.engine.output.partial import PartialToolCall


class MergeFailureReason(StrEnum):
    NO_OVERLAP = "no_overlap"
    """The reply does not begin with the end of the partial output."""
    AMBIGUOUS_OVERLAP = "ambiguous_overlap"
    """The reply can be aligned with the partial output at more than one position."""
    INDENTATION_CHANGED = "indentation_changed"
    RESTART = "restart"
    """The remainder contains the beginning of the output again, verbatim or reworded."""
    COPY = "copy"
    """The remainder contains another part of the partial output again."""
    INSERTION = "insertion"
    """The reply puts something between the overlap and the output that is known to follow it."""
    REMARK = "remark"
    """The model comments on the truncation."""
    PROMPT_QUOTED = "prompt_quoted"
    PLACEHOLDER = "placeholder"
    WRAPPER_REOPENED = "wrapper_reopened"
    """A code fence, table header, here-document or file header is opened a second time."""
    EARLY_END = "early_end"
    TEXT_AFTER_CALL = "text_after_call"
    """Text follows a call, and no overlap was verified before the call."""
    CALL_MISSING = "call_missing"
    CALL_CHANGED = "call_changed"
    """The reply names another tool, or changes a complete argument."""
    DUPLICATE_CALL = "duplicate_call"
    MALFORMED_CALL = "malformed_call"
    SCHEMA_MISMATCH = "schema_mismatch"
    UNSUPPORTED_CONTENT = "unsupported_content"
    """The reply has content that cannot be reordered, such as a server-side tool."""
    PROMPT_REFUSED = "prompt_refused"
    """The provider accepted the original request, and refused it with the continuation prompt added."""


class MergeError(Exception):
    """The reply is rejected: close it, and discard whatever has not been delivered.

    A non-zero `fingerprint` identifies a passage that may be legitimate. It is accepted if the next sample
    has it too.
    """

    def __init__(self, reason: MergeFailureReason, fingerprint: int = 0) -> None:
        super().__init__(reason)
        self.reason = reason
        self.fingerprint = fingerprint


class ArgumentsPendingError(Exception):
    """The truncated value is merged into `calls`. Close the reply, and request the arguments after it."""

    def __init__(self, calls: tuple[PartialToolCall, ...]) -> None:
        self.calls = calls
