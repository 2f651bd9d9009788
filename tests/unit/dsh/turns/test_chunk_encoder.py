import json

from keepturn.dsh.turns.chunk_encoder import ChunkEncoder
from keepturn.dsh.turns.messages import CallPreview, GetCallProgressResult
from keepturn.engine.continuation.request import ContinuationRequest, ContinuationStrategy
from keepturn.engine.merge.tool_calls import ToolCallMerger
from keepturn.engine.output.partial import PartialOutput, PartialToolCall
from keepturn.engine.output.partial_json import serialize_partial_json
from keepturn.lab import prose

ARGUMENTS = json.dumps({"path": "a.md", "content": "\n".join(prose(12, seed) for seed in range(40))})
TRUNCATED_LENGTH = 1500


def build_delta(index, name, arguments):
    return {"type": "tool-call-delta", "index": index, "id": name, "name": name, "argumentsDelta": arguments}


def test_call_progress_counts_only_new_characters_and_emits_no_unverified_chunk():
    calls = (PartialToolCall("write", ARGUMENTS[:TRUNCATED_LENGTH], "call-1"),)
    merger = ToolCallMerger(calls)
    opening = serialize_partial_json(merger.opening[-1]["arguments"])
    remainder = ARGUMENTS.removeprefix(serialize_partial_json(merger.retained[-1]["arguments"]))
    encoder = ChunkEncoder(ContinuationRequest(ContinuationStrategy.OVERLAP, PartialOutput(calls=calls)), {})

    assert encoder.get_call_progress() == GetCallProgressResult()
    assert encoder.encode_chunks([build_delta(0, "write", opening)]) == []
    assert encoder.get_call_progress() == GetCallProgressResult()
    assert encoder.encode_chunks([build_delta(0, "write", remainder), build_delta(1, "read", '{"pa')]) == []
    assert encoder.get_call_progress() == GetCallProgressResult(
        len(ARGUMENTS) - TRUNCATED_LENGTH, [CallPreview("read", '{"pa', 4)]
    )
