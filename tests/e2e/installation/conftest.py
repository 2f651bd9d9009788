from tests.support.dsh_fixtures import lab, log_validator, shared_lab, start_host

__all__ = ["lab", "log_validator", "shared_lab", "start_host"]
