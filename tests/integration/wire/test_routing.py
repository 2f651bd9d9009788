import pytest

from keepturn.wire.http import ResponseHead
from tests.support.exchange_harness import ExchangeHarness, build_request, capture_response


@pytest.mark.parametrize("name", ["primary.test", "work"])
def test_providers_setting_matches_the_host_or_the_route_name(name):
    harness = ExchangeHarness(name="work", providers=[name], models=["lab"])
    assert harness.run_exchange(
        build_request("chat"), ResponseHead(503, []), capture_response("chat")
    ).end.is_recovered
