"""Locate DSH's directories and run its command."""

import json
import os
import shutil
import subprocess
from difflib import get_close_matches
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from keepturn.errors import KeepturnError

INSTALL_HINT = "pip install deepseek-harness-sdk==0.2.1rc2"
_BUILTIN_PROFILES = ("web", "desktop", "headless", "sdk", "sdk-minimal", "acp")


def get_dsh_home() -> Path:
    return Path(os.environ.get("DSH_HOME", "").strip() or "~/.dsh").expanduser().resolve()


def get_profile_directory(dsh_home: Path, name: str) -> Path:
    if name in ("", ".", "..", "node_modules") or any(separator in name for separator in "/\\:"):
        raise KeepturnError(f"{name!r} is not a profile name; use one such as web, headless or sdk")
    return dsh_home / "profiles" / name


def describe_missing_profile(directory: Path) -> str:
    existing_names = {manifest.parent.name for manifest in directory.parent.glob("*/package.json")}
    matches = get_close_matches(
        directory.name.lower(), {*existing_names, *_BUILTIN_PROFILES} - {directory.name}, n=1
    )
    hint = f"; did you mean {matches[0]}?" if matches and directory.name not in _BUILTIN_PROFILES else "."
    return f"there is no profile {directory.name} in {directory.parent}{hint}"


def read_manifest(path: Path) -> dict[str, Any]:
    """Parse a profile's package.json, adding empty `dependencies` and `dsh.profile.bundles` if missing."""
    try:
        manifest: dict[str, Any] = json.loads(path.read_text(encoding="utf-8-sig"))
        bundles = manifest.setdefault("dsh", {}).setdefault("profile", {}).setdefault("bundles", [])
        if not (isinstance(bundles, list) and isinstance(manifest.setdefault("dependencies", {}), dict)):
            raise ValueError("dsh.profile.bundles must be a list, and dependencies must be an object")
    except (OSError, ValueError, AttributeError) as error:
        raise KeepturnError(f"cannot read {path}: {error}") from error
    return manifest


def find_dsh_command() -> list[str] | None:
    """Return the command of the DSH that the Python SDK bundles, or else of `dsh` on PATH."""
    if find_spec("deepseek_harness_runtime"):
        from deepseek_harness_runtime import resolve_bundled_launch_args

        return list(resolve_bundled_launch_args())
    program = shutil.which("dsh")
    return [program] if program else None


def run_dsh(dsh_home: Path, *arguments: str) -> subprocess.CompletedProcess[str]:
    if (command := find_dsh_command()) is None:
        raise KeepturnError(f"dsh is not on PATH. Start DSH once with this profile, or run: {INSTALL_HINT}")
    return subprocess.run(
        [*command, *arguments],
        env={**os.environ, "DSH_HOME": str(dsh_home), "DSH_TELEMETRY_DISABLED": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
