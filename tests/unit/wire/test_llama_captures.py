"""Responses captured from llama.cpp, truncated at every byte."""

from pathlib import Path

from tests.support.exchange_harness import ExchangeHarness, build_request, extract_text
from tests.support.wire_samples import assert_well_formed, generate_outputs_for_all_truncations

CAPTURES = Path(__file__).with_name("captures")


def test_llama_cpp_capture_truncated_at_any_byte_yields_one_valid_stream(protocol):
    complete = (CAPTURES / f"llama-{protocol}.sse").read_bytes()
    assert ExchangeHarness().run_exchange(build_request(protocol), complete).data == complete
    for data in set(generate_outputs_for_all_truncations(protocol, complete)):
        assert_well_formed(protocol, data)
        assert extract_text(data) == extract_text(complete)
