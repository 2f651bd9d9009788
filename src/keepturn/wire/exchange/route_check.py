"""Sends the minimal request of the route check rule between two attempts of a model call."""

from typing import override

from msgspec.structs import replace

from keepturn.engine.failures.finish import is_deliverable
from keepturn.engine.recovery.messages import AttemptResult, Wait
from keepturn.wire.exchange.attempt import HttpAttempt
from keepturn.wire.exchange.base import ExchangeResult
from keepturn.wire.exchange.model import ModelExchange
from keepturn.wire.http import ConnectionFailure, HttpRequest
from keepturn.wire.requests.bodies import build_probe_body
from keepturn.wire.response.parser import ResponseParser


class RouteCheckingExchange(ModelExchange):
    _check_parser: ResponseParser | None = None
    """Set while a check is scheduled or running. Nothing of its reply reaches the client."""
    _has_check_succeeded = False

    @override
    def begin_attempt(self) -> HttpRequest | Wait | ExchangeResult:
        if self._check_parser is None:
            return super().begin_attempt()
        target = self._targets[self._state.route]
        self._idle_monitor = self._create_idle_monitor(self._check_parser)
        return self._send_body(target, build_probe_body(self._request, self._protocol, target))

    @override
    def end_attempt(self, connection_failure: ConnectionFailure | None = None) -> Wait | ExchangeResult:
        if parser := self._check_parser:
            failure = parser.end_response(None)[1].failure  # an error status leaves the parser empty
            self._check_parser, self._has_check_succeeded = None, failure is None or is_deliverable(failure)
            return Wait(0)
        step = super().end_attempt(connection_failure)
        self._has_check_succeeded = False
        if isinstance(step, Wait) and step.checks_route:
            self._check_parser = self._create_probe_parser()
        return step

    @override
    def _feed_body(self, attempt: HttpAttempt, chunk: bytes) -> bytes:
        if (parser := self._check_parser) is None:
            return super()._feed_body(attempt, chunk)
        parser.feed_chunk(chunk)
        attempt.is_reading = parser.is_reading
        return b""

    @override
    def _describe_attempt(self, attempt: HttpAttempt, result: AttemptResult) -> AttemptResult:
        return replace(
            super()._describe_attempt(attempt, result),
            can_check_route=not self._request.has_aws_signature,
            has_check_succeeded=self._has_check_succeeded,
        )
