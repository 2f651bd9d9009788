import json

import pytest

from keepturn.engine.settings import PRESETS
from keepturn.lab import Answer
from keepturn.wire.http import ResponseHead, index_headers
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_request,
    capture_response,
    parse_with_sdk,
)
from tests.support.sdk_clients import TOOLS
from tests.support.wire_samples import LONG_ANSWER, MAX_BILLED_ATTEMPTS, WRITE_ANSWER, serve_lab


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("behavior", ["restart", "other-path", "append", "in-prose"])
def test_repeatedly_truncated_call_that_is_never_continued_exhausts_the_budget(preset, behavior):
    with serve_lab(f"{behavior}+end@tool*", WRITE_ANSWER) as (lab, response):
        ExchangeHarness(preset=preset).run_exchange(build_request("chat", tools=TOOLS["chat"]), response)
    assert (
        lab.billed <= MAX_BILLED_ATTEMPTS * WRITE_ANSWER.size and len(lab.requests) <= 2 * MAX_BILLED_ATTEMPTS
    )


@pytest.mark.parametrize(
    "response",
    [[30, ResponseHead(504, [])], [100, ResponseHead(524, [])], [60, RESET]],
    ids=["504", "524", "close"],
)
class TestGatewayTimeoutDuringLongGeneration:
    def test_attempts_count_as_billed(self, response):
        (harness := ExchangeHarness()).run_exchange(build_request("chat"), capture_response("chat"))
        result = harness.run_exchange(build_request("chat", stream=False), response)
        assert len(result.requests) == MAX_BILLED_ATTEMPTS and all(
            event.input_tokens for event in result.events
        )
        assert "6 attempts may have been billed" in index_headers(result.head.headers)["keepturn-advice"]

    def test_retry_is_streamed_and_succeeds(self, protocol, response):
        result = ExchangeHarness().run_exchange(
            build_request(protocol, stream=False), response, capture_response(protocol, LONG_ANSWER)
        )
        assert [body["stream"] for body in result.bodies] == [False, True]
        assert result.end.is_recovered and json.dumps(LONG_ANSWER.text).encode() in result.data


@pytest.mark.parametrize("streamed", [True, False])
def test_output_of_a_response_that_ends_in_an_error_counts_as_billed(protocol, streamed):
    with serve_lab("finish@0*", Answer("Snow.", reasoning="Hmm.")) as (lab, response):
        ExchangeHarness().run_exchange(build_request(protocol, stream=streamed), response)
    assert len(lab.requests) == MAX_BILLED_ATTEMPTS


@pytest.mark.parametrize("truncation_count", [1, 3])
def test_usage_counts_all_output_tokens_and_the_input_tokens_once(protocol, truncation_count):
    def get_usage(script):
        with serve_lab(script, LONG_ANSWER) as (_, response):
            result = ExchangeHarness().run_exchange(
                build_request(protocol, stream_options={"include_usage": True}), response
            )
        usage = parse_with_sdk(protocol, result.data).raw.usage
        if protocol == "chat":
            return usage.prompt_tokens, usage.completion_tokens
        return usage.input_tokens, usage.output_tokens

    (input_tokens, output_tokens), (baseline_input_tokens, baseline_output_tokens) = (
        get_usage(f"end@55*{truncation_count}"),
        get_usage(""),
    )
    assert output_tokens == pytest.approx(baseline_output_tokens, rel=0.1) and input_tokens == pytest.approx(
        baseline_input_tokens, abs=25
    )
