"""Runs one scripted turn through any integration, and reports the result in one form."""

import json
from dataclasses import dataclass

import pytest

from tests.support.agent_tools import SCHEMAS
from tests.support.sdk_clients import SDK_ERRORS, run_sdk_turn

WIRE_INTEGRATIONS = ("wrap-chat", "wrap-messages", "wrap-responses", "relay-messages")
DSH_INTEGRATIONS = ("dsh-deepseek", "dsh-pi-ai")


@dataclass
class TurnOutput:
    text: str
    calls: list
    """The name and arguments of each call of the first reply."""
    failed: bool = False


def build_tools(protocol):
    tools = [{"name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
    if protocol == "messages":
        return [{"name": tool["name"], "input_schema": tool["parameters"]} for tool in tools]
    if protocol == "responses":
        return [{"type": "function", **tool} for tool in tools]
    return [{"type": "function", "function": tool | {"strict": True}} for tool in tools]


def run_wire_turn(protocol, client):
    try:
        reply = run_sdk_turn(protocol, client, tools=build_tools(protocol))
    except SDK_ERRORS:
        return TurnOutput("", [], failed=True)
    return TurnOutput(reply.text, reply.calls)


def run_dsh_turn(host):
    result = host.run_turn()
    if result.get_event_data("turn/end")[-1]["reason"]["kind"] == "error":
        return TurnOutput("", [], failed=True)
    calls = [(call["name"], json.loads(call["arguments"])) for call in result.get_event_data("tool/call")]
    return TurnOutput(result.texts[0], calls)


@pytest.fixture(params=WIRE_INTEGRATIONS + DSH_INTEGRATIONS)
def run_turn(request, lab):
    """A function that runs a turn against `lab`, on default settings apart from shorter backoff."""
    integration, _, variant = request.param.partition("-")
    if integration == "dsh":
        host = request.getfixturevalue("get_shared_host")(variant, fast_backoff=True)
        return lambda: run_dsh_turn(host)
    client = request.getfixturevalue("open_client")(integration, variant, lab.url)
    return lambda: run_wire_turn(variant, client)
