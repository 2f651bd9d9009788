import pytest

from keepturn.lab import prose
from tests.support.exchange_harness import (
    RESET,
    ExchangeHarness,
    build_chunk,
    build_request,
    encode_events,
    extract_text,
    parse_events,
)
from tests.support.sdk_clients import USER_MESSAGE
from tests.support.wire_samples import (
    RESPONSE_CREATED,
    SAMPLE_TEXT,
    build_completed_event,
    build_item_event,
    build_tool_calls,
)


@pytest.mark.parametrize(
    ("opening", "is_remark"),
    [("Sorry, my reply was cut off. Here it is:\n\n", True), ("Sorry, that is not possible.\n\n", False)],
)
def test_remark_about_the_continuation_prompt_is_dropped_after_truncated_reasoning(opening, is_remark):
    truncated = [
        encode_events(build_chunk(reasoning_content="They ask what falls in winter, and it is snow.")),
        RESET,
    ]
    replies = [
        encode_events(*(build_chunk(content=letter) for letter in text), build_chunk("stop"))
        for text in (opening + "Snow.", "Snow.")
    ]
    assert extract_text(ExchangeHarness().run_exchange(build_request("chat"), truncated, *replies).data) == (
        "Snow." if is_remark else opening + "Snow."
    )


def test_unknown_delta_field_does_not_bypass_overlap_verification():
    def encode_text(text):
        return encode_events(
            *(
                build_chunk(content=text[offset : offset + 5], channel="analysis")
                for offset in range(0, len(text), 5)
            )
        )

    end = encode_events(
        build_chunk("stop"), {"id": "c1", "choices": [], "moderation": {"flagged": False}}, "[DONE]"
    )
    result = ExchangeHarness().run_exchange(
        build_request("chat"),
        [encode_text(SAMPLE_TEXT[:100]), RESET],
        encode_text(prose(60, seed=9)) + end,
        encode_text(SAMPLE_TEXT) + end,
    )
    assert extract_text(result.data) == SAMPLE_TEXT
    assert parse_events(result.data)[-1]["moderation"] == {"flagged": False}


def test_signature_of_a_call_in_a_continuation_is_sent_in_the_next_turn():
    signed = {"type": "reasoning.encrypted", "data": "signed", "id": "a", "format": "google-gemini-v1"}
    reasoning_chunk = build_chunk(
        reasoning="Hm.", reasoning_details=[{"type": "reasoning.text", "text": "Hm."}]
    )
    remainder = encode_events(
        build_chunk(content=SAMPLE_TEXT),
        build_chunk("tool_calls", tool_calls=build_tool_calls("{}"), reasoning_details=[signed]),
        "[DONE]",
    )
    result = ExchangeHarness().run_exchange(
        build_request("chat"),
        [encode_events(reasoning_chunk, build_chunk(content=SAMPLE_TEXT[:99])), RESET],
        remainder,
    )
    details = [
        detail
        for event in parse_events(result.data)
        for detail in event["choices"][0]["delta"].get("reasoning_details", ())
    ]
    history = [USER_MESSAGE, {"role": "assistant", "content": SAMPLE_TEXT, "reasoning_details": details}]
    assert ExchangeHarness().run_exchange(build_request("chat", messages=history), remainder).bodies[0][
        "messages"
    ][1]["reasoning_details"] == [signed]


def test_text_present_only_in_the_item_done_event_is_delivered():
    head = {"type": "message", "id": "m"}
    delta = {"type": "response.output_text.delta", "output_index": 2, "delta": SAMPLE_TEXT[:99]}
    start = encode_events(RESPONSE_CREATED, build_item_event("added", 2, **head, content=[]), delta)
    end = encode_events(
        build_item_event("done", 2, **head, content=[{"type": "output_text", "text": SAMPLE_TEXT}]),
        build_completed_event(),
    )
    result = ExchangeHarness().run_exchange(build_request("responses"), [start, RESET], start + end)
    assert extract_text(result.data) == SAMPLE_TEXT
    assert {event.get("output_index", 2) for event in parse_events(result.data)} == {2}


def test_final_answer_is_not_merged_into_a_commentary_item():
    def build_message_events(index, phase, text):
        head = {"type": "message", "role": "assistant", "id": f"m{index}", "phase": phase}
        delta = {"type": "response.output_text.delta", "output_index": index, "delta": text}
        content = [{"type": "output_text", "text": text}]
        return [
            build_item_event("added", index, **head, content=[]),
            delta,
            build_item_event("done", index, **head, content=content),
        ]

    commentary, answer = (
        build_message_events(0, "commentary", "I will look that up in the manual."),
        build_message_events(1, "final_answer", SAMPLE_TEXT),
    )
    merged = build_message_events(0, "final_answer", f"I will look that up in the manual.{SAMPLE_TEXT}")
    for continuation in (commentary + answer, merged):
        result = ExchangeHarness().run_exchange(
            build_request("responses"),
            [encode_events(RESPONSE_CREATED, *commentary), RESET],
            encode_events(RESPONSE_CREATED, *continuation, build_completed_event()),
        )
        output = parse_events(result.data)[-1]["response"]["output"]
        assert [(item["phase"], item["content"][0]["text"]) for item in output][1] == (
            "final_answer",
            SAMPLE_TEXT,
        )
        assert result.bodies[1]["input"][1]["phase"] == "commentary"


def test_deltas_with_alternating_fields_are_all_quoted_in_the_continuation():
    deltas = [
        *({"reasoning": word} for word in ("One", " two")),
        {"reasoning": " 3", "reasoning_content": " three"},
        *({"reasoning": word, "reasoning_details": [{"text": word}]} for word in (" four", " five")),
        *({"content": word} for word in ("Red", " green")),
        {"content": " blue", "reasoning_content": " six"},
        {"content": " grey"},
    ]
    result = ExchangeHarness().run_exchange(
        build_request("chat"), [*(encode_events(build_chunk(**delta)) for delta in deltas), RESET]
    )
    prompt = result.bodies[1]["messages"][-1]["content"]
    assert ">One two three four five six<" in prompt and prompt.endswith("\nRed green blue grey")


def test_responses_deltas_without_item_added_event_are_not_duplicated():
    text = "The first half of the answer arrived, and then the second."
    created = {"type": "response.created", "response": {"id": "resp_1"}}
    completed = {"type": "response.completed", "response": {"id": "resp_2", "status": "completed"}}

    def build_delta(delta_text):
        return {"type": "response.output_text.delta", "item_id": "msg_1", "delta": delta_text}

    truncated, complete = (
        encode_events(created, build_delta(text[:36])),
        encode_events(created, build_delta(text), completed),
    )
    result = ExchangeHarness().run_exchange(build_request("responses"), [truncated, RESET], [complete])
    assert "".join(event.get("delta", "") for event in parse_events(result.data)) == text
    assert not result.end.has_failed
