"""The HTTP side of one attempt: its response head, its error body, and how its connection ended."""

from keepturn.engine.failures.classification import classify_connection_error, classify_response
from keepturn.engine.failures.failure import Failure
from keepturn.wire.http import ConnectionFailure, ResponseHead, index_headers, remove_headers
from keepturn.wire.response.parser import ParseOutcome
from keepturn.wire.routing.targets import RouteTarget

MAX_ERROR_BODY_SIZE = 1024 * 1024

_BODY_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_UNPROCESSED_STATUSES = (503, 529)
"""After any other 5xx, the request may have been processed behind a gateway."""


class HttpAttempt:
    def __init__(self, target: RouteTarget, body: bytes, sent_at: float) -> None:
        self.target, self.body, self.sent_at = target, body, sent_at
        self.head: ResponseHead | None = None
        self.error_body: bytearray | None = None
        """Set if the status is not a success."""
        self.connection_failure: Failure | None = None
        self.outcome: ParseOutcome | None = None
        """Set once the attempt has ended."""
        self.is_reading = self.has_model_output = False
        self._was_sent = True

    @property
    def error_response(self) -> tuple[ResponseHead, bytes] | None:
        return (self.head, bytes(self.error_body)) if self.head and self.error_body is not None else None

    @property
    def may_be_processed(self) -> bool:
        if self.head and self.error_body is not None:
            return self.head.status >= 500 and self.head.status not in _UNPROCESSED_STATUSES
        return self._was_sent

    def receive_head(self, head: ResponseHead) -> None:
        headers = self.target.filter_response_headers(remove_headers(head.headers, *_BODY_HEADERS))
        self.head, self.is_reading = ResponseHead(head.status, headers), True
        if head.status >= 300:
            self.error_body = bytearray()
        else:
            self.target.record_response_head(head)

    def close_connection(self, failure: ConnectionFailure | None) -> None:
        self.is_reading = False
        if failure:
            self._was_sent = not failure.connect_failed
            self.connection_failure = classify_connection_error(
                failure.message,
                responded=self.head is not None,
                connect_failed=failure.connect_failed,
                timed_out=failure.timed_out,
                final=failure.final,
            )

    def classify_http_failure(self, unix_time: float) -> Failure | None:
        """Return the failure of an attempt that has no successful response, or else `None`."""
        if self.head is None or self.error_body is None:
            return None if self.head else self.connection_failure
        body = self.error_body.decode(errors="replace")
        return classify_response(self.head.status, index_headers(self.head.headers), body, unix_time)
