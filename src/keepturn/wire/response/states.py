"""The states of a reply that is being parsed. The state determines whether buffered frames are released.

    WAITING     held      no content yet, so an error keeps its status and a retry leaves no trace
    STREAMING   released  inside text or reasoning
    CHECKPOINT  released  after signed reasoning, or after content that cannot be continued
    BOUNDARY    held      a block opens or closes, so a continuation can extend the same block;
                          or the text may be call markup, which a real call can replace
    IN_CALLS    held      from the first tool call on, so no client gets half a call, or one twice
    FINISHED    released  a valid finish reason, and whatever follows it
    TERMINATED  released  the terminal event too
    FAULTY      held      a finish that another attempt might improve on, and whatever follows it
    NO_REASON   held      the terminal event without a finish reason: a truncation, if the route sends reasons
    FAILED      held      the rest of the reply is of no use

So after a truncation, the client's stream always ends with a delta or a signed block.
"""

from enum import Enum, auto

from keepturn.wire.protocols import events as ev


class ParserState(Enum):
    WAITING = auto()
    STREAMING = auto()
    CHECKPOINT = auto()
    BOUNDARY = auto()
    IN_CALLS = auto()
    FINISHED = auto()
    TERMINATED = auto()
    FAULTY = auto()
    NO_REASON = auto()
    FAILED = auto()

    __hash__ = object.__hash__  # `Enum.__hash__` is written in Python, and every event needs a lookup


type _Transitions = dict[type[ev.ProtocolEvent], ParserState]
_ERRORS: _Transitions = {ev.ErrorEvent: ParserState.FAILED, ev.MalformedEvent: ParserState.FAILED}
_ENDS: _Transitions = _ERRORS | {
    ev.FinishEvent: ParserState.FINISHED,
    ev.TerminalEvent: ParserState.NO_REASON,
}
_BEFORE_CONTENT: _Transitions = _ENDS | {
    ev.TextEvent: ParserState.STREAMING,
    ev.ReasoningEvent: ParserState.STREAMING,
    ev.OpaqueEvent: ParserState.CHECKPOINT,
    ev.ToolCallEvent: ParserState.IN_CALLS,
}
_IN_CONTENT: _Transitions = _BEFORE_CONTENT | {
    ev.BlockStartEvent: ParserState.BOUNDARY,
    ev.BlockEndEvent: ParserState.BOUNDARY,
    ev.StructureEvent: ParserState.BOUNDARY,
    ev.SignatureEvent: ParserState.CHECKPOINT,
}
TRANSITIONS: dict[ParserState, _Transitions] = {
    ParserState.WAITING: _BEFORE_CONTENT,
    ParserState.STREAMING: _IN_CONTENT,
    ParserState.CHECKPOINT: _IN_CONTENT,
    ParserState.BOUNDARY: _IN_CONTENT,
    ParserState.IN_CALLS: _ENDS,
    ParserState.FINISHED: _ERRORS | {ev.TerminalEvent: ParserState.TERMINATED},
    ParserState.TERMINATED: _ERRORS,
    ParserState.FAULTY: _ERRORS,
    ParserState.NO_REASON: {},
    ParserState.FAILED: {},
}
"""Any other event leaves the state unchanged."""
RELEASING_STATES = frozenset(
    {ParserState.STREAMING, ParserState.CHECKPOINT, ParserState.FINISHED, ParserState.TERMINATED}
)
FINAL_STATES = frozenset({ParserState.NO_REASON, ParserState.FAILED})
