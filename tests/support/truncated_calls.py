"""Seeded cases of truncated tool calls, played through an `Exchange` without sockets.

`python -m tests.support.truncated_calls COUNT [FIRST_SEED]` runs many of them and prints the outcomes.
"""

import json
import sys
import sysconfig
import textwrap
from collections import Counter
from dataclasses import dataclass
from functools import cache
from importlib import metadata, resources
from pathlib import Path
from random import Random

from keepturn.lab import ToolCall, call_behaviors
from keepturn.lab.request import Turn, parse_prompt
from tests.support.agent_tools import SCHEMAS
from tests.support.exchange_harness import RESET, ExchangeHarness, build_request, encode_events, parse_events

# `trimmed` is undetectable where no recent line is indented, and has its own tests.
NON_COMPLIANT_BEHAVIORS = sorted({*call_behaviors.CALL_BEHAVIORS, "restart", "reworded"} - {"trimmed"})
SINGLE_STRING_WRITES = ("write", "Write", "apply_patch", "exec_command")
_TOOLS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
_TESTED_TOOLS = (*SCHEMAS.keys() - {"delete_records"}, "apply_patch")


@cache
def load_source_files():
    """Return Python's own modules, and the Markdown descriptions of installed packages."""
    library = Path(sysconfig.get_path("stdlib"))
    texts = [
        path.read_text("utf-8") for path in sorted([*library.glob("[a-z]*.py"), *library.glob("[aeh]*/*.py")])
    ]
    texts += [metadata.distribution(name).read_text("METADATA") for name in ("openai", "rich", "ruff", "uv")]
    return [text for text in texts if len(text) > 3000]


@cache
def load_data_files():
    """Return the JSON Schema specifications, and the CSV file lists of installed packages."""
    schemas = sorted(
        Path(str(resources.files("jsonschema_specifications"))).glob("schemas/*/metaschema.json")
    )
    records = [metadata.distribution(name).read_text("RECORD") for name in ("aiohttp", "rich", "openai")]
    return [path.read_text(encoding="utf-8") for path in schemas] + records


def build_repetitive_file(random_source):
    """Return a table, CSV or JSON file whose lines are drawn from a few values."""
    choices = random_source.choice((2, 4, 12))
    rows = [
        (f"plan-{random_source.randrange(choices)}", random_source.choice(("yes", "no"))) for _ in range(150)
    ]
    return random_source.choice((
        "| Plan | Sync | Export |\n|---|---|---|\n" + "".join(f"| {a} | {b} | included |\n" for a, b in rows),
        "plan,sync,region,status\n" + "".join(f"{plan},{sync},eu-central,active\n" for plan, sync in rows),
        json.dumps([{"plan": plan, "sync": sync} for plan, sync in rows], indent=2),
    ))  # fmt: skip


def pick_file(random_source, max_length):
    kind = random_source.random()
    if kind < 0.1:
        return build_repetitive_file(random_source)
    text = random_source.choice(load_data_files() if kind < 0.25 else load_source_files())
    return text[: text.rfind("\n", 0, max_length) + 1]


