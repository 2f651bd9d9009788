"""Random faults through wrap() and a relay process, read by the SDKs' own accumulators."""

import gc
import json
import logging
import random
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx2
import psutil

from keepturn.lab import Answer, Lab, ToolCall, prose
from tests.soak.cost import find_cost_violations, repeat_last_fault_randomly
from tests.soak.report import SoakReport
from tests.support.faults import count_empty_replies, generate_random_script, list_valid_texts
from tests.support.sdk_clients import (
    PROTOCOLS,
    SDK_ERRORS,
    TOOLS,
    create_unwrapped_client,
    create_wrapped_client,
    get_expected_calls,
    run_sdk_turn,
)

BATCH_COUNT = 20
FAST_BACKOFF = {"initial_delay_ms": 1, "max_delay_ms": 5}


def run_soak(requests, seed, scratch_directory):
    report = SoakReport(f"{requests:,} requests through wrap() and the relay, seed {seed}")
    logging.getLogger("keepturn").addHandler(logging.NullHandler())
    with Lab(strict=True, keep_bodies=False) as lab, ThreadPoolExecutor(12) as pool:
        relay, url = start_relay(lab.url, scratch_directory)
        try:
            sync_clients = {
                (integration, protocol): create_client(integration, protocol, lab.url, url)
                for integration in ("wrap", "relay")
                for protocol in PROTOCOLS
            }

            def run_numbered_request(number):
                random_source = random.Random(f"{seed}:{number}")
                integration, protocol = ("wrap", "relay")[number % 2], random_source.choice(PROTOCOLS)
                is_async = random_source.random() < 0.25
                client = (
                    create_client(integration, protocol, lab.url, url, True)
                    if is_async
                    else sync_clients[integration, protocol]
                )
                outcome = run_random_request(lab, client, protocol, number, random_source, report)
                return f"{integration}: {outcome}"

            for batch in range(BATCH_COUNT):
                report.outcomes.update(pool.map(run_numbered_request, range(batch, requests, BATCH_COUNT)))
                lab.load([])
                gc.collect()
                report.sample_resources("wrap(), with the lab", psutil.Process())
                report.sample_resources("relay", psutil.Process(relay.pid))
        finally:
            relay.terminate()
            relay.wait()
    return report.check_totals(min_complete=requests * 0.8)


def create_client(integration, protocol, lab_url, relay_url, is_async=False):
    if integration == "relay":
        return create_unwrapped_client(protocol, relay_url, is_async=is_async, max_retries=0)
    return create_wrapped_client(
        protocol, lab_url, is_async=is_async, request_backoff=FAST_BACKOFF, connection_backoff=FAST_BACKOFF
    )


def run_random_request(lab, client, protocol, number, random_source, report):
    calls = (ToolCall("write", {"text": prose(6, number)}),) * random_source.choice([0, 0, 1, 2])
    answer = Answer(prose(60, number), prose(20, -number - 1) * random_source.randint(0, 1), calls)
    script = repeat_last_fault_randomly(generate_random_script(random_source, max_steps=4), random_source)
    history = [{"role": "user", "content": lab.register(f"n{number}", script, answer)}]
    extra = {"tools": TOOLS[protocol]} if calls else {}
    is_streamed = random_source.random() < 0.9
    try:
        result = run_sdk_turn(protocol, client, history, stream=is_streamed, **extra)
    except (*SDK_ERRORS, httpx2.TransportError):
        return "failed, with a bad request in its script" if "400" in script else "failed with an error"
    finally:
        own_requests = [request for request in lab.requests if request.conversation == f"n{number}"]
        # Without streaming, this step is only an overload error, with no sign that output was billed.
        own_requests = [request for request in own_requests if is_streamed or "+error@" not in request.step]
        report.violations += [
            f"request {number}, {protocol}, {script}: {violation}"
            for violation in find_cost_violations(own_requests, script, answer.size)
        ]
    if result.text in list_valid_texts(answer, script) and result.calls == get_expected_calls(answer):
        return "complete"
    if not (result.text or result.calls) and count_empty_replies(script) >= 3:
        return "empty, like the model's replies"
    report.violations.append(f"request {number}, {protocol}, {script}: {result.text!r} {result.calls}")
    return "WRONG"


def start_relay(upstream, scratch_directory):
    backoff = ", ".join(f"{key} = {value}" for key, value in FAST_BACKOFF.items())
    config = scratch_directory / "keepturn.toml"
    config.write_text(
        f"upstream = {json.dumps(upstream)}\nrequest_backoff = {{{backoff}}}\n"
        f"connection_backoff = {{{backoff}}}\n"
    )
    command = [sys.executable, "-m", "keepturn", "serve", "--port", "0", "--config", config]
    relay = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    url = next(match[0] for line in relay.stdout if (match := re.search(r"http://127\.0\.0\.1:\d+", line)))
    ThreadPoolExecutor(1).submit(lambda: [None for _ in relay.stdout])  # drain stdout so that it never blocks
    return relay, url
