"""Installs the pinned agents, then enters a network namespace in which only loopback is reachable."""

import ctypes
import os
import socket
import struct
import subprocess
import sys
import warnings
from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest

from tests.external.agents.harness import INSTALL_DIRECTORY, PINNED_PACKAGES, AgentWorkspace

_CLONE_NEWNET, _CLONE_NEWUSER = 0x40000000, 0x10000000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 0x1


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    stamp_file = INSTALL_DIRECTORY / "installed"
    if not stamp_file.exists() or stamp_file.read_text().split() != PINNED_PACKAGES:
        INSTALL_DIRECTORY.mkdir(parents=True, exist_ok=True)
        subprocess.run(
            ["npm", "install", "--silent", "--prefix", INSTALL_DIRECTORY, *PINNED_PACKAGES], check=True
        )
        stamp_file.write_text("\n".join(PINNED_PACKAGES))
    if not (sys.platform == "linux" and _enter_loopback_namespace()):
        warnings.warn(
            "network namespaces are unavailable, so the agents can reach the internet", stacklevel=1
        )


def _enter_loopback_namespace():
    import fcntl

    user, group = os.getuid(), os.getgid()
    if ctypes.CDLL(None).unshare(_CLONE_NEWNET | (_CLONE_NEWUSER if user else 0)):
        return False
    if user:
        for name, text in (
            ("setgroups", "deny"),
            ("uid_map", f"{user} {user} 1"),
            ("gid_map", f"{group} {group} 1"),
        ):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return True


@pytest.fixture
def create_workspace(tmp_path):
    """Each call creates an empty home directory, a project directory and a lab."""
    with ExitStack() as stack:
        numbers = count()
        yield lambda *args, **options: AgentWorkspace(stack, tmp_path / str(next(numbers)), *args, **options)
