"""Selects the proxy for an upstream, and creates the aiohttp connectors."""

import ssl
from contextlib import suppress
from typing import Any, override
from urllib.request import getproxies, proxy_bypass
from weakref import WeakSet

import aiohttp
import aiohttp_socks
from aiohttp.connector import Connection
from yarl import URL

from keepturn.errors import KeepturnError
from keepturn.net.keep_alive import enable_keep_alive
from keepturn.relay.config import is_loopback

SOCKS_PORT = 1080
_SOCKS_TYPES = {
    **dict.fromkeys(("socks", "socks5", "socks5h"), aiohttp_socks.ProxyType.SOCKS5),
    **dict.fromkeys(("socks4", "socks4a"), aiohttp_socks.ProxyType.SOCKS4),
}


class SocksError(aiohttp.ClientError):
    """The connection through the SOCKS proxy failed, so the request was not sent."""


def find_proxy(url: URL) -> URL | None:
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    if not proxy or is_loopback(url.host or "") or proxy_bypass(f"{url.host}:{url.port}"):
        return None
    with suppress(ValueError):
        proxy_url = URL(proxy if "://" in proxy else f"http://{proxy}")
        if proxy_url.scheme in ("http", "https", *_SOCKS_TYPES) and proxy_url.host:
            return proxy_url.with_port(proxy_url.port or SOCKS_PORT) if is_socks(proxy_url) else proxy_url
    example = f"{url.scheme.upper()}_PROXY=http://HOST:PORT or socks5://HOST:PORT"
    raise KeepturnError(f"the proxy for {url.host} is neither an HTTP nor a SOCKS proxy; set {example}")


def is_socks(proxy: URL) -> bool:
    return proxy.scheme in _SOCKS_TYPES


def create_connector(
    socks_proxy: URL | None, tls: ssl.SSLContext, dead_connection_ms: int
) -> aiohttp.TCPConnector:
    if socks_proxy is None:
        return _KeepAliveConnector(dead_connection_ms, ssl=tls)
    return _SocksConnector(
        dead_connection_ms,
        ssl=tls,
        proxy_type=_SOCKS_TYPES[socks_proxy.scheme],
        host=socks_proxy.host,
        port=socks_proxy.port,
        username=socks_proxy.user,
        password=socks_proxy.password,
        # Where a proxy is needed, local DNS is often wrong too. Only SOCKS4 cannot carry a name.
        rdns=socks_proxy.scheme != "socks4",
    )


class _KeepAliveConnector(aiohttp.TCPConnector):
    """Enables TCP keep-alive once on each new connection."""

    def __init__(self, dead_connection_ms: int, **options: Any) -> None:
        super().__init__(limit=0, **options)
        self._dead_connection_ms = dead_connection_ms
        self._configured: WeakSet[object] = WeakSet()

    @override
    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        if connection.protocol not in self._configured and connection.transport:
            self._configured.add(connection.protocol)
            if tcp_socket := connection.transport.get_extra_info("socket"):
                enable_keep_alive(tcp_socket, self._dead_connection_ms)
        return connection


class _SocksConnector(_KeepAliveConnector, aiohttp_socks.ProxyConnector):
    @override
    async def connect(self, *args: Any, **options: Any) -> Connection:
        try:
            return await super().connect(*args, **options)
        except TimeoutError:
            raise  # aiohttp converts it to ConnectionTimeoutError
        except Exception as error:  # aiohttp_socks errors have no common base class
            raise SocksError(str(error) or type(error).__name__) from None
