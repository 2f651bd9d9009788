import json
import os
import sys
from pathlib import Path

import pytest

from keepturn.errors import KeepturnError
from tests.support.launcher_fixtures import write_file


@pytest.mark.skipif(os.name == "nt", reason="the mock Codex is a POSIX script")
@pytest.mark.parametrize(
    ("result", "expected"),
    [
        ({"account": {"type": "apiKey"}}, "https://api.openai.com/v1"),
        ({"account": {"type": "chatgpt"}}, "https://chatgpt.com/backend-api/codex"),
        ({"account": {"type": "chatgpt"}, "workspaceRouting": {"accountRoutingOverride": "us"}}, "region"),
        ({"account": None}, "not signed in.*--upstream"),
        (None, "did not return the account.*--upstream"),
    ],
)
def test_codex_default_endpoint_depends_on_the_account_type(configure_launch, result, expected):
    reply = json.dumps({"id": 1, "result": result} if result else {"id": 1, "error": {}})
    write_file("codex", f"#!{sys.executable}\nimport sys\nprint({reply!r}, flush=True)\nsys.stdin.read()")
    Path("codex").chmod(0o700)
    if expected.startswith("https:"):
        assert configure_launch("./codex").upstream_urls == [expected]
    else:
        with pytest.raises(KeepturnError, match=expected):
            configure_launch("./codex")
