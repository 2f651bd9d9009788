from tests.support.dsh_fixtures import get_shared_host, host, lab, log_validator, shared_lab, start_host

__all__ = ["get_shared_host", "host", "lab", "log_validator", "shared_lab", "start_host"]
