"""`keepturn demo`: write a file through scripted network faults, with and without Keepturn."""

import json
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from keepturn.dsh import patch
from keepturn.dsh.installation import host
from keepturn.engine.events import format_duration
from keepturn.lab import Answer, Lab, ToolCall, prose
from keepturn.ledger import STATE_VARIABLE

SCRIPT = ("503*2", "outage:3", "reset@chars:3000", "end@chars:3000", "reset@chars:3000")
FILE_NAME, FILE_CONTENT = "story.md", prose(1900).replace(". ", ".\n") + "\n"
WRITE_CALL = ToolCall("write", {"file_path": FILE_NAME, "content": FILE_CONTENT})
ANSWER = Answer("Here it comes.", tool_calls=[WRITE_CALL], after_tools="Done.")
PROMPT = f"Write a story to {FILE_NAME}."

_EXACT_FILE = "complete and exact"

type _Cells = dict[str, str | Text]
"""One turn's column of the comparison table, by row label."""
type _LineReporter = Callable[[str], None]
type _TurnRunner = Callable[[str, Path, bool, _LineReporter], str]
"""Takes `url`, `directory`, `use_keepturn` and `report_line`. Returns the error, or "" on success."""


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--no-dsh", action="store_true", help="use the Python transport even if DSH is installed"
    )


def run_command(args: Namespace) -> int:
    console = Console(highlight=False, markup=False)
    in_dsh = not args.no_dsh and find_spec("deepseek_harness") is not None
    run_turn, baseline_name = (_run_dsh_turn, "Stock DSH") if in_dsh else (_run_python_turn, "Plain client")
    subject = "A real DSH turn" if in_dsh else "A request through Keepturn's Python transport"
    console.print(f"{subject} writes a file of {len(FILE_CONTENT) / 1000:.0f} KB.", style="bold")
    console.print("Faults: two 503s, a 3 s outage, and three truncations in the tool call.\n", style="bold")
    start_time = time.monotonic()

    def report_line(line: str) -> None:
        console.print(Text.assemble((f"{time.monotonic() - start_time:5.1f} s  ", "dim"), (line, "yellow")))

    with ThreadPoolExecutor() as pool:
        baseline = pool.submit(_measure_turn, run_turn, False, lambda line: None)
        cells = _measure_turn(run_turn, True, report_line)
    table = Table("", "Keepturn", baseline_name, box=None, padding=(0, 2), pad_edge=False)
    for label, cell in cells.items():
        table.add_row(label, cell, baseline.result()[label])
    console.print("", table)
    if not (in_dsh or args.no_dsh):
        console.print(f"\nTo see this in the real DeepSeek Harness: {host.INSTALL_HINT}", style="dim")
    return 0 if cells[FILE_NAME] == _EXACT_FILE else 1


def _measure_turn(run_turn: _TurnRunner, use_keepturn: bool, report_line: _LineReporter) -> _Cells:
    with (
        Lab(SCRIPT, ANSWER, pace=500) as lab,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
    ):
        error = run_turn(lab.url, Path(directory), use_keepturn, report_line)
        seconds = time.monotonic() - lab.requests[0].time
        file_content = path.read_text() if (path := Path(directory, FILE_NAME)).exists() else None
    billed = [request.billed for request in lab.requests if not request.prompt.tool_rounds]
    lost_characters = sum(billed) - (ANSWER.size if file_content == FILE_CONTENT else 0)
    return {
        "Turn": Text(f"failed: {error}", "red") if error else Text("finished", "green"),
        FILE_NAME: {FILE_CONTENT: _EXACT_FILE, None: "not written"}.get(file_content, "damaged"),
        "Requests": str(len(billed)),
        "Characters billed but lost": f"{lost_characters:,} of {sum(billed):,}",
        "Time": format_duration(seconds),
    }


def _run_dsh_turn(url: str, directory: Path, use_keepturn: bool, report_line: _LineReporter) -> str:
    from deepseek_harness import DeepSeekHarness, Notification

    def report_retry(notification: Notification) -> None:
        event: Any = notification.payload.get("event") or {}
        if event.get("type") == "llm/retry":
            report_line(_describe_retry(event["data"]))

    env = {
        "DSH_TELEMETRY_DISABLED": "1",
        STATE_VARIABLE: str(directory),
        "NO_PROXY": "127.0.0.1",
        "no_proxy": "127.0.0.1",
    }
    patches = (patch(preset="auto"),) if use_keepturn else ()
    with DeepSeekHarness(
        base_url=url,
        api_key="none",
        cwd=str(directory),
        dsh_home=f"{directory}/home",
        env=env,
        patches=patches,
    ) as dsh:
        result = dsh.run(PROMPT, on_notification=report_retry)
    turn_ends: Any = [event["data"] for event in result.events if event["type"] == "turn/end"]
    return str(turn_ends[-1]["reason"].get("error", {}).get("code", ""))


def _describe_retry(retry: dict[str, Any]) -> str:
    failure, record = retry["failure"], retry.get("keepturn", {})
    cause = f"{failure['code']} {failure['status']}" if failure.get("status", 0) >= 300 else failure["code"]
    if record.get("action") == "resume":
        return f"{cause}, resuming now, {record['keptText'] + record['keptArguments']:,} characters kept"
    count = f"{retry['retry']}/{retry.get('maxRetries', '∞')}"
    return f"{cause}, retry {count} in {format_duration(retry['delayMs'] / 1000)}"


def _run_python_turn(url: str, directory: Path, use_keepturn: bool, report_line: _LineReporter) -> str:
    import logging

    import httpx2

    from keepturn.sdk.transport import Transport

    logging.getLogger("keepturn").addHandler(logging.NullHandler())  # `report_line` prints the same events
    transport: httpx2.BaseTransport = httpx2.HTTPTransport()
    if use_keepturn:
        transport = Transport(
            transport, on_event=lambda event: report_line(str(event).partition(": ")[2]), preset="auto"
        )
    body = {"model": "lab", "stream": True, "messages": [{"role": "user", "content": PROMPT}]}
    with httpx2.Client(transport=transport, timeout=60) as client, suppress(httpx2.TransportError):
        response = client.post(f"{url}/v1/chat/completions", json=body)
        if response.is_error:
            return f"HTTP {response.status_code}"
        chunks = (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: {"))
        deltas = (choice["delta"] for chunk in chunks for choice in chunk["choices"])
        fragments = (
            call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", ())
        )
        (directory / FILE_NAME).write_text(json.loads("".join(fragments))["content"])
        return ""
    return "connection lost"
