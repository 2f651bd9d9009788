import pytest

from keepturn.engine.detectors.markup import MarkupDetector

UNCLOSED_CALL = (
    '<｜DSML｜tool_calls>\n<｜DSML｜invoke name="write">\n<｜DSML｜parameter name="a">b</｜DSML｜parameter>\n'
)
CLOSED_CALL = f"{UNCLOSED_CALL}</｜DSML｜invoke>\n</｜DSML｜tool_calls>"
DELTA_SIZES = pytest.mark.parametrize("delta_size", [1, 2, 3, 7, 10_000])


def run_detector(text, delta_size):
    """Feed `text` in deltas. Return the detector and its maximum `buffered_length`."""
    detector, max_buffered = MarkupDetector(lambda: ["write"]), 0
    for index in range(0, len(text), delta_size):
        detector.feed_text(text[index : index + delta_size])
        max_buffered = max(max_buffered, detector.buffered_length)
    return detector, max_buffered


@DELTA_SIZES
@pytest.mark.parametrize("prefix", ["", "Let me write it.", "```\n<b>\n```\n\n", "<p>\n"])
@pytest.mark.parametrize(
    "call",
    [
        *(
            CLOSED_CALL,
            f"{CLOSED_CALL}\n",
            UNCLOSED_CALL,
            f"{UNCLOSED_CALL}{'<b>A page</b> of text. ' * 100}",
        ),
        *(CLOSED_CALL.replace("｜", bar) for bar in ("｜｜", "‖", "|", " | ")),
        "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>write<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
        '<tool_call>\n{"name": "write", "arguments": {}}\n</tool_call>\n<tool_call>\n{"name": "write"}',
        "<tool_call>\n<function=write>\n</function>\n</tool_call>",
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.write:0<|tool_call_argument_begin|>{}",
    ],
)
def test_call_markup_is_buffered_from_its_first_character(prefix, call, delta_size):
    detector, _ = run_detector(prefix + call, delta_size)
    assert (detector.is_call, detector.buffered_length) == (True, len(call))


@DELTA_SIZES
@pytest.mark.parametrize(
    "text",
    [
        f"It looks like this:\n\n```xml\n{CLOSED_CALL}\n```\n",
        f"~~~\n{CLOSED_CALL}\n~~~",
        'A call starts with <｜DSML｜tool_calls> and then <｜DSML｜invoke name="write">',
        '`<tool_call>{"name": "write"}</tool_call>`',
    ],
)
def test_fenced_or_inline_markup_is_never_buffered(text, delta_size):
    detector, max_buffered = run_detector(text, delta_size)
    assert (detector.is_call, max_buffered) == (False, 0)


@DELTA_SIZES
@pytest.mark.parametrize(
    "text",
    [f"{CLOSED_CALL}\n\nThat is how a call looks.", CLOSED_CALL.replace("write", "other") * 2 + "Done."],
)
def test_unfenced_example_is_released(text, delta_size):
    detector, _ = run_detector(text, delta_size)
    assert (detector.is_call, detector.buffered_length) == (False, 0)
