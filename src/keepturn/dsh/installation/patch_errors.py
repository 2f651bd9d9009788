"""Find rows in a patch file whose settings DSH would silently ignore."""

from collections.abc import Iterator, Mapping
from difflib import SequenceMatcher
from typing import Any

from msgspec import Struct

from keepturn.dsh.installation.conflicts import CONFLICTING_PLUGINS
from keepturn.dsh.installation.installer import PLUGIN_NAME

type PatchRow = dict[str, Any]

_ROW_KEYS = ("id", "name", "config", "disabled", "inject", "intercept", "isolate", "group")
_MIN_MISSPELLING_SIMILARITY = 0.75
_CONFLICTING_ROW_IDS = {*CONFLICTING_PLUGINS, *(name.removeprefix("dsh-") for name in CONFLICTING_PLUGINS)}


class PatchError(Struct, frozen=True):
    message: str
    remedy: str


def find_patch_errors(row: PatchRow, earlier_rows: Mapping[str, PatchRow]) -> Iterator[PatchError]:
    """`earlier_rows` maps ids to the rows of earlier layers, limited to those in the profile's files."""
    row_id, id_line = str(row.get("id", "")), f"'- id: {PLUGIN_NAME}'"
    if row_id == PLUGIN_NAME:
        yield from _check_keepturn_row(row, earlier_rows.get(PLUGIN_NAME, {}))
    elif "name" in earlier_rows.get(row_id, {}):
        return
    elif SequenceMatcher(None, row_id.lower(), PLUGIN_NAME).ratio() >= _MIN_MISSPELLING_SIMILARITY:
        yield PatchError(f"DSH ignores the row {row_id!r}", f"its id must be {PLUGIN_NAME}")
    elif not row_id and (PLUGIN_NAME in row or row.get("name") == PLUGIN_NAME):
        yield PatchError("DSH ignores a row that has no id", f"begin it with {id_line}")
    elif row_id in _CONFLICTING_ROW_IDS and row.get("config"):
        yield PatchError(f"no plugin reads the settings under '- id: {row_id}'", f"move them under {id_line}")


def _check_keepturn_row(row: PatchRow, earlier_row: PatchRow) -> Iterator[PatchError]:
    if row.get("name", PLUGIN_NAME) != earlier_row.get("name", PLUGIN_NAME):
        yield PatchError(
            f"DSH ignores Keepturn's row, because its name is {row.get('name')!r}", "delete its 'name:' line"
        )
    if misplaced_keys := [str(key) for key in row if key not in _ROW_KEYS]:
        yield PatchError(
            f"DSH ignores {', '.join(misplaced_keys)} in Keepturn's row", "indent settings under 'config:'"
        )
    if "config" in row and earlier_row.get("config"):
        yield PatchError(
            "this config for Keepturn replaces an earlier one entirely", "merge the two into one row"
        )
