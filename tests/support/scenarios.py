"""Runs a lab script through `wrap()`, the relay or DSH, and records what the contract tests assert on."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import pytest

from keepturn.engine.settings import load_settings
from keepturn.lab import Answer, Lab
from keepturn.relay.config import Route
from keepturn.relay.server import Relay
from tests.support.dsh_harness import TurnResult, replace_calls_with_deploy
from tests.support.faults import Fault
from tests.support.sdk_clients import (
    SDK_ERRORS,
    TOOLS,
    USER_MESSAGE,
    SdkResult,
    create_unwrapped_client,
    create_wrapped_client,
    run_sdk_turn,
)


@dataclass(frozen=True)
class Scenario:
    integration: str
    """`wrap` (with shorter backoff), `relay` or `dsh` (on default settings), or `unwrapped` (no Keepturn)."""
    variant: str
    """The protocol, or the DSH adapter."""
    fault: Fault
    is_async: bool = False
    stream: bool = True
    has_tools: bool = False
    """Whether an SDK client offers a tool and sends the results of its calls. DSH always does both."""

    def __str__(self):
        options = {"async": self.is_async, "unstreamed": not self.stream}
        enabled = (name for name, is_enabled in options.items() if is_enabled)
        return "-".join([self.integration, self.variant, *enabled, self.fault.id])


@dataclass
class ScenarioResult:
    answer: Answer
    """The answer that the lab served. For DSH, its calls are replaced with calls of the `deploy` tool."""
    requests: list = field(default_factory=list)
    texts: list = field(default_factory=list)
    """The text of each assistant message."""
    calls: list = field(default_factory=list)
    """The name and arguments of each call that the SDK returned in its first reply, or that DSH executed."""
    error_message: str | None = None
    sdk_result: SdkResult | None = None
    sdk_error: Exception | None = None
    dsh_turn: TurnResult | None = None
    dsh_stderr_lines: list | None = None


def run_sdk_scenario(scenario, client, message=USER_MESSAGE, **arguments):
    if scenario.has_tools:
        arguments["tools"] = TOOLS[scenario.variant]
    send_history = partial(run_sdk_turn, scenario.variant, client, stream=scenario.stream, **arguments)
    result = ScenarioResult(scenario.fault.answer)
    try:
        first = result.sdk_result = send_history([message])
        result.texts, result.calls = [first.text], first.calls
        if scenario.has_tools and first.calls:
            result.texts.append(send_history([message, *first.next_messages]).text)
    except SDK_ERRORS as error:
        result.sdk_error, result.error_message = error, str(error)
    return result


def run_direct_scenario(scenario):
    create_client = create_wrapped_client if scenario.integration == "wrap" else create_unwrapped_client
    with Lab(scenario.fault.script, scenario.fault.answer, strict=True) as lab:
        client = create_client(scenario.variant, lab.url, is_async=scenario.is_async)
        result = run_sdk_scenario(scenario, client)
    result.requests = lab.requests
    return result


def run_relay_scenario(lab, relay, scenario):
    marker = lab.register(str(scenario), scenario.fault.script, scenario.fault.answer)
    # A key per scenario keeps the scenarios from sharing a rate limit.
    client = create_unwrapped_client(scenario.variant, relay.url, api_key=marker, max_retries=0)
    limit = {"max_output_tokens" if scenario.variant == "responses" else "max_tokens": 4000}
    result = run_sdk_scenario(scenario, client, {"role": "user", "content": marker}, **limit)
    result.requests = [request for request in lab.requests if request.conversation == str(scenario)]
    return result


def run_relay_scenarios(scenarios):
    """Run `scenarios` concurrently through one relay, so that their waits at the default backoff overlap."""
    with Lab(strict=True) as lab, Relay([Route("", lab.url, load_settings({}, {}))]) as relay:
        with ThreadPoolExecutor(len(scenarios)) as pool:
            results = list(pool.map(partial(run_relay_scenario, lab, relay), scenarios))
        relay.stop_serving(immediately=True)
    return results


def run_dsh_scenario(lab, host, scenario):
    lab.load(scenario.fault.script, answer := replace_calls_with_deploy(scenario.fault.answer))
    turn = host.run_turn()
    return ScenarioResult(
        answer,
        list(lab.requests),
        turn.texts,
        [("deploy", arguments) for arguments in host.take_deployments()],
        turn.error["message"] if turn.result.finish_reason == "error" else None,
        dsh_turn=turn,
        dsh_stderr_lines=host.stderr_lines,
    )


def build_batch_mark(scenarios):
    """Return a mark that sets `batch` to the list of all relay scenarios, and to each other one alone."""
    relay_batch = [scenario for scenario in scenarios if scenario.integration == "relay"]
    others = (pytest.param([other], id=str(other)) for other in scenarios if other.integration != "relay")
    return pytest.mark.parametrize("batch", [pytest.param(relay_batch, id="relay"), *others])


@pytest.fixture
def run_scenario(request):
    """A function that runs one `Scenario` and returns its `ScenarioResult`."""

    def dispatch_scenario(scenario):
        if scenario.integration == "dsh":
            host = request.getfixturevalue("get_shared_host")(scenario.variant)
            return run_dsh_scenario(request.getfixturevalue("lab"), host, scenario)
        if scenario.integration == "relay":
            return run_relay_scenarios([scenario])[0]
        return run_direct_scenario(scenario)

    return dispatch_scenario


@pytest.fixture
def check_batch(batch, run_scenario, subtests):
    """A function that runs `batch` and calls `check_result(scenario, result)` in a subtest for each."""

    def check_results(check_result):
        results = run_relay_scenarios(batch) if batch[0].integration == "relay" else map(run_scenario, batch)
        for scenario, result in zip(batch, results, strict=True):
            with subtests.test(str(scenario)):
                check_result(scenario, result)

    return check_results
