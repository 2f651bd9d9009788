"""The base class of the sync and async transports."""

import inspect
import logging
import os
from collections.abc import Callable
from typing import Any

from keepturn.engine.events import Event
from keepturn.engine.settings import load_settings
from keepturn.sdk.http_library import PASSTHROUGH, ClientTransport, find_http_library
from keepturn.sdk.transport_request import TransportRequest
from keepturn.wire.routing.upstreams import Upstreams

type OnEvent = Callable[[Event], object]

log = logging.getLogger("keepturn")


class BaseTransport:
    _client_class_name: str

    def __init__(self, inner: Any = None, *, on_event: OnEvent | None = None, **settings: object) -> None:
        if inspect.iscoroutinefunction(on_event):
            raise TypeError("on_event must be a plain function, also for an async client")
        self.upstreams = Upstreams(load_settings(settings, os.environ), os.environ)
        self._on_event = on_event
        self._inner = inner
        self._open_requests: set[TransportRequest] = set()

    def _get_inner_transport(self, request: Any) -> Any:
        if self._inner is None:  # only a request shows which HTTP library is in use
            library = find_http_library(type(request))
            client = getattr(library, self._client_class_name)(
                limits=library.Limits(max_keepalive_connections=100)
            )
            self._inner = ClientTransport(client, owned=True)
        return self._inner

    def _begin_request(self, request: Any) -> TransportRequest | None:
        """Return `None` for a request that cannot be retried, such as a streamed upload."""
        is_buffered = isinstance(request.stream, find_http_library(type(request)).ByteStream)
        if PASSTHROUGH in request.extensions or not is_buffered:
            return None
        return TransportRequest(self.upstreams, request, self._report_event, self._open_requests)

    def _cancel_requests(self) -> None:
        for request in self._open_requests.copy():
            request.cancel_request()

    def _report_event(self, event: Event) -> None:
        log.warning("%s", event)
        if self._on_event:
            try:
                self._on_event(event)
            except Exception:
                log.exception("on_event raised an exception; the request continues")
