"""Random faults, Stops and sidecar kills in the real DSH. A stock host reopens the log after each turn."""

import random
import time
from contextlib import closing, suppress

import psutil

from keepturn.lab import Answer, Lab, prose
from tests.soak.cost import find_cost_violations, repeat_last_fault_randomly
from tests.soak.report import SoakReport
from tests.support.dsh_harness import ADAPTERS, DEPLOY_CALL, FAST_BACKOFF, DshHost, LogValidator
from tests.support.faults import count_empty_replies, generate_random_script, list_valid_texts

TURNS_PER_SESSION = 10


def run_soak(turn_count, seed, scratch_directory):
    report = SoakReport(f"{turn_count:,} turns in DSH, seed {seed}")
    random_source = random.Random(seed)
    with Lab(pace=2000) as lab, closing(LogValidator(scratch_directory / "validator")) as log_validator:
        for adapter in ADAPTERS:
            with closing(
                DshHost(
                    scratch_directory / adapter,
                    lab.url,
                    FAST_BACKOFF,
                    adapter=adapter,
                    log_validator=log_validator,
                )
            ) as host:
                for number in range(turn_count // len(ADAPTERS)):
                    session = f"session-{adapter}-{number // TURNS_PER_SESSION}"
                    report.outcomes[run_random_turn(host, lab, session, number, random_source, report)] += 1
                    if number % TURNS_PER_SESSION == TURNS_PER_SESSION - 1:
                        report.sample_resources(
                            f"sidecar ({adapter})", host.find_sidecar(), ["MB", "sockets", "processes"]
                        )
                        # The host keeps every open session in memory, so its RSS is not checked.
                        report.sample_resources(f"host ({adapter})", host.process, ["sockets", "processes"])
    return report.check_totals(min_complete=turn_count * 0.5)


def run_random_turn(host, lab, session, number, random_source, report):
    answer = Answer(prose(80, number), prose(20, -number - 1), (DEPLOY_CALL,), prose(60, number + 10_000))
    lab.load(
        script := repeat_last_fault_randomly(
            generate_random_script(random_source, max_steps=5), random_source
        ),
        answer,
    )
    intervention = random_source.choices(["nothing", "stop", "kill"], [6, 3, 1])[0]
    running = host.start_turn(session=session)
    if intervention != "nothing":
        running.wait_for_event("step/start")
        time.sleep(random_source.uniform(0, 0.4))
        report.outcomes[f"({intervention}s)"] += 1
    if intervention == "kill":
        with suppress(psutil.NoSuchProcess):
            host.find_sidecar().kill()
    try:
        turn = running.stop_turn() if intervention == "stop" else running.wait_for_result()
    except Exception as error:
        report.violations.append(f"{session} after {script} and {intervention}: {error}")
        return "NOT REOPENED"

    may_be_empty = count_empty_replies(script) >= 3
    violations = list(find_turn_violations(turn, answer, script, host.take_deployments(), lab, may_be_empty))
    for step in range(2):
        step_requests = [request for request in lab.requests if request.prompt.tool_rounds == step]
        violations += find_cost_violations(step_requests, script, answer.get_reply_after(step).size)
    report.violations += [
        f"{session} after {script} and {intervention}: {violation}" for violation in violations
    ]
    outcome_labels = {"completed": "complete", "aborted": "stopped", "error": "failed with an error"}
    if turn.result.finish_reason == "completed" and not turn.texts[-1]:
        outcome_labels["completed"] = "empty, like the model's reply"
    return "WRONG" if violations else outcome_labels[turn.result.finish_reason]


def find_turn_violations(turn, answer, script, deployments, lab, may_be_empty):
    if len(deployments) > min(len(turn.get_event_data("tool/call")), 1):
        yield f"the tool ran {len(deployments)} times"
    if any(arguments != DEPLOY_CALL.arguments for arguments in deployments):
        yield f"the tool ran with {deployments}"
    if lab.requests and lab.requests[0].prompt and lab.requests[0].prompt.note:
        yield "the history contains the continuation prompt of an earlier turn"
    pending_texts = [list_valid_texts(answer, script), list_valid_texts(answer.get_reply_after(1), script)]
    for text, message in zip(turn.texts, turn.get_event_data("assistant/message"), strict=True):
        matches = [
            valid_texts
            for valid_texts in pending_texts
            if any(
                valid_text.startswith(text) if message.get("interrupted") else valid_text == text
                for valid_text in valid_texts
            )
        ]
        if not (matches or (may_be_empty and not text)):
            yield f"a wrong or duplicated answer: {text!r}"
        elif text:
            pending_texts.remove(matches[0])