def pick_edit(random_source, length):
    text = random_source.choice(load_source_files())
    start = text.rfind("\n", 0, random_source.randrange(len(text) - length)) + 1
    old = text[start : start + length]
    middle = old.rfind("\n", 0, len(old) // 2) + 1
    return old, f"{old[:middle]}    check_invariants(state)\n{old[middle:]}"


def build_call(name, random_source, max_file_length):
    content, (old, new) = (
        pick_file(random_source, max_file_length),
        pick_edit(random_source, random_source.randrange(300, 2900)),
    )
    script = f"cat > out.txt <<'EOF'\n{content}EOF"
    if name == "apply_patch":
        added = textwrap.indent(content, "+", bool)
        return ToolCall(name, f"*** Begin Patch\n*** Add File: out.txt\n{added}*** End Patch\n")
    edits = [pick_edit(random_source, random_source.randrange(40, 900)) for _ in range(4)]
    arguments = {
        "write": {"file_path": "billing.py", "content": content},
        "edit": {"file_path": "billing.py", "old_string": old, "new_string": new, "replace_all": False},
        "bash": {"description": "Write the file", "command": script},
        "exec_command": {"cmd": script, "workdir": "/repo"},
        "todo_write": {"todos": [{"content": f"Port module {n}", "status": "pending"} for n in range(30)]},
        "multi_edit": {"path": "billing.py", "edits": [{"oldText": a, "newText": b} for a, b in edits]},
        "save_file": {"content": content, "path": "billing.py", "line_count": content.count("\n")},
        "send_email": {"recipients": [f"user{n}@example.com" for n in range(40)], "recipient_count": 40},
        "insert_rows": {"table": "plans", "rows": [["basic", random_source.randrange(3)] for _ in range(80)]},
    }[name.lower()]
    return ToolCall(name, dict(random_source.sample(list(arguments.items()), len(arguments))))


@dataclass
class Case:
    calls: list
    behavior: str
    offsets: list
    """Where each of the first attempts is truncated, in characters of arguments."""
    persistence: int
    """How many continuations have the behavior. Later ones are compliant."""

    @classmethod
    def from_seed(cls, seed, *, behavior=None, tools=_TESTED_TOOLS, max_file_length=6000):
        random_source = Random(seed)
        call = build_call(random_source.choice(sorted(tools)), random_source, max_file_length)
        offsets = [random_source.randrange(1, len(call.json))]
        if behavior:
            return cls([call], behavior, offsets, 9)
        behavior = random_source.choice(NON_COMPLIANT_BEHAVIORS)
        deploy = ToolCall("bash", {"description": "Deploy", "command": "./deploy.sh --production"})
        earlier = [deploy] if behavior == "calls-again" or random_source.random() < 0.2 else []
        later = [ToolCall("Bash", {"command": "pytest -q"})] if random_source.random() < 0.2 else []
        offsets[0] += sum(len(each.json) for each in earlier)
        if random_source.random() < 0.25:
            offsets.append(random_source.randrange(1, len(call.json)))
        return cls([*earlier, call, *later], behavior, offsets, random_source.choice((1, 2, 9)))

    def run_exchange(self):
        """Return `merged`, `regenerated`, `error` or `wrong`."""
        is_continued = []

        def build_response(sent):
            turns = [Turn(item["role"], item["content"]) for item in json.loads(sent.body)["input"]]
            prompt, index, calls = parse_prompt(turns, True, None).note, len(is_continued), self.calls
            if prompt and prompt.saved_calls:
                behavior = self.behavior if is_continued.count(True) < self.persistence else "obedient"
                calls = call_behaviors.continue_calls(
                    calls, prompt.saved_calls, prompt.opening_calls, behavior
                )
            is_continued.append(bool(prompt and prompt.saved_calls))
            self.last_reply = calls
            return _encode_reply(calls, self.offsets[index] if index < len(self.offsets) else None)

        result = ExchangeHarness().run_exchange(
            build_request("responses", tools=_TOOLS, store=False), build_response
        )
        self.events = result.events
        if result.end.has_failed:
            return "error"
        items = [
            event["item"]
            for event in parse_events(result.data)
            if event["type"] == "response.output_item.done"
        ]
        actual = [
            ToolCall(item["name"], item.get("input") or json.loads(item["arguments"])) for item in items
        ]
        self.actual = actual
        if actual != self.calls:
            # A complete reply in other words is a new sample, and not a merge.
            return "regenerated" if self.behavior == "reworded" and actual == self.last_reply else "wrong"
        return "merged" if all(is_continued[1:]) else "regenerated"


def _encode_reply(calls, offset):
    """Return Responses events in three deltas per call, truncated after `offset` characters of arguments."""
    events = [{"type": "response.created", "response": {"id": "resp_1", "output": []}}]
    for index, call in enumerate(calls):
        is_free_form = isinstance(call.arguments, str)
        kind, key = ("custom_tool_call", "input") if is_free_form else ("function_call", "arguments")
        item = {"type": kind, "id": f"fc_{index}", "call_id": f"call_{index}", "name": call.name, key: ""}
        events.append({"type": "response.output_item.added", "output_index": index, "item": item})
        text, step = call.json[:offset], len(call.json) // 3 + 1
        delta = {"type": f"response.{kind}_{key}.delta", "output_index": index}
        events += [delta | {"delta": text[start : start + step]} for start in range(0, len(text), step)]
        if offset is not None and (offset := offset - len(call.json)) < 0:
            return [*map(encode_events, events), RESET]
        events.append(
            {"type": "response.output_item.done", "output_index": index, "item": item | {key: text}}
        )
    events.append(
        {"type": "response.completed", "response": {"id": "resp_1", "status": "completed", "output": []}}
    )
    return [*map(encode_events, events)]


if __name__ == "__main__":
    count, first_seed = map(int, [*sys.argv[1:], 0][:2])
    outcomes = Counter()
    for seed in range(first_seed, first_seed + count):
        outcomes[outcome := (case := Case.from_seed(seed)).run_exchange()] += 1
        if outcome == "wrong":
            print(f"seed {seed}: {case.behavior}, {[call.name for call in case.calls]}, {case.offsets}")
    print(dict(outcomes))
    sys.exit(bool(outcomes["wrong"]))
