import json

import pytest

from keepturn.lab import Answer, prose
from tests.support.exchange_harness import parse_events
from tests.support.sdk_clients import SDK_ERRORS, create_wrapped_client, prepare_sdk_call, run_sdk_turn

DOCUMENT = json.dumps({"steps": [{"n": n, "text": prose(9, n)} for n in range(20)]}, indent=1)
SCHEMA = {"type": "object", "required": ["steps"]}


def build_format_arguments(schema):
    return {
        "chat": {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}},
        "messages": {"extra_body": {"output_config": {"format": {"type": "json_schema", "schema": schema}}}},
        "responses": {"text": {"format": {"type": "json_schema", "name": "a", "schema": schema}}},
    }


def test_structured_output_is_streamed_live_and_continued_after_truncation(lab, protocol):
    lab.load("stall@40", Answer(DOCUMENT))
    resource, arguments = prepare_sdk_call(
        protocol, create_wrapped_client(protocol, lab.url), **build_format_arguments(SCHEMA)[protocol]
    )
    with resource.with_streaming_response.create(**arguments, stream=True) as response:
        assert parse_events(next(response.iter_bytes()))

    lab.load("reset@100*", Answer(DOCUMENT))
    assert (
        run_sdk_turn(
            protocol, create_wrapped_client(protocol, lab.url), **build_format_arguments(SCHEMA)[protocol]
        ).text
        == DOCUMENT
    )
    assert lab.billed < len(DOCUMENT) * 1.3
    assert "json_schema" not in json.dumps(lab.requests[1].body), "the server would start a new document"


def test_continuation_is_withheld_when_the_merged_document_violates_the_schema(lab):
    lab.load("reset@40", Answer(DOCUMENT))
    resource, arguments = prepare_sdk_call(
        "chat",
        create_wrapped_client("chat", lab.url),
        **build_format_arguments({"required": ["absent"]})["chat"],
    )
    deltas = []
    with pytest.raises(SDK_ERRORS):
        for chunk in resource.create(**arguments, stream=True):
            deltas.append(chunk.choices[0].delta.content or "")
    assert len("".join(deltas).split()) == 40
