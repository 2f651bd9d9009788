"""Read Keepturn's configuration from the files of a DSH profile, without starting DSH."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from keepturn.dsh.installation import host
from keepturn.dsh.installation.installer import PLUGIN_NAME
from keepturn.dsh.installation.patch_errors import PatchError, PatchRow, find_patch_errors
from keepturn.errors import KeepturnError

PATCH_FILE = "cordis.patch.yml"
HOST_RETRY_ROW_ID = "llm-retry"


class ProfileConfig(Struct, frozen=True):
    is_installed: bool
    is_disabled: bool
    config: dict[str, Any]
    enabled_plugins: list[str]
    """Package names or paths."""
    patch_errors: list[PatchError]
    host_retry_disabled_in: Path | None
    """The patch file that disables DSH's built-in retry plugin, if any."""

    @property
    def settings(self) -> dict[str, Any]:
        """`config`. Raises `KeepturnError` if DSH ignores part of what the user configured."""
        for patch_error in self.patch_errors:
            raise KeepturnError(f"{patch_error.message}; {patch_error.remedy}")
        return self.config


class _PatchLoader(yaml.SafeLoader):
    pass


# Only the host can evaluate `!!js` expressions, so they are parsed as None.
_PatchLoader.add_constructor("tag:yaml.org,2002:js", lambda loader, node: None)


def read_profile(directory: Path) -> ProfileConfig:
    if not directory.exists():
        raise KeepturnError(host.describe_missing_profile(directory))
    bundles = host.read_manifest(directory / "package.json")["dsh"]["profile"]["bundles"]
    rows: dict[str, PatchRow] = {}
    for bundle in bundles:
        bundle_rows = [row for row, _ in _read_rows(directory / "node_modules" / str(bundle) / PATCH_FILE)]
        rows |= {str(row.get("id")): row for row in bundle_rows or [{"id": bundle, "name": bundle}]}
    patch_errors, host_retry_disabled_in = [], None
    for path in (directory / PATCH_FILE, directory.parent.parent / PATCH_FILE):
        for row, is_inserted in _read_rows(path):
            row_errors = () if is_inserted else find_patch_errors(row, rows)
            patch_errors += [
                PatchError(f"in {path}, {patch_error.message}", patch_error.remedy)
                for patch_error in row_errors
            ]
            rows.setdefault(str(row.get("id")), {}).update(row)
            if row.get("id") == HOST_RETRY_ROW_ID and "disabled" in row:
                host_retry_disabled_in = path if row["disabled"] else None
    keepturn_row = rows.get(PLUGIN_NAME, {})
    config = keepturn_row.get("config") or {}
    if not isinstance(config, dict):
        raise KeepturnError(
            f"in {directory / PATCH_FILE}, Keepturn's config must be a mapping of keys and values"
        )
    enabled_plugins = [str(row["name"]) for row in rows.values() if "name" in row and not row.get("disabled")]
    return ProfileConfig(
        PLUGIN_NAME in bundles,
        bool(keepturn_row.get("disabled")),
        config,
        enabled_plugins,
        patch_errors,
        host_retry_disabled_in,
    )


def _read_rows(path: Path) -> Iterator[tuple[PatchRow, bool]]:
    """Yield each row, and whether it is inserted rather than merged into an existing row."""
    try:
        entries = yaml.load(path.read_bytes(), _PatchLoader) if path.exists() else None
        for entry in entries or []:
            yield from ((dict(row), "insert" in entry) for row in entry.get("insert") or [entry])
    except (OSError, yaml.YAMLError, RecursionError) as error:
        raise KeepturnError(f"cannot read {path}: {' '.join(str(error).split())}") from error
    except (AttributeError, TypeError, ValueError) as error:
        raise KeepturnError(f"{path} must be a YAML list of rows, each beginning with '- id:'") from error
