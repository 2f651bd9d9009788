"""Fixtures for the relay's tests."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from keepturn.engine import settings
from keepturn.lab import Lab
from keepturn.relay.config import Route
from keepturn.relay.server import Relay
from tests.support.relay_harness import EchoServer


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty home and working directory, with the variables that select an endpoint unset."""
    for name in list(os.environ):
        is_agent_variable = name.startswith(
            ("KEEPTURN_", "ANTHROPIC_", "CLAUDE_", "CODEX_", "OPENAI_", "OPENCODE_", "XDG_")
        )
        if is_agent_variable or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    home, project = tmp_path / "home", tmp_path / "project"
    home.mkdir()
    project.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    monkeypatch.setenv("KEEPTURN_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.chdir(project)
    return home


@pytest.fixture
def lab():
    with Lab() as lab:
        yield lab


@pytest.fixture
def start_relay(lab):
    """Starts a relay in front of the lab. Keywords are settings. `relay.events` collects its events."""
    with ExitStack() as stack:

        def start_relay(upstream=None, *, token=None, limits=None, origins=(), **overrides):
            events = []
            route = Route("", upstream or lab.url, settings.load_settings(overrides, {}))
            relay = stack.enter_context(
                Relay([route], token=token, limits=limits, allowed_origins=origins, on_event=events.append)
            )
            stack.callback(relay.stop_serving, immediately=True)
            relay.events = events
            return relay

        yield start_relay


@pytest.fixture
def spawn_cli():
    """Starts `keepturn ARGUMENTS` in a new process session."""
    with ExitStack() as stack:

        def spawn_cli(*arguments, **options):
            options = {
                "stdout": subprocess.PIPE,
                "stderr": subprocess.PIPE,
                "start_new_session": True,
            } | options
            process = stack.enter_context(
                subprocess.Popen([sys.executable, "-m", "keepturn", *arguments], **options)
            )
            stack.callback(process.kill)
            return process

        yield spawn_cli


@pytest.fixture
def echo():
    with EchoServer() as echo:
        yield echo
