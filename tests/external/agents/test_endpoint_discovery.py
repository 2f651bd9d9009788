"""Each configuration runs with and without the relay. The request path shows which setting applied."""

import base64
import json
import re
import subprocess
import sys
import time

import pytest

from keepturn.lab import Answer, ToolCall
from tests.external.agents.harness import AGENTS, CLAUDE, CODEX, OPENCODE
from tests.support.relay_harness import EchoServer


def assert_same_endpoint(workspace, expected, *flags):
    for run_flags, script in ((None, "ok"), ((), "reset@10")):
        workspace.lab.load(script, Answer(workspace.agent.answer.text))
        workspace.start_agent(*flags, run_flags=run_flags).wait_for_exit()
        assert {request.path.split("/")[1] for request in workspace.lab.requests} == {expected}, (
            workspace.output
        )
    assert (workspace.exit_code, workspace.read_outcomes()) == (0, ["saved"]), workspace.output


def build_claude_settings(name):
    return {"env": {"ANTHROPIC_BASE_URL": f"URL/{name}"}}


@pytest.mark.parametrize("count", range(1, 6))
def test_claude_endpoint_follows_settings_precedence(create_workspace, count):
    workspace = create_workspace(CLAUDE)
    (workspace.home / CLAUDE.config_file).unlink()
    workspace.env |= {"ANTHROPIC_BASE_URL": f"{workspace.lab.url}/shell", "ANTHROPIC_API_KEY": "none"}
    files = [
        workspace.home / ".claude.json",
        workspace.home / ".claude/settings.json",
        workspace.project / ".claude/settings.json",
        workspace.project / ".claude/settings.local.json",
    ][: count - 1]
    for number, file in enumerate(files, 1):
        workspace.write_file(file, build_claude_settings(number))
    assert_same_endpoint(workspace, str(len(files) or "shell"))


def test_claude_endpoint_follows_the_settings_flag(create_workspace):
    workspace = create_workspace(CLAUDE)
    workspace.write_file(workspace.project / "mine.json", build_claude_settings("flag"))
    assert_same_endpoint(workspace, "flag", "--settings", "mine.json")


def test_codex_endpoint_follows_profile_and_overrides(create_workspace):
    workspace = create_workspace(CODEX)
    workspace.write_file(
        workspace.home / ".codex/work.config.toml", 'model_providers.lab.base_url = "URL/profile"'
    )
    assert_same_endpoint(workspace, "profile", "-p", "work")
    workspace = create_workspace(CODEX)
    assert_same_endpoint(workspace, "flag", "-c", f"model_providers.lab.base_url={workspace.lab.url}/flag")


def write_chatgpt_credentials(workspace):
    claims = {"exp": 2**32, "https://api.openai.com/auth": {"chatgpt_plan_type": "plus"}}
    token = f"e30.{base64.urlsafe_b64encode(json.dumps(claims).encode()).decode().rstrip('=')}.c2ln"
    tokens = {"id_token": token, "access_token": token, "refresh_token": "none", "account_id": "lab"}
    now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    workspace.write_file(workspace.home / ".codex/auth.json", {"tokens": tokens, "last_refresh": now})


def test_codex_builtin_provider_recovers_over_http_with_zstd(create_workspace):
    workspace = create_workspace(CODEX, "reset@10")
    workspace.lab.answer = Answer(CODEX.answer.text)
    config = 'model = "lab"\nopenai_base_url = "URL/v1"\nchatgpt_base_url = "URL/account"'
    workspace.write_file(workspace.home / CODEX.config_file, config)
    write_chatgpt_credentials(workspace)
    workspace.start_agent().wait_for_exit()
    assert (workspace.exit_code, workspace.read_outcomes()) == (0, ["saved"]), workspace.output
    assert CODEX.answer.text in workspace.output


