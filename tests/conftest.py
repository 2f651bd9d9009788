import os

import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def isolate_environment(tmp_path_factory):
    """Use a temporary ledger and DSH_HOME, and unset KEEPTURN_PRESET and the proxy variables."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KEEPTURN_STATE_DIR", str(tmp_path_factory.mktemp("state")))
        patch.setenv("DSH_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("DSH_TELEMETRY_DISABLED", "1")
        for name in list(os.environ):
            if name == "KEEPTURN_PRESET" or name.lower().endswith("_proxy"):
                patch.delenv(name)
        yield


@pytest.fixture(params=["chat", "messages", "responses"])
def protocol(request):
    return request.param


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skip: {report.longrepr}"
    return report
