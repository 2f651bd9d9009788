from keepturn.engine.failures.failure import Kind
from tests.support.exchange_harness import ExchangeHarness, build_request, capture_response
from tests.support.wire_samples import PING, split_response


def test_first_content_timeout_and_idle_timeout_apply_separately(protocol):
    start, remainder = split_response(protocol)
    assert ExchangeHarness().run_exchange(build_request(protocol), [299, start, 59, remainder]).events == []
    for stalled in ([301], [start, 61], [start, *[200, PING] * 19, remainder], [start, PING, 301]):
        result = ExchangeHarness().run_exchange(build_request(protocol), stalled, start + remainder)
        assert [event.kind for event in result.events] == [Kind.STALL] and result.end.is_recovered


def test_tool_call_arguments_get_the_first_content_timeout(protocol):
    complete = capture_response(protocol)
    offset = complete.index(b"\n\n", complete.index(b'"write"')) + 2
    assert (
        ExchangeHarness()
        .run_exchange(build_request(protocol), [complete[:offset], 290, complete[offset:]])
        .events
        == []
    )


def test_slow_first_content_succeeds_on_a_later_attempt(protocol):
    assert (
        ExchangeHarness()
        .run_exchange(build_request(protocol), [1000, capture_response(protocol)])
        .end.is_recovered
    )
