"""Installs and starts Keepturn's relay and the peer gateways, each with its best settings."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks.measure import list_process_tree

INSTALL_DIRECTORY = Path(__file__).resolve().parents[1] / ".scratch" / "bench"
LITELLM = "litellm[proxy]==1.116.0"
PORTKEY = ("@portkey-ai/gateway@1.15.2", "@hono/node-server@1.13.8")
"""With @hono/node-server 2.2.0, Portkey answers a streamed request with HTTP 500."""
KEY = "sk-key-of-the-benchmark"
RETRIES = 10
FALLBACK_COUNT = 20
"""LiteLLM continues a truncated answer on a fallback, and uses each fallback only once."""

NGINX_CONFIG = """
daemon off; master_process off; user root; pid nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
  access_log off; client_body_buffer_size 1m; keepalive_requests 1000000;
  client_body_temp_path t; proxy_temp_path t; fastcgi_temp_path t; uwsgi_temp_path t; scgi_temp_path t;
  upstream lab {{ server {upstream}; keepalive 128; keepalive_requests 1000000; }}
  server {{
    listen 127.0.0.1:{port} backlog=2048;
    location / {{
      proxy_pass http://lab; proxy_http_version 1.1; proxy_set_header connection ""; proxy_buffering off;
    }}
  }}
}}
"""


@dataclass
class GatewayServer:
    url: str
    process: psutil.Process | None = None
    headers: dict = field(default_factory=dict)


def require_programs(*programs):
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
            sys.exit(f"bench: {program} was not found on PATH; the benchmarks require Linux")


def install_peers():
    require_programs("nginx", "node", "npm")
    stamp_file, requirements = INSTALL_DIRECTORY / "installed", " ".join([LITELLM, *PORTKEY])
    if stamp_file.exists() and stamp_file.read_text() == requirements:
        return
    print(f"bench: installing {requirements}", file=sys.stderr)
    INSTALL_DIRECTORY.mkdir(parents=True, exist_ok=True)
    # The excluded package is optional, and under a commercial licence.
    (INSTALL_DIRECTORY / "excludes.txt").write_text("litellm-enterprise")
    uv = [sys.executable, "-m", "uv", "--quiet"]
    pip = ["pip", "install", "--compile-bytecode", "--excludes", "excludes.txt"]
    for command in (
        [*uv, "venv", "--allow-existing", "--python", sys.executable, "litellm"],
        [*uv, *pip, "--python", INSTALL_DIRECTORY / "litellm", LITELLM],
        ["npm", "install", "--silent", "--ignore-scripts", "--prefix", "portkey", *PORTKEY],
    ):
        subprocess.run(command, cwd=INSTALL_DIRECTORY, check=True)
    stamp_file.write_text(requirements)


def configure_relay(directory, port, upstream):
    return [sys.executable, "-m", "keepturn", "serve", "--port", port, "--upstream", upstream], {}, {}


def configure_nginx(directory, port, upstream):
    (directory / "nginx.conf").write_text(
        NGINX_CONFIG.format(port=port, upstream=upstream.removeprefix("http://"))
    )
    return ["nginx", "-e", "stderr", "-p", directory, "-c", "nginx.conf"], {}, {}


def configure_portkey(directory, port, upstream):
    script = INSTALL_DIRECTORY / "portkey/node_modules/@portkey-ai/gateway/build/start-server.js"
    statuses = [401, 402, 404, 408, 429, 500, 502, 503, 504]
    retry = {"attempts": 5, "on_status_codes": statuses, "use_retry_after_header": True}  # 5 is its maximum
    config = {"provider": "openai", "api_key": "none", "custom_host": f"{upstream}/v1", "retry": retry}
    headers = {"x-portkey-config": json.dumps(config)}
    return ["node", script, f"--port={port}", "--headless"], {"NODE_ENV": "production"}, headers


def configure_litellm(directory, port, upstream, fallback_count=FALLBACK_COUNT):
    names = ["lab", *(f"fallback-{number}" for number in range(fallback_count))]
    deployment = {
        "litellm_params": {"model": "openai/lab", "api_base": f"{upstream}/v1", "api_key": "none"},
        "model_info": {"supports_assistant_prefill": True},
    }
    errors = ("AuthenticationError", "NotFoundError", "Default")
    router = {
        "enable_mid_stream_fallback_continuation": True,
        "fallbacks": [{name: names[index + 1 :]} for index, name in enumerate(names[:-1])],
        "max_fallbacks": fallback_count,
        "num_retries": RETRIES,
        "retry_policy": {f"{error}Retries": RETRIES for error in errors},
        "disable_cooldowns": True,
    }
    config = {
        "model_list": [{"model_name": name, **deployment} for name in names],
        "router_settings": router if fallback_count else {},
    }
    (directory / "litellm.yaml").write_text(json.dumps(config))
    remote_resources = (
        "MODEL_COST_MAP",
        "ANTHROPIC_BETA_HEADERS",
        "AUTOROUTER_PRESETS",
        "BLOG_POSTS",
        "POLICY_TEMPLATES",
    )
    env = {f"LITELLM_LOCAL_{name}": "True" for name in remote_resources}
    env |= {"LITELLM_MODE": "PRODUCTION", "LITELLM_LOG": "ERROR", "LITELLM_MASTER_KEY": KEY}
    program = INSTALL_DIRECTORY / "litellm/bin/litellm"
    return [program, "--config", "litellm.yaml", "--host", "127.0.0.1", "--port", port], env, {}


def configure_plain_litellm(directory, port, upstream):
    """Omit the recovery settings, which add 10% CPU time to a healthy request."""
    return configure_litellm(directory, port, upstream, fallback_count=0)


GATEWAYS = {
    "Keepturn relay": configure_relay,
    "nginx": configure_nginx,
    "Portkey": configure_portkey,
    "LiteLLM": configure_plain_litellm,
}


@contextmanager
def start_server(factory, home, upstream=None):
    """`factory` returns the command, its environment variables, and the headers for its clients."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    directory = home / f"{factory.__name__}-{port}"
    directory.mkdir()
    command, env, headers = factory(directory, port, upstream)
    with (directory / "output").open("w") as output:
        process = psutil.Popen(
            list(map(str, command)),
            cwd=directory,
            env={"PATH": os.environ["PATH"], "HOME": str(directory)} | env,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + 120
        while not _is_listening(port):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"bench: {factory.__name__} did not start:\n{(directory / 'output').read_text()}")
            time.sleep(0.05)
        yield GatewayServer(f"http://127.0.0.1:{port}", process, {"authorization": f"Bearer {KEY}"} | headers)
    finally:
        with suppress(psutil.NoSuchProcess):
            for member in list_process_tree(process):
                member.kill()
        process.wait()


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
