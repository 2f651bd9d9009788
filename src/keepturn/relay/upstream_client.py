"""The HTTP client for the upstreams of one route: sessions, certificates and the connect probe."""

import asyncio
import re
import ssl
import sys
from collections.abc import Mapping
from contextlib import suppress

import aiohttp
from yarl import URL

from keepturn.errors import KeepturnError
from keepturn.net.probe import Address, probe_after_interval
from keepturn.relay.activity import log
from keepturn.relay.config import CA_VARIABLES, Route
from keepturn.relay.proxies import SocksError, create_connector, find_proxy, is_socks
from keepturn.wire.http import ConnectionFailure, HttpRequest

CONNECT_TIMEOUT = 10
NETWORK_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)
"""OSError includes TimeoutError."""

_PROXY_ERRORS = (aiohttp.ClientHttpProxyError, SocksError)
_CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError, *_PROXY_ERRORS)


class UpstreamClient:
    def __init__(self, route: Route, tls: ssl.SSLContext) -> None:
        # Resolved once: aiohttp's `trust_env` resolves proxies per request, which doubles the CPU cost.
        self._proxies = {_get_address(url): find_proxy(url) for url in map(URL, route.urls)}
        self._probes: dict[Address, asyncio.Task[bool]] = {}
        self._sessions: dict[URL | None, aiohttp.ClientSession] = {}
        """By SOCKS proxy. The key `None` is for direct connections and HTTP proxies."""
        self._tls = tls
        self._dead_connection_ms = route.settings.dead_connection_ms
        self._last_proxy_error = ""

    async def send_request(self, request: HttpRequest) -> aiohttp.ClientResponse:
        url = URL(request.url, encoded=True)
        proxy = self._proxies.get(_get_address(url))
        socks_proxy = proxy if proxy and is_socks(proxy) else None
        try:
            return await (self._sessions.get(socks_proxy) or self._create_session(socks_proxy)).request(
                request.method,
                url,
                headers=request.headers,
                data=request.body or None,
                proxy=None if socks_proxy else proxy,
                allow_redirects=False,
            )
        except _PROXY_ERRORS as error:  # retried as an outage, but the cause may be a wrong password
            if (message := describe_network_error(error).message) != self._last_proxy_error:
                self._last_proxy_error = message
                log.warning("keepturn: no connection through the proxy: %s", message)
            raise

    async def wait_until_reachable(self, url: str, seconds: float) -> None:
        """Wait for at most `seconds`. Requests share one probe per address, to limit connection attempts."""
        origin = _get_address(URL(url, encoded=True))
        address = _get_address(proxy) if (proxy := self._proxies.get(origin)) else origin
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while True:
                    probe = self._probes.get(address)
                    if probe is None or probe.done():
                        probe = self._probes[address] = asyncio.create_task(probe_after_interval(address))
                    if await asyncio.shield(probe):
                        return

    async def close(self) -> None:
        for probe in self._probes.values():
            probe.cancel()
        for session in self._sessions.values():
            await session.close()

    def _create_session(self, socks_proxy: URL | None) -> aiohttp.ClientSession:
        self._sessions[socks_proxy] = aiohttp.ClientSession(
            connector=create_connector(socks_proxy, self._tls, self._dead_connection_ms),
            timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("accept", "content-type", "user-agent"),
            max_field_size=65_536,
        )
        return self._sessions[socks_proxy]


def describe_network_error(error: BaseException) -> ConnectionFailure:
    # aiohttp quotes URLs. Keep only the host, since other parts may contain a key or a proxy password.
    message = re.sub(r"https?://(?:[^/\s]*@)?([^/?#\s']*)[^\s']*", r"\1", str(error))
    # ETIMEDOUT from the operating system is a dead connection. Only our own timeouts mean a slow model.
    timed_out = isinstance(error, TimeoutError) and error.errno is None
    is_auth_failure = getattr(error, "status", None) == 407 or bool(
        re.search("(?i)authentication (?:fail|method)", message)
    )
    connect_failed = isinstance(error, _CONNECT_ERRORS)
    return ConnectionFailure(
        f"{type(error).__name__}: {message}".rstrip(": "),
        timed_out,
        connect_failed,
        connect_failed and is_auth_failure,
    )


def create_tls_context(environ: Mapping[str, str]) -> ssl.SSLContext:
    """Trust the system's certificate authorities and those in `CA_VARIABLES`."""
    if sys.platform == "linux":  # here truststore would read the same files again for each connection
        context = ssl.create_default_context()
    else:
        import truststore

        context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    for path, name in {environ[name]: name for name in CA_VARIABLES if environ.get(name)}.items():
        try:
            context.load_verify_locations(path)
        except OSError as error:
            raise KeepturnError(f"cannot load the certificates in {name}: {error}") from None
    return context


def _get_address(url: URL) -> Address:
    return url.raw_host or "", url.port or 0
