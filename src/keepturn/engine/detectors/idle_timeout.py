"""How long an attempt may produce no content before it is closed."""

from keepturn.engine.settings import DAY_MS, Settings

_MID_TEXT_TIMEOUT = 60.0
_DEFAULT_TIMEOUT = 300.0
_KEEP_ALIVE_TIMEOUT = 3600.0


def get_idle_timeout(
    settings: Settings,
    timeout_count: int = 0,
    *,
    is_mid_text: bool,
    has_tools: bool = False,
    has_keep_alives: bool = False,
    client_timeout: float = 0,
    is_recoverable: bool = True,
) -> float:
    """Return the timeout in seconds. It doubles with each of the `timeout_count` earlier timeouts.

    A healthy model is idle for minutes outside text and visible reasoning, and also inside them if it
    `has_tools`, since a server may buffer a call. Closing an attempt that is not `is_recoverable` fails
    the request, so it stays open for as long as the client would wait. A configured timeout always applies.
    """
    is_mid_text = is_mid_text and (settings.silence_ms is not None or not has_tools)
    if (configured_ms := settings.silence_ms if is_mid_text else settings.first_content_ms) is not None:
        seconds = configured_ms / 1000
    elif not (is_recoverable or has_keep_alives):
        seconds = max(client_timeout or _KEEP_ALIVE_TIMEOUT, _DEFAULT_TIMEOUT)
    elif is_mid_text and not has_keep_alives:
        seconds = _MID_TEXT_TIMEOUT
    else:
        seconds = max(_KEEP_ALIVE_TIMEOUT if has_keep_alives else _DEFAULT_TIMEOUT, client_timeout)
    return min(seconds * 2.0 ** min(timeout_count, 32), DAY_MS / 1000)


def get_min_idle_timeout(settings: Settings) -> float:
    return min(get_idle_timeout(settings, is_mid_text=True), get_idle_timeout(settings, is_mid_text=False))
