"""Some gateways send a finish reason, keep-alives while they run a tool, and then more text."""

from tests.support.exchange_harness import build_chunk, encode_events
from tests.support.sdk_clients import run_sdk_turn
from tests.support.wire_fixtures import serve_chunks


def build_part(text):
    chunks = build_chunk(role="assistant", content=text), build_chunk("stop")
    return encode_events(*(each | {"object": "chat.completion.chunk"} for each in chunks))


CHUNKS = [
    build_part("First part."),
    *[1, b": keep-alive\n\n"] * 6,
    build_part(" Second part.") + encode_events("[DONE]"),
]


def test_wire_delivers_text_after_finish_reason_and_keep_alives(connect_client):
    with serve_chunks(CHUNKS) as url:
        assert run_sdk_turn("chat", connect_client("chat", url)).text == "First part. Second part."


def test_dsh_delivers_text_after_finish_reason_and_keep_alives(start_host):
    with serve_chunks(CHUNKS) as url:
        assert start_host({}, url, adapter="pi-ai").run_turn().texts == ["First part. Second part."]
