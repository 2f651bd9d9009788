from tests.support.dsh_fixtures import get_shared_host, host, lab, log_validator, shared_lab, start_host
from tests.support.integrations import run_turn
from tests.support.scenarios import check_batch, run_scenario
from tests.support.wire_fixtures import connect_client, open_client

__all__ = [
    "check_batch",
    "connect_client",
    "get_shared_host",
    "host",
    "lab",
    "log_validator",
    "open_client",
    "run_scenario",
    "run_turn",
    "shared_lab",
    "start_host",
]
