"""The launcher for any other command. It sets the base URL variables that the SDKs read."""

from collections.abc import Mapping

from keepturn.errors import KeepturnError
from keepturn.relay.launchers.launch import Launch, UnknownEndpointError

_BASE_URLS = {
    "OPENAI": ("OPENAI_BASE_URL", "OPENAI_API_BASE"),
    "ANTHROPIC": ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
    "DEEPSEEK": ("DEEPSEEK_BASE_URL", "DEEPSEEK_API_BASE"),
}


def configure_launch(launch: Launch) -> None:
    if launch.upstream:
        names = launch.variables or _select_provider_variables(launch.env)
        launch.env |= dict.fromkeys(names, launch.relay_upstream("--upstream", launch.upstream))
        return
    # No default host: our variable would override a base URL that the command loads from a .env file.
    names = launch.variables or [name for group in _BASE_URLS.values() for name in group]
    relay_urls = {
        name: launch.relay_upstream(name, launch.env[name]) for name in names if launch.env.get(name)
    }
    if not relay_urls:
        raise UnknownEndpointError(
            f"cannot determine which endpoint the command uses: none of {', '.join(names)} is set"
        )
    launch.env |= relay_urls


def _select_provider_variables(env: Mapping[str, str]) -> tuple[str, ...]:
    """Select one provider's variables. Setting all of them would send one provider's key to another."""
    in_use = [
        names
        for provider, names in _BASE_URLS.items()
        if any(env.get(name) for name in (*names, f"{provider}_API_KEY", f"{provider}_AUTH_TOKEN"))
    ]
    if len(in_use) != 1:
        raise KeepturnError(
            "cannot determine which variable should point at --upstream. "
            "Add --variable OPENAI_BASE_URL, --variable ANTHROPIC_BASE_URL, or another that the tool reads."
        )
    return in_use[0]
