import pytest

from keepturn.wire.exchange.factory import create_exchange
from keepturn.wire.http import ConnectionFailure
from tests.support.exchange_harness import OK_HEAD, ExchangeHarness, build_chunk, build_request, encode_events
from tests.support.sdk_clients import TOOLS
from tests.support.wire_samples import PING, build_tool_calls


@pytest.mark.parametrize(
    ("extra", "idle_parts"),
    [
        ({"tools": TOOLS["chat"]}, [150]),
        ({}, [50, PING] * 3),
        ({}, [10, PING] * 200),
        ({"tools": TOOLS["chat"], "headers": [("x-stainless-read-timeout", "3600")]}, [3000]),
    ],
)
def test_idle_stream_stays_open_while_the_unwrapped_client_would_wait(extra, idle_parts):
    start, remainder = (
        encode_events(build_chunk(content="Writing it.")),
        encode_events(build_chunk("tool_calls", tool_calls=build_tool_calls("{}")), "[DONE]"),
    )
    assert (
        ExchangeHarness().run_exchange(build_request("chat", **extra), [start, *idle_parts, remainder]).events
        == []
    )


def test_route_that_always_stalls_fails_after_6_attempts():
    result = ExchangeHarness().run_exchange(
        build_request("chat"), [encode_events(build_chunk(content="A")), 10**6]
    )
    assert result.end.has_failed and len(result.requests) == 6


def test_client_read_timeout_fails_after_6_attempts():
    result = ExchangeHarness().run_exchange(
        build_request("chat", stream=False), [1, ConnectionFailure("timed out", timed_out=True)]
    )
    assert result.end.has_failed and len(result.requests) == 6


def test_slow_consumer_does_not_trigger_the_idle_timeout():
    harness = ExchangeHarness()
    exchange = create_exchange(harness.upstreams, build_request("chat"))
    exchange.begin_attempt()
    exchange.receive_head(OK_HEAD)
    for data in (encode_events(build_chunk(content="A")), PING, PING):
        exchange.get_time_left()
        assert exchange.feed_chunk(data) == data
        harness.now += 3600
    assert exchange.is_reading and exchange.get_time_left() == 60
