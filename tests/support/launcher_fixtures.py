"""Runs a launcher without starting the command or a relay."""

import json
import os
from pathlib import Path

import pytest

from keepturn.relay import launchers
from keepturn.relay.launchers import claude, codex
from keepturn.relay.launchers.launch import Launch

ORIGIN, TOKEN = "http://127.0.0.1:1", "secret"


@pytest.fixture
def configure_launch(tmp_path, monkeypatch):
    monkeypatch.setattr(claude, "MANAGED_DIRECTORY", tmp_path / "system")
    monkeypatch.setattr(codex, "SYSTEM_DIRECTORY", tmp_path / "system")

    def configure_launch(command, upstream=None, variables=(), has_fallbacks=False, **env):
        program, *arguments = command.split() if isinstance(command, str) else command
        env = {**os.environ, **env}
        launch = Launch(program, arguments, env, ORIGIN, TOKEN, tmp_path, upstream, variables, has_fallbacks)
        launchers.configure_launch(launch)
        launch.upstream_urls = list(launch.upstreams.values())
        return launch

    return configure_launch


def write_file(path, content):
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
