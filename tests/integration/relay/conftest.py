from tests.support.launcher_fixtures import configure_launch
from tests.support.relay_fixtures import echo, home, lab, spawn_cli, start_relay

__all__ = ["configure_launch", "echo", "home", "lab", "spawn_cli", "start_relay"]