@pytest.mark.parametrize(("provider", "project"), [("lab", "proj_1"), ("openai", "proj_1"), ("openai", "")])
def test_codex_sends_the_relay_token_in_a_header_when_a_fallback_has_a_key(
    create_workspace, provider, project
):
    workspace = create_workspace(CODEX, "reset@10")
    inspect_call = ToolCall(
        "exec_command", {"cmd": 'ps -eww -o args > seen; printf "$OPENAI_PROJECT" > project'}
    )
    workspace.lab.answer = Answer(CODEX.answer.text, tool_calls=(inspect_call,), after_tools="Done.")
    workspace.env |= {"FALLBACK_KEY": "fallback-key", "OPENAI_PROJECT": project}
    workspace.write_file(workspace.home / ".codex/auth.json", {"OPENAI_API_KEY": "none"})
    flags = ["-c", f"model_provider={provider}", "-c", f"openai_base_url={workspace.lab.url}/v1"]
    workspace.start_agent(*flags, run_flags=("--fallback", "keyEnv=FALLBACK_KEY")).wait_for_exit()

    assert (workspace.exit_code, workspace.read_outcomes()) == (0, ["saved"]), workspace.output
    assert "Reconnecting" not in workspace.output
    assert re.search(r"base_url=http://[\d.:]+/0/", (workspace.project / "seen").read_text())
    assert (workspace.project / "project").read_text() == project
    project_headers = {request.headers.get("openai-project", "") for request in workspace.lab.requests}
    assert project_headers == {project if provider == "openai" else ""}


def run_discovery(workspace):
    command = [sys.executable, "-m", "keepturn", "run", "--dry-run", "--", workspace.agent.name]
    process = subprocess.run(
        command, env=workspace.env, cwd=workspace.project, capture_output=True, text=True
    )
    return process.stdout + process.stderr


def test_codex_default_endpoint_depends_on_its_credentials(create_workspace):
    workspace = create_workspace(CODEX)
    workspace.write_file(workspace.home / CODEX.config_file, 'chatgpt_base_url = "URL/account"')
    assert "not signed in" in run_discovery(workspace)
    workspace.write_file(workspace.home / ".codex/auth.json", {"OPENAI_API_KEY": "none"})
    assert run_discovery(workspace).startswith("https://api.openai.com/v1 ")
    write_chatgpt_credentials(workspace)
    # The lab has no account endpoint that names the workspace's backend.
    assert "--upstream" in run_discovery(workspace)
    with EchoServer() as accounts:
        workspace.write_file(workspace.home / CODEX.config_file, f'chatgpt_base_url = "{accounts.url}"')
        for region, expected in (
            ("NO_CONSTRAINT", "https://chatgpt.com/backend-api/codex "),
            ("us", "region"),
        ):
            account = {"workspace_backend_origin": "https://chatgpt.com", "account_routing_override": region}
            accounts.chunks = [json.dumps({"accounts": [{"id": "lab", **account}]}).encode()]
            assert expected in run_discovery(workspace)


def test_opencode_endpoint_is_read_from_jsonc_with_variables(create_workspace):
    workspace = create_workspace(OPENCODE)
    workspace.env["LAB"] = workspace.lab.url
    config = '// mine\n{"provider": {"lab": {"options": {"baseURL": "{env:LAB}/project"},}}}'
    workspace.write_file(workspace.project / "opencode.jsonc", config)
    assert_same_endpoint(workspace, "project")


@pytest.mark.parametrize(("provider", "model"), [("anthropic", "claude-fable-5"), ("openai", "gpt-5")])
def test_opencode_builtin_provider_endpoint_is_read_from_the_environment(create_workspace, provider, model):
    workspace = create_workspace(OPENCODE)
    workspace.lab.strict = False
    workspace.env[f"{provider.upper()}_BASE_URL"] = f"{workspace.lab.url}/shell"
    workspace.env[f"{provider.upper()}_API_KEY"] = "none"
    assert_same_endpoint(workspace, "shell", "-m", f"{provider}/{model}")


def test_opencode_endpoint_follows_the_selected_model(create_workspace):
    workspace = create_workspace(OPENCODE)
    models = {name: {"provider": {"api": f"URL/{name}"}} for name in ("one", "two")}
    workspace.write_file(workspace.home / OPENCODE.config_file, {"provider": {"lab": {"models": models}}})
    assert_same_endpoint(workspace, "two", "-m", "lab/two")


@pytest.mark.parametrize("agent", AGENTS, ids=str)
def test_requests_to_the_relay_bypass_http_proxy(create_workspace, agent):
    workspace, proxy = create_workspace(agent, "reset@100"), create_workspace(agent).lab
    workspace.env |= dict.fromkeys(("HTTP_PROXY", "http_proxy"), proxy.url)
    workspace.start_agent().wait_for_exit()
    assert (workspace.exit_code, workspace.read_outcomes(), proxy.requests) == (0, ["saved"], []), (
        workspace.output
    )
