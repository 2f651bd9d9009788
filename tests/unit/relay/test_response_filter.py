import json
from itertools import pairwise
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keepturn.engine import settings
from keepturn.relay.config import Route
from keepturn.relay.keys import KeyMasker
from keepturn.relay.response_filter import ResponseFilter
from keepturn.wire.exchange.base import ExchangeResult
from keepturn.wire.http import ResponseHead
from tests.support.relay_harness import SSE_HEADERS, build_chat_event

KEY = "sk-held/by+the&relay=0123456789"
ENCODED_KEY = quote(KEY, safe="")
MASKER = KeyMasker(Route("", f"http://a.invalid?key={ENCODED_KEY}", settings.load_settings({}, {})), {})


@given(st.lists(st.integers(0, 300), max_size=8))
@pytest.mark.parametrize(
    "error",
    [
        'data: {"message": "KEY", "type": "error"}\n\n',
        "event: error\r\ndata: bad KEY\r\n\r\n",
        ',\r\n{\n  "error": {\n    "message": "KEY"\n  }\n}]',
        '{"error":"KEY"}',
    ],
)
def test_error_is_masked_at_any_chunk_boundary(error, offsets):
    answer = f'data: {{"text": "{KEY}", "error": null}}\n\n'
    stream, head = (answer + error.replace("KEY", KEY)).encode(), ResponseHead(200, list(SSE_HEADERS.items()))
    response_filter, bounds = ResponseFilter(MASKER, []), [0, *sorted(offsets), len(stream)]
    sent = b"".join(response_filter.filter_chunk(stream[a:b], head) for a, b in pairwise(bounds))
    assert (sent + response_filter.filter_end(ExchangeResult(b"")).data).decode() == answer + error.replace(
        "KEY", "***"
    )


@given(st.lists(st.integers(0, 600), max_size=12))
@pytest.mark.parametrize(
    ("content_type", "body"),
    [
        ("text/event-stream", 'data: {"item": {"error": "OUTPUT"}}\n\ndata: {"text": "OUTPUT"}\n\n'),
        ("text/event-stream", 'event: error\ndata: ECHO\n\ndata: {"text": "OUTPUT"}\n\n'),
        ("application/x-ndjson", '{"error": "ECHO"}\n{"text": "OUTPUT"}\n{"id": 1, "error": "ECHO"}\n'),
        ("application/json", '{\n  "args": {\n    "rows": [\n      {"error": "OUTPUT"}\n    ]\n  }\n}'),
        ("application/json", '[{"id": 1, "error": {"message": "ECHO"}}]'),
        ("application/json", json.dumps({"parts": [{"args": {"error": "OUTPUT"}}]}, indent=2)),
        ("application/json", json.dumps({"error": {"details": [{"a": 1}], "message": "ECHO"}}, indent=4)),
    ],
)
def test_only_top_level_errors_are_masked_at_any_chunk_boundary(content_type, body, offsets):
    body = body.replace("OUTPUT", KEY)
    stream, head = body.replace("ECHO", KEY).encode(), ResponseHead(200, [("content-type", content_type)])
    response_filter, bounds = ResponseFilter(MASKER, []), [0, *sorted(offsets), len(stream)]
    sent = b"".join(response_filter.filter_chunk(stream[start:end], head) for start, end in pairwise(bounds))
    assert (sent + response_filter.filter_end(ExchangeResult(b"")).data).decode() == body.replace(
        "ECHO", "***"
    )


def test_complete_event_or_array_element_is_not_buffered():
    response_filter, head = (
        ResponseFilter(MASKER, []),
        ResponseHead(200, [("Content-Type", "application/json")]),
    )
    for chunk in (build_chat_event("Hi"), b'[{\n  "text": "Hi"\n}'):
        assert response_filter.filter_chunk(chunk, head) == chunk
