"""Keepturn makes an agent's turn finish."""

from importlib import import_module

TYPE_CHECKING = False  # importing `typing` would dominate this package's import time
if TYPE_CHECKING:
    from keepturn import dsh as dsh
    from keepturn.engine.events import Action as Action
    from keepturn.engine.events import Event as Event
    from keepturn.engine.failures.failure import Kind as Kind
    from keepturn.errors import KeepturnError as KeepturnError
    from keepturn.errors import SettingsError as SettingsError
    from keepturn.sdk.async_transport import AsyncTransport as AsyncTransport
    from keepturn.sdk.client import wrap as wrap
    from keepturn.sdk.deadline import deadline as deadline
    from keepturn.sdk.transport import Transport as Transport

_EXPORT_MODULES = {
    "wrap": "sdk.client",
    "deadline": "sdk.deadline",
    "Transport": "sdk.transport",
    "AsyncTransport": "sdk.async_transport",
    "Event": "engine.events",
    "Action": "engine.events",
    "Kind": "engine.failures.failure",
    "KeepturnError": "errors",
    "SettingsError": "errors",
}


def __getattr__(name: str) -> object:
    if name == "dsh":
        return import_module("keepturn.dsh")
    if name not in _EXPORT_MODULES:
        raise AttributeError(f"module 'keepturn' has no attribute {name!r}")
    return getattr(import_module(f"keepturn.{_EXPORT_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*_EXPORT_MODULES, "dsh"]
