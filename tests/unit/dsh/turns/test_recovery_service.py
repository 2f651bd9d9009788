"""The budgets as the DSH plugin applies them, on an injected clock."""

import msgspec
import pytest

from keepturn.dsh.sidecar import PROTOCOL, Sidecar
from keepturn.dsh.turns.messages import (
    CheckStreamParams,
    EndAttemptParams,
    HostFailure,
    HostFinish,
    HttpReport,
    ReceivedCall,
    ReceivedOutput,
    SelectRouteParams,
)
from keepturn.dsh.turns.recovery_service import RecoveryService
from keepturn.engine.continuation.request import MIN_OUTPUT_TOKENS, ContinuationRequest
from keepturn.engine.settings import PRESETS, load_settings
from keepturn.lab import prose

CONFIG = {"provider": "main", "model": "m"}
CLOSED = HostFinish("error", HostFailure("TRANSPORT", "other side closed"))
STREAM_REPORT = HttpReport(200, {"content-type": "text/event-stream"})


class SimulatedSession:
    def __init__(self, **settings):
        self.now = 0.0
        self.service = RecoveryService(
            load_settings(settings, {}), random_source=lambda: 0.5, clock=lambda: self.now
        )

    def run_step(self, describe_attempt, max_attempts=100):
        """Return the directives. `describe_attempt` takes the attempt's index and the partial output."""
        directives, state, continuation = [], None, ContinuationRequest()
        while len(directives) < max_attempts and (not directives or directives[-1].action == "retry"):
            fields = {"finish": CLOSED} | describe_attempt(len(directives), continuation.partial)
            params = EndAttemptParams(CONFIG, state, continuation=continuation, **fields)
            self.now += params.duration_ms / 1000
            directives.append(directive := self.service.end_attempt(params))
            state, continuation = directive.state, directive.continuation
            self.now += directive.event.wait
        return directives


def append_text(get_text):
    return lambda index, partial: {
        "http": STREAM_REPORT,
        "output": ReceivedOutput(partial.text + get_text(index), generated_length=len(get_text(index))),
    }


def test_connection_closed_after_one_minute_uses_billing_budget():
    directives = SimulatedSession().run_step(lambda *_: {"duration_ms": 60_000})
    assert len(directives) == 6 and "6 attempts may have been billed" in directives[-1].failure.message


def test_connect_failures_are_retried_without_limit():
    assert (
        len(
            SimulatedSession().run_step(
                lambda *_: {"duration_ms": 60_000, "http": HttpReport(connect_failed=True)}
            )
        )
        == 100
    )


@pytest.mark.parametrize("preset", PRESETS)
def test_loop_truncated_after_each_line_fails_within_30_requests(preset):
    directives = SimulatedSession(preset=preset).run_step(
        append_text(lambda number: f"{number}. Checking the settings once more.\n")
    )
    assert len(directives) <= 30 and directives[-1].action == "fail"


@pytest.mark.parametrize("preset", PRESETS)
def test_always_invalid_call_exhausts_budget_and_error_reports_cost(preset):
    output = ReceivedOutput(calls=[ReceivedCall("c", "write", "[" * 1000)], generated_length=1000)
    fields = {"finish": HostFinish("tool-calls"), "http": STREAM_REPORT, "output": output}
    directives = SimulatedSession(preset=preset, retryable_codes=["MALFORMED_RESPONSE"]).run_step(
        lambda *_: fields
    )
    assert len(directives) == 6 and "6,000 characters" in directives[-1].failure.message
    assert "raise maxRetries" in directives[-1].failure.message


def test_token_limit_decreases_across_continuations():
    directives = SimulatedSession().run_step(
        append_text(lambda number: " " + prose(100, number)), max_attempts=8
    )
    limits = [directive.continuation.reduce_token_limit(1000) for directive in directives]
    assert limits == sorted(limits, reverse=True) and limits[0] < 900 and limits[-1] == MIN_OUTPUT_TOKENS


def test_retry_after_delays_new_requests_until_user_stops():
    session, limited = (
        SimulatedSession(),
        HostFinish("error", HostFailure("RATE_LIMIT", "Slow down", 429, 60_000)),
    )
    session.service.end_attempt(EndAttemptParams(CONFIG, finish=limited))
    assert (
        session.service.select_route(SelectRouteParams(CONFIG)).directive.failure.provider_retry_after_ms
        >= 60_000
    )
    assert session.service.select_route(SelectRouteParams(CONFIG | {"model": "other"})).directive is None
    session.service.reset_rate_limiters()
    assert session.service.select_route(SelectRouteParams(CONFIG)).directive is None


@pytest.mark.parametrize(
    ("chunk", "tail", "stop"),
    [
        ("reasoning-delta", "Wait. Let me see. Hmm. Once more. " * 300, "runaway"),
        ("tool-call-delta", "  \\n" * 3000, "runaway"),
        ("tool-call-delta", "0, " * 3000, None),
    ],
    ids=["loop", "blank", "data"],
)
def test_looping_output_is_aborted(chunk, tail, stop):
    assert (
        SimulatedSession()
        .service.check_stream(CheckStreamParams(CONFIG, last_chunk_type=chunk, tail=tail))
        .abort_kind
        == stop
    )


@pytest.mark.parametrize(("body", "stop"), [('data: {"finish_reason":"stop"}', None), ("data: {}", "idle")])
def test_open_socket_after_finish_reason_is_not_idle_timeout(body, stop):
    params = CheckStreamParams(
        CONFIG,
        idle_ms=90_000,
        socket_idle_ms=90_000,
        last_chunk_type="text-delta",
        http=HttpReport(200, body=body),
    )
    assert SimulatedSession().service.check_stream(params).abort_kind == stop


@pytest.mark.parametrize(
    ("settings", "is_retried"),
    [({}, False), ({"preset": "relay"}, True), ({"retryable_codes": ["HTTP_422"]}, True)],
)
def test_422_is_retried_only_if_its_status_is_listed(settings, is_retried):
    params = EndAttemptParams(
        CONFIG, finish=HostFinish("error", HostFailure("HTTP_422", "Unprocessable", 422))
    )
    assert (SimulatedSession(**settings).service.end_attempt(params).action == "retry") == is_retried


@pytest.mark.parametrize(
    "extra",
    [
        {"unknown": 1},
        {"http": {"sent": 1}},
        {"state": {"primary": CONFIG, "recovery": {"request_id": "a", "billing": {"billed": 1}}}},
    ],
)
def test_unknown_key_in_message_is_rejected(extra):
    def send_request(op, args):
        return msgspec.json.decode(
            sidecar.handle_line(msgspec.json.encode({"id": 1, "op": op, "args": args}))
        )

    sidecar, args = Sidecar({}), {"config": CONFIG, "finish": {"kind": "stop", "newHostField": 1}}
    assert "error" in send_request("configure", {"protocol": PROTOCOL - 1})
    assert "value" in send_request("endAttempt", args)
    assert send_request("endAttempt", args | extra)["error"] == {"message": "ValidationError in endAttempt"}
