"""Detect other retry plugins, which conflict with Keepturn."""

from collections.abc import Iterable

CONFLICTING_PLUGINS = ("dsh-retry", "dsh-resume-turn", "dsh-llm-network-retry")


def describe_conflicts(enabled_plugins: Iterable[str]) -> list[str]:
    """Return one warning per conflict. `enabled_plugins` are package names, or paths inside a package."""
    segments = {segment for name in enabled_plugins for segment in name.replace("\\", "/").split("/")}
    return [
        f"{plugin} is also enabled, and may retry the same failures. Disable or remove it; "
        "its config block works in Keepturn's row."
        for plugin in CONFLICTING_PLUGINS
        if plugin in segments
    ]
