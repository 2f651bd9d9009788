"""The real `dsh web`, with the plugin installed by `keepturn dsh install`, and a Chromium tab."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing, suppress

import psutil
from playwright.sync_api import TimeoutError as PlaywrightTimeoutError
from playwright.sync_api import expect

from keepturn.dsh.installation import host
from keepturn.lab import Answer
from tests.support.crash_fixture import kill_process
from tests.support.dsh_harness import DshHost, build_control_plugin_row
from tests.support.session_logs import copy_session, read_event_data
from tests.support.waiting import wait_until

# The SDK's wheel lacks a package that the web UI imports. This resolves it to a nested copy.
WHEEL_WORKAROUND_PATCH = """
- id: workspace-controller
  config: {documentsDirectory: %s}
  disabled: !!js |
    (globalThis.pickerHook ??= process.getBuiltinModule('node:module').registerHooks({
      resolve: (id, context, next) => next(id, id !== '@deepseek-ai/dsh-host-directory-picker' ? context : {
        ...context,
        parentURL: 'file:///snapshot/node/node_modules/@deepseek-ai/dsh/node_modules/'
          + '@deepseek-ai/dsh-host-directory-picker-native/lib/index.js',
      }),
    }), false)
"""
SKIP_WELCOME_ROW = {"id": "ui-settings-general", "config": {"welcomeNoticeVersion": "2026-09-28.1"}}
CONTEXT_OPTIONS = {"locale": "en-US", "viewport": {"width": 1100, "height": 720}, "reduced_motion": "reduce"}


class DshWebServer:
    call_action, take_deployments, find_sidecar = (
        DshHost.call_action,
        DshHost.take_deployments,
        DshHost.find_sidecar,
    )

    def __init__(self, directory, url, rows=()):
        self.directory, self.home = directory, directory / "home"
        self.profile = self.home / "profiles" / "web"
        self.env = {
            **os.environ,
            "PATH": os.defpath,  # only the recorded interpreter can then start the sidecar
            "HOME": str(directory),
            "DSH_HOME": str(self.home),
            "DEEPSEEK_BASE_URL": url,
            "DEEPSEEK_API_KEY": "sk-secret-of-the-test",
        }
        (directory / "work").mkdir(parents=True, exist_ok=True)
        rows = [
            SKIP_WELCOME_ROW,
            build_control_plugin_row(directory),
            *rows,
        ]
        yaml_rows = "".join(f"- {json.dumps(row)}\n" for row in rows)
        (directory / "web.yml").write_text(WHEEL_WORKAROUND_PATCH % json.dumps(str(directory)) + yaml_rows)
        install = [sys.executable, "-m", "keepturn", "dsh", "install", "--profile", "web"]
        subprocess.run(install, env=self.env, check=True, capture_output=True)
        self.process = None

    def write_settings(self, settings):
        """Write `settings` to the profile's patch file, as a manual edit would."""
        (self.profile / "cordis.patch.yml").write_text(json.dumps([{"id": "keepturn", "config": settings}]))

    def start_server(self, port=0):
        (self.directory / "port").unlink(missing_ok=True)
        log_path = self.directory / "web.log"
        options = [
            "--profile",
            "web",
            "--patch",
            self.directory / "web.yml",
            "--no-open",
            "--port",
            str(port),
        ]
        with log_path.open("w") as log:
            self.process = psutil.Popen(
                [*host.find_dsh_command(), *options],
                env=self.env,
                cwd=self.directory / "work",
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.url = wait_until(lambda: re.search(r"dsh web: (http\S+)\s", log_path.read_text()), 120)[1]
        return self

    def close(self):
        if self.process and self.process.poll() is None:
            kill_process(self.process)

    def restart_server(self):
        self.close()
        return self.start_server()


def wait_for_turn_ends(web, session, turn_count):
    """Wait until `turn_count` turns have ended, and return the end reason of each turn."""
    wait_until(lambda: len(read_event_data(web.home, session, "turn/end")) >= turn_count)
    return [end["reason"]["kind"] for end in read_event_data(web.home, session, "turn/end")]


class BrowserTab:
    def __init__(self, browser, web, **options):
        self.context = browser.new_context(**CONTEXT_OPTIONS | options)
        # With only a loopback interface, the page would report that it is offline.
        self.context.add_init_script("Object.defineProperty(navigator, 'onLine', {get: () => true})")
        self.page = self.context.new_page()
        self.page.set_default_timeout(60_000)
        self.web, self.script_errors, self.opened_sessions = web, [], set()
        self.page.on("pageerror", lambda error: self.script_errors.append(error.stack))
        self.page.on(
            "console",
            lambda message: "slot entry crashed" in message.text and self.script_errors.append(message.text),
        )
        self.page.goto(web.url, timeout=180_000)
        self.banner = self.page.locator(".keepturn-banner")
        self.notice = self.page.locator(".keepturn-notice")
        self.list_button = self.page.locator(".keepturn-list-button")
        self.composer = self.page.locator("[contenteditable=true][role=textbox]")

    def find_row(self, session):
        row = self.page.locator(f'[data-row-key="session:{session}"]')
        show_more = self.page.get_by_role("button", name=re.compile(r"Show \d+ more|展开其余"))
        while row.or_(show_more).first.wait_for() or not row.count():
            show_more.click()
        return row

    def open_session(self, session):
        def click_row():  # the row may be collapsed again while the list is loading
            with suppress(PlaywrightTimeoutError):
                self.find_row(session).click(timeout=3000)
                return True

        wait_until(click_row)
        self.opened_sessions.add(session)

    def find_list_item(self, session):
        """Open the list of interrupted sessions if necessary, and return the item for `session`."""
        if not self.page.locator(".keepturn-list").count():
            self.list_button.press("Enter")
        self.opened_sessions.add(session)
        return self.page.locator(f'.keepturn-list [data-session="{session}"]')

    def send_message(self, text):
        self.composer.fill(text)
        self.composer.press("Enter")

    def click_stop(self):
        self.page.get_by_role("button", name="Stop generating").click()

    def scan_crashes(self):
        """Run a new scan to completion, and return the crashes by session id."""
        self.call_route("crashes", rescan=True)
        wait_until(lambda: not self.call_route("crashes")["value"]["scanning"])
        return self.call_route("crashes")["value"]["crashes"]

    def call_route(self, operation, **payload):
        """Call a route of `web.js` as the browser client does."""
        url = f"{self.page.url.split('?')[0].split('#')[0].rstrip('/')}/api/keepturn/{operation}"
        return self.page.request.post(url, data={"rpcId": "test", "payload": payload}).json()["result"]


def create_sessions(directory, lab, names):
    """Copy the one-turn session "first" to each of `names`, for `send_prompt`. Return the DSH home."""
    lab.load([], Answer("Hello."))
    with closing(DshHost(directory, lab.url, None)) as host:
        host.call_action("flush", session=host.harness.run("Hi.", session_id="first").session_id)
    for name in names:
        copy_session(host.home, "first", name)
    return host.home


def send_prompt(tab, session):
    tab.open_session(session)
    expect(tab.page.get_by_text("Hello.", exact=True)).to_be_visible()
    tab.send_message("Go on.")


def expand_last_turn(tab):
    """The host collapses the rows of a finished turn."""
    tab.page.get_by_role("button", name="Completed").last.click()


def assert_shown_once(tab, text):
    normalized_text = " ".join(text.split())
    wait_until(lambda: " ".join(tab.page.locator("body").inner_text().split()).count(normalized_text) == 1)
    assert " ".join(tab.page.locator("body").inner_text().split()).count(normalized_text[:40]) == 1
