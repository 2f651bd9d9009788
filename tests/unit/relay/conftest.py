from tests.support.launcher_fixtures import configure_launch
from tests.support.relay_fixtures import home

__all__ = ["configure_launch", "home"]
