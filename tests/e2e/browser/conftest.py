import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.dsh_fixtures import lab, log_validator, shared_lab
from tests.support.web_harness import BrowserTab

__all__ = ["lab", "log_validator", "shared_lab"]


# Playwright keeps an event loop running on this thread, so it must stop before another module's tests.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium was not found on PATH")
    expect.set_options(timeout=60_000)
    with (
        sync_playwright() as playwright,
        closing(playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])) as instance,
    ):
        yield instance


@pytest.fixture(scope="module")
def tabs(browser):
    """Tabs by (server URL, tab number). Page loads are slow, so tests reuse the tabs of a running server."""
    return {}


@pytest.fixture
def get_tab(browser, tabs, log_validator):
    """A factory for tabs. On teardown, asserts that no script failed and that each opened session reopens."""
    used_tabs = []

    def get_or_open_tab(web, tab_number=1, **options):
        for stale_key in [key for key in tabs if key[0] != web.url]:
            tabs.pop(stale_key).context.close()
        if (web.url, tab_number) not in tabs:
            tabs[web.url, tab_number] = BrowserTab(browser, web, **options)
        used_tabs.append(tabs[web.url, tab_number])
        return used_tabs[-1]

    yield get_or_open_tab
    for tab in used_tabs:
        assert tab.script_errors == []
        while tab.opened_sessions:
            log_validator.reopen_session(tab.web.home, tab.opened_sessions.pop())
