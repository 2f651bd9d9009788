import pytest

from keepturn.errors import SettingsError
from keepturn.wire.http import ResponseHead
from tests.support.exchange_harness import ExchangeHarness, build_request


@pytest.mark.parametrize(
    ("fallback", "message"),
    [({"provider": "p", "model": "m"}, "only DSH"), ({"keyEnv": "UNSET"}, "UNSET does not hold a key")],
)
def test_invalid_fallback_raises_settings_error_at_construction(fallback, message):
    with pytest.raises(SettingsError, match=message):
        ExchangeHarness(fallbacks=[fallback])


@pytest.mark.parametrize("scope", [{"models": ["other"]}, {"providers": ["other.test"]}])
def test_request_outside_the_configured_scope_is_passed_through(scope):
    result = ExchangeHarness(**scope).run_exchange(build_request("chat"), [ResponseHead(503, []), b"busy"])
    assert (result.head, result.data, result.events) == (ResponseHead(503, []), b"busy", [])
