"""Determines from the session log whether a failover is in effect, and which model to return to."""

from collections.abc import Sequence

from keepturn.dsh.turns.messages import RouteChange, RouteConfig


def format_route(config: RouteConfig) -> str:
    return f"{config['provider']}/{config['model']}"


def find_primary(history: Sequence[RouteChange], proposed: RouteConfig) -> RouteConfig | None:
    """Only the log decides, so a session also returns from a fallback that is no longer in the settings."""
    primary: RouteConfig | None = None
    fallbacks: set[str] = set()
    has_selection = False
    for change in history:
        if change.type == "failover":
            primary = change.primary
            fallbacks = (fallbacks | {change.to}) - {format_route(primary)}
        elif change.type == "selection":
            has_selection = True  # as in the host, it takes effect at the next step
        elif change.type == "step" and has_selection:
            fallbacks, has_selection = set(), False
        elif change.type == "request" and change.to not in fallbacks:
            fallbacks = set()
    return primary if format_route(proposed) in fallbacks else None
