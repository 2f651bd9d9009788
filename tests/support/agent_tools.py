"""The argument names and types of the file and shell tools of DSH, Claude Code and Codex."""

_STRING, _NUMBER, _BOOLEAN = {"type": "string"}, {"type": "number"}, {"type": "boolean"}


def build_schema(required, optional=(), *, closed=False):
    schema = {"type": "object", "properties": required | dict(optional), "required": list(required)}
    return schema | {"additionalProperties": False} if closed else schema


def _build_array(items):
    return {"type": "array", "items": items}


_FILE = {"file_path": _STRING, "content": _STRING}
_EDIT = {"file_path": _STRING, "old_string": _STRING, "new_string": _STRING}
_SANDBOX = {"sandbox_permissions": _STRING, "justification": _STRING}
_TODO = {"content": _STRING, "status": {"enum": ["pending", "in_progress", "completed"]}}

SCHEMAS = {
    # DSH 0.2.1-rc.2
    "write": build_schema(_FILE, _SANDBOX),
    "edit": build_schema(_EDIT, {"replace_all": _BOOLEAN} | _SANDBOX),
    "bash": build_schema(
        {"description": _STRING, "command": _STRING},
        {"timeoutMs": _NUMBER, "workdir": _STRING, "run_in_background": _BOOLEAN} | _SANDBOX,
    ),
    "todo_write": build_schema({"todos": _build_array(build_schema(_TODO, closed=True))}),
    # Claude Code 2.1.358
    "Write": build_schema(_FILE, closed=True),
    "Edit": build_schema(_EDIT, {"replace_all": _BOOLEAN}, closed=True),
    "Bash": build_schema({"command": _STRING}, {"timeout": _NUMBER, "description": _STRING}, closed=True),
    # Codex 0.177.4, which also has the free-form `apply_patch`
    "exec_command": build_schema(
        {"cmd": _STRING}, {"workdir": _STRING, "yield_time_ms": _NUMBER} | _SANDBOX, closed=True
    ),
    # Shapes that other agents and MCP servers use
    "multi_edit": build_schema(
        {"path": _STRING, "edits": _build_array(build_schema({"oldText": _STRING, "newText": _STRING}))}
    ),
    "save_file": build_schema({"content": _STRING, "path": _STRING, "line_count": _NUMBER}),
    "send_email": build_schema({"recipients": _build_array(_STRING), "recipient_count": _NUMBER}),
    "insert_rows": build_schema({"table": _STRING, "rows": _build_array({"type": "array"})}),
    "delete_records": build_schema({"ids": _build_array(_NUMBER)}),
}
