"""Fixtures for tests that run the real DSH. Import them in a `conftest.py`."""

from contextlib import ExitStack, closing
from functools import cache

import pytest

from keepturn.lab import Lab
from tests.support.dsh_harness import ADAPTERS, FAST_BACKOFF, DshHost, LogValidator


@pytest.fixture(scope="session")
def log_validator(tmp_path_factory):
    with closing(LogValidator(tmp_path_factory.mktemp("validator"))) as validator:
        yield validator


@pytest.fixture(scope="session")
def shared_lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(shared_lab):
    shared_lab.load([])
    return shared_lab


@pytest.fixture(scope="session")
def get_shared_host(tmp_path_factory, shared_lab, log_validator):
    """A function that returns the shared host for an adapter, with default settings or shorter backoff."""
    with ExitStack() as stack:

        @cache
        def start_dsh_host(adapter, *, fast_backoff=False):
            directory, settings = tmp_path_factory.mktemp("host"), FAST_BACKOFF if fast_backoff else {}
            dsh_host = DshHost(
                directory, shared_lab.url, settings, adapter=adapter, log_validator=log_validator
            )
            return stack.enter_context(closing(dsh_host))

        yield start_dsh_host


@pytest.fixture(params=ADAPTERS)
def host(request, get_shared_host):
    """A shared host with default settings, parametrized by adapter."""
    return get_shared_host(request.param)


@pytest.fixture
def start_host(tmp_path, lab, log_validator):
    """A factory for hosts that belong to one test. All of its hosts share one DSH_HOME."""
    with ExitStack() as hosts:

        def start_dsh_host(settings, url=lab.url, **options):
            return hosts.enter_context(
                closing(DshHost(tmp_path, url, settings, log_validator=log_validator, **options))
            )

        yield start_dsh_host
