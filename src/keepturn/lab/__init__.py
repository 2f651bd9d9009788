"""A real model endpoint on loopback, with scripted faults and a deterministic model.

It shares no code with `keepturn.wire`, so that it can test that package independently.
"""

from keepturn.lab.answer import Answer, ToolCall, prose
from keepturn.lab.request import Request, is_side_request
from keepturn.lab.script import Reply, ScriptError
from keepturn.lab.server import Lab

__all__ = ["Answer", "Lab", "Reply", "Request", "ScriptError", "ToolCall", "is_side_request", "prose"]
