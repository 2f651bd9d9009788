"""Lab responses, truncated at every byte and split into arbitrary chunks."""

import json
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.exchange_harness import (
    RESET,
    RICH_ANSWER,
    ExchangeHarness,
    build_request,
    capture_response,
    encode_events,
    parse_events,
    parse_with_sdk,
    truncate_before,
)
from tests.support.sdk_clients import PROTOCOLS, get_expected_calls
from tests.support.wire_samples import assert_well_formed, generate_outputs_for_all_truncations

LINE_ENDINGS = st.sampled_from([b"\n", b"\r\n", b"\r"])
SPLIT_FRACTIONS = st.lists(st.floats(0, 1), max_size=60)


def iterate_objects(value):
    if isinstance(value, dict):
        yield value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from iterate_objects(inner)


def split_bytes(data, split_fractions):
    boundaries = sorted({0, len(data), *(int(fraction * len(data)) for fraction in split_fractions)})
    return [data[start:end] for start, end in pairwise(boundaries)]


def assert_equals_rich_answer(protocol, data):
    assert_well_formed(protocol, data)
    parsed = parse_with_sdk(protocol, data)
    assert (parsed.text, parsed.reasoning, parsed.calls) == (
        RICH_ANSWER.text,
        RICH_ANSWER.reasoning,
        get_expected_calls(RICH_ANSWER),
    )


def test_item_ids_that_change_in_every_event_lose_no_call():
    events = parse_events(capture_response("responses"))
    for number, event in enumerate(events):
        for container, key in ((event, "item_id"), (event.get("item", {}), "id")):
            container.update({key: f"id-{number}"} if key in container else {})
    for truncation_index in range(len(events)):
        result = ExchangeHarness().run_exchange(
            build_request("responses"),
            [encode_events(*events[:truncation_index]), RESET],
            encode_events(*events),
        )
        output = parse_events(result.data)[-1]["response"]["output"]
        assert [(item["name"], json.loads(item["arguments"])) for item in output[2:]] == get_expected_calls(
            RICH_ANSWER
        )


@given(st.sampled_from(PROTOCOLS), st.randoms(use_true_random=False), st.booleans())
def test_unknown_fields_events_and_finish_reasons_do_not_change_the_result(
    protocol, random_source, is_truncated
):
    def add_unknown_fields(events):
        for event in events:
            for json_object in list(iterate_objects(event)):
                if random_source.random() < 0.3 and json_object is not event.get("content_block", {}).get(
                    "input"
                ):
                    json_object[random_source.choice(["novel", "x_meta"])] = random_source.choice(
                        [1, "error", None, {"a": [1]}, ["stop"]]
                    )
                for key in json_object.keys() & {"finish_reason", "stop_reason"}:
                    json_object[key] = json_object[key] and random_source.choice(
                        [json_object[key], "a_new_reason"]
                    )
            yield event
            if random_source.random() < 0.2 and event is not events[-1]:
                yield {"type": "response.novel.delta" if protocol == "responses" else "novel", "delta": "x"}

    def run_with_transform(transform):
        def encode_response(count=None):
            return encode_events(*transform(parse_events(capture_response(protocol))[:count]))

        result = ExchangeHarness().run_exchange(
            build_request(protocol),
            *([[encode_response(truncation_index), RESET]] if is_truncated else []),
            encode_response() + (b"data: [DONE]\n\n" if protocol == "chat" else b""),
        )
        known_events = [event for event in parse_events(result.data) if "novel" not in event.get("type", "")]
        parsed = parse_with_sdk(protocol, encode_events(*known_events))
        return parsed.text, parsed.calls, len(result.requests)

    truncation_index = random_source.randrange(1, len(parse_events(capture_response(protocol))) - 2)
    assert run_with_transform(add_unknown_fields) == run_with_transform(list)


@given(protocol=st.sampled_from(PROTOCOLS), line_ending=LINE_ENDINGS, split_fractions=SPLIT_FRACTIONS)
def test_healthy_stream_is_passed_through_byte_for_byte_under_any_chunking(
    protocol, line_ending, split_fractions
):
    extras = b': a comment\n\nevent: novel\nid: 7\ndata: {"type": "novel",\ndata: "x": 1}\n\n'
    complete = capture_response(protocol)
    start = truncate_before(complete, b" fell")
    complete = (start + extras + complete[len(start) :]).replace(b"\n", line_ending)
    result = ExchangeHarness().run_exchange(build_request(protocol), split_bytes(complete, split_fractions))
    assert (result.data, result.events, len(result.requests)) == (complete, [], 1)


def test_truncation_at_any_byte_yields_one_valid_stream(protocol):
    for data in set(generate_outputs_for_all_truncations(protocol, capture_response(protocol))):
        assert_equals_rich_answer(protocol, data)


@settings(max_examples=60)
@given(
    st.sampled_from(PROTOCOLS),
    LINE_ENDINGS,
    SPLIT_FRACTIONS,
    st.lists(st.floats(0, 1), max_size=3),
    st.data(),
)
def test_repeated_truncations_with_keep_alives_yield_one_valid_stream(
    protocol, line_ending, split_fractions, truncation_fractions, data
):
    complete = capture_response(protocol).replace(b"\n", line_ending)
    responses = [
        [*split_bytes(complete[: int(fraction * len(complete))], split_fractions), RESET]
        for fraction in truncation_fractions
    ]
    responses.append(split_bytes(complete, split_fractions))
    for response in responses:
        response.insert(data.draw(st.integers(0, len(response))), "keep-alive")
    assert_equals_rich_answer(
        protocol, ExchangeHarness().run_exchange(build_request(protocol), *responses).data
    )


def test_text_is_delivered_immediately_and_incomplete_calls_are_held(protocol):
    complete = capture_response(protocol)
    for marker, expected in ((b" winter", b" about"), (b" slept", b"Snow"), (b'"write"', b"noon.")):
        result = ExchangeHarness(max_retries=0, max_resumes_per_turn=0).run_exchange(
            build_request(protocol), truncate_before(complete, marker)
        )
        assert expected in result.data
    result = ExchangeHarness(max_retries=0, max_resumes_per_turn=0).run_exchange(
        build_request(protocol), complete[: complete.rindex(b"{}")]
    )
    assert result.end.should_abort and b'"write"' not in result.data
