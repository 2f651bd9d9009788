from functools import partial

import httpx2
import pytest

from keepturn.lab import Lab
from tests.support.sdk_clients import run_unwrapped_turn


@pytest.fixture(scope="module")
def running_lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def lab(running_lab):
    running_lab.strict = False
    running_lab.load()
    return running_lab


@pytest.fixture(scope="module")
def send_request(running_lab):
    return partial(run_unwrapped_turn, running_lab.url)


@pytest.fixture(scope="module")
def http(running_lab):
    with httpx2.Client(base_url=f"{running_lab.url}/v1", trust_env=False, timeout=60) as client:
        yield client
