import pytest

from keepturn.lab import Lab


@pytest.fixture
def lab():
    with Lab(strict=True) as lab:
        yield lab


@pytest.fixture
def fallback_lab():
    with Lab(strict=True) as lab:
        yield lab


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def is_async(request):
    return request.param
