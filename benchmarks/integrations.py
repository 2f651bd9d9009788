"""Keepturn's three integrations and their peers behind one interface, each with its own lab."""

import json
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count

import openai

import keepturn
from benchmarks import gateways
from keepturn.lab import Answer, Lab, ToolCall
from tests.support.dsh_harness import DshHost, TurnResult, build_pi_ai_row

KEEPTURN_INTEGRATIONS = ("Keepturn plugin", "Keepturn wrap()", "Keepturn relay")
EXACT, FAILED, WRONG, UNFINISHED = "exact", "error", "wrong", "unfinished"
NOOP_TOOLS_PLUGIN = """
export const inject = ["tools"];
export function apply(ctx, { tools }) {
  const output = { schema: { type: "string" }, render: (_, text) => [{ type: "text", text }] };
  for (const tool of tools) ctx.tools.register({ ...tool, output, execute: async () => "done" });
}
"""
_turn_numbers = count()


@dataclass
class BenchmarkTurn:
    outcome: str
    """WRONG is a truncated, duplicated or empty answer that raised no error."""
    seconds: float
    requests: list
    answer: Answer

    @property
    def discarded_chars(self):
        """The number of billed characters that were not delivered in an exact answer."""
        billed = sum(request.billed for request in self.requests)
        return billed - self.answer.size if self.outcome == EXACT else billed


@dataclass
class BenchmarkIntegration:
    lab: Lab
    send_prompt: Callable
    """Maps a prompt to the first reply's text and tool calls. Raises the error that the user would see."""
    pool: ThreadPoolExecutor

    def start_turn(self, script, answer, padding=""):
        """Start a turn. Return a function that waits for its result until a deadline."""
        name, start_time = f"turn{next(_turn_numbers)}", time.monotonic()
        prompt = f"{padding}Go. {self.lab.register(name, script, answer)}"
        turn = self.pool.submit(lambda: (self.send_prompt(prompt), time.monotonic()))

        def wait_for_result(deadline):
            outcome, end_time = UNFINISHED, deadline
            if wait([turn], max(0, deadline - time.monotonic())).done:
                outcome = FAILED
                if not turn.exception():
                    (text, calls), end_time = turn.result()
                    is_exact = (text, calls) == (answer.text, list(answer.tool_calls))
                    outcome = EXACT if is_exact else WRONG
            own_requests = [request for request in self.lab.requests if request.conversation == name]
            return BenchmarkTurn(
                outcome,
                end_time - start_time,
                [request for request in own_requests if not request.prompt.tool_rounds],
                answer,
            )

        return wait_for_result

    def run_turn(self, script, answer, padding="", timeout=60):
        return self.start_turn(script, answer, padding)(time.monotonic() + timeout)


def run_sdk_turn(client, tools, prompt):
    text, names, arguments = [], defaultdict(str), defaultdict(str)
    tool_definitions = [{"type": "function", "function": tool} for tool in tools] or openai.omit
    messages = [{"role": "user", "content": prompt}]
    for chunk in client.chat.completions.create(
        model="lab", messages=messages, tools=tool_definitions, stream=True
    ):
        for choice in chunk.choices:
            text.append(choice.delta.content or "")
            for call in choice.delta.tool_calls or ():
                names[call.index] += call.function.name or ""
                arguments[call.index] += call.function.arguments or ""
    return "".join(text), [ToolCall(name, json.loads(arguments[index])) for index, name in names.items()]


def run_dsh_turn(host, prompt, session=None):
    turn = TurnResult(host.harness.run(prompt, session_id=session))
    if (reason := turn.get_event_data("turn/end")[-1]["reason"])["kind"] == "error":
        raise RuntimeError(reason)
    calls = [
        ToolCall(call["name"], json.loads(call["arguments"])) for call in turn.get_event_data("tool/call")
    ]
    return (turn.texts or [""])[0], calls


def start_sdk_client(stack, home, lab, tools, gateway=None, wrap=False):
    """The SDK's own retries are enabled for peers, and disabled for Keepturn's relay."""
    server = (
        stack.enter_context(gateways.start_server(gateway, home, lab.url))
        if gateway
        else gateways.GatewayServer(lab.url)
    )
    client = openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=gateways.KEY,
        default_headers={name: value for name, value in server.headers.items() if name != "authorization"},
        max_retries=0 if gateway is gateways.configure_relay else gateways.RETRIES,
    )
    return partial(run_sdk_turn, stack.enter_context(keepturn.wrap(client) if wrap else client), tools)


def build_noop_tools_row(home, tools):
    """Return a DSH patch row that registers `tools` as no-ops."""
    (plugin := home / "tools.mjs").write_text(NOOP_TOOLS_PLUGIN)
    return {"insert": [{"id": "idle-tools", "name": str(plugin), "config": {"tools": tools}}]}


def start_dsh(stack, home, lab, tools, settings=None, policy=None, adapter="pi-ai"):
    provider = {"baseURL": f"{lab.url}/v1"} | ({"retryPolicy": policy} if policy else {})
    rows = [build_pi_ai_row(relay=provider), build_noop_tools_row(home, tools)]
    host = DshHost(home / f"dsh-{lab.port}", lab.url, settings, adapter=adapter, rows=rows)
    return partial(run_dsh_turn, stack.enter_context(closing(host)))


INTEGRATIONS = {
    "Keepturn plugin": partial(start_dsh, settings={}),
    "Keepturn wrap()": partial(start_sdk_client, wrap=True),
    "Keepturn relay": partial(start_sdk_client, gateway=gateways.configure_relay),
    "Stock DSH": start_dsh,
    "DSH, `always`": partial(start_dsh, policy={"mode": "always"}),
    "Unwrapped SDK": start_sdk_client,
    "Portkey": partial(start_sdk_client, gateway=gateways.configure_portkey),
    "LiteLLM": partial(start_sdk_client, gateway=gateways.configure_litellm),
}


@contextmanager
def start_integrations(home, factories=INTEGRATIONS, tools=(), *, include_peers):
    logging.getLogger("keepturn").disabled = True
    with ThreadPoolExecutor(512) as pool, ExitStack() as stack:
        integrations = {}
        for name, factory in factories.items():
            if not (include_peers or name.startswith(KEEPTURN_INTEGRATIONS)):
                continue
            lab = stack.enter_context(Lab())
            integrations[name] = integration = BenchmarkIntegration(
                lab, factory(stack, home, lab, tools), pool
            )
            if (outcome := integration.run_turn([], Answer("Ready.")).outcome) != EXACT:
                raise AssertionError(f"{name} fails on a healthy request: {outcome}")
        yield integrations


def compute_discarded_share(results):
    return sum(result.discarded_chars for result in results) / sum(result.answer.size for result in results)
