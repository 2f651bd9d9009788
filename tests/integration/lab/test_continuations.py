from functools import partial

import pytest

from keepturn.engine.continuation.prompts import build_continuation
from keepturn.engine.continuation.request import ContinuationStrategy
from keepturn.engine.output.partial import PartialOutput
from keepturn.lab import Answer, Lab, prose
from keepturn.lab.model import FILLER_REASONING, PREAMBLE
from tests.support.sdk_clients import PROTOCOLS, USER_MESSAGE, run_unwrapped_turn

ANSWER = Answer(prose(100), prose(20, seed=1))
TEXT = ANSWER.text
TRUNCATION_INDEX = TEXT.index(" 4.")


def build_messages(text="", reasoning="", strategy=ContinuationStrategy.OVERLAP, max_quoted=None):
    """Return the continuation messages, and the index at which a compliant reply starts."""
    request = build_continuation(PartialOutput(text, reasoning), strategy, max_quoted, block_lengths=range(0))
    return [
        USER_MESSAGE,
        {"role": "assistant", "content": request.assistant_text},
        {"role": "user", "content": request.prompt},
    ], request.overlap_start


MESSAGES, OVERLAP_START = build_messages(TEXT[:TRUNCATION_INDEX], ANSWER.reasoning)


@pytest.mark.parametrize(
    ("behavior", "expected"),
    [
        ("ok", TEXT[OVERLAP_START:]),
        ("plain", TEXT[TRUNCATION_INDEX:]),
        ("trimmed", TEXT[TRUNCATION_INDEX + 1 :]),
        ("overlap:2", " ".join(TEXT[:TRUNCATION_INDEX].split()[-2:]) + TEXT[TRUNCATION_INDEX:]),
        ("restart", TEXT),
        ("preamble", PREAMBLE + TEXT[OVERLAP_START:]),
        ("preamble+restart", PREAMBLE + TEXT),
        ("reworded", ANSWER.reworded),
        ("nothing", TEXT[OVERLAP_START:TRUNCATION_INDEX]),
        ("twice", f"{TEXT[OVERLAP_START:TRUNCATION_INDEX]}\n{TEXT[OVERLAP_START:]}"),
        ("relapse", f"{TEXT[OVERLAP_START:TRUNCATION_INDEX]}\n\n{TEXT}"),
    ],
    ids=lambda value: value[:16],
)
def test_each_behavior_produces_its_documented_continuation(lab, send_request, behavior, expected):
    lab.load(behavior, ANSWER)
    reply = send_request("chat", MESSAGES, stream=False)
    assert (reply.text, reply.reasoning) == (expected, FILLER_REASONING)
    assert lab.requests[0].continuation


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("strategy", [ContinuationStrategy.OVERLAP, ContinuationStrategy.SHORT_OVERLAP])
@pytest.mark.parametrize("max_quoted", [None, 50])
def test_continuation_starts_at_the_overlap_for_every_strategy(
    lab, send_request, protocol, strategy, max_quoted
):
    lab.load(answer=ANSWER)
    messages, overlap_start = build_messages(
        TEXT[:TRUNCATION_INDEX], strategy=strategy, max_quoted=max_quoted
    )
    assert send_request(protocol, messages, stream=False).text == TEXT[overlap_start:]


def test_continuation_generates_only_the_remaining_reasoning(lab, send_request):
    lab.load(answer=ANSWER)
    for partial_reasoning, rest in [
        (ANSWER.reasoning[:30], ANSWER.reasoning[30:]),
        (ANSWER.reasoning, FILLER_REASONING),
    ]:
        reply = send_request("messages", build_messages(reasoning=partial_reasoning)[0])
        assert (reply.reasoning, reply.text) == (rest, TEXT)


def test_fence_step_reopens_only_an_unclosed_fence(lab, send_request):
    code = f"So:\n```py\n{prose(30)}"
    lab.load("fence+plain*", Answer(f"{code} more\n```\n{prose(30, 1)} now."))
    assert (
        send_request("chat", build_messages(code[:-3])[0]).text
        == f"```py\n{code[-3:]} more\n```\n{prose(30, 1)} now."
    )
    assert (
        send_request("chat", build_messages(f"{code} more\n```\n{prose(30, 1)[:-3]}")[0]).text
        == prose(30, 1)[-3:] + " now."
    )


def test_reworded_answer_is_continued_with_reworded_text(lab, send_request):
    lab.load("plain", ANSWER)
    assert ANSWER.reworded[:40] != TEXT[:40]
    assert send_request("chat", build_messages(ANSWER.reworded[:200])[0]).text == ANSWER.reworded[200:]


def test_tags_in_partial_output_are_not_parsed_as_prompt_tags(lab, send_request):
    text = "See <reasoning-0badf00d>this</reasoning-0badf00d> and <calls-0badf00d>that</calls-0badf00d> here"
    lab.load("plain", Answer(f"{text} too."))
    assert send_request("chat", build_messages(text, "Some thought")[0]).text == " too."


def test_continuation_position_is_found_in_a_megabyte_of_text(lab, send_request):
    text = prose(170_000)
    lab.load("plain", Answer(text))
    assert send_request("chat", build_messages(text[:-50], max_quoted=200)[0]).text.lstrip() == text[-50:]


def test_default_behavior_applies_only_to_continuations():
    with Lab("ok ok plain", ANSWER, manner="preamble+reworded") as lab:
        send_request = partial(run_unwrapped_turn, lab.url)
        texts = [
            send_request("chat", messages, stream=False).text
            for messages in ([USER_MESSAGE], MESSAGES, MESSAGES)
        ]
    assert texts == [TEXT, PREAMBLE + ANSWER.reworded, TEXT[TRUNCATION_INDEX:]]


def test_signed_thinking_is_rejected_after_the_history_changes(lab, send_request):
    lab.load(answer=ANSWER)
    lab.strict = True
    reply, _ = send_request("messages", MESSAGES).next_messages
    assert send_request("messages", [*MESSAGES, reply, USER_MESSAGE]).text == TEXT
    for history, options in [([USER_MESSAGE], {}), (MESSAGES, {"system": "New"})]:
        with pytest.raises(Exception, match="bound to a different conversation"):
            send_request("messages", [*history, reply, USER_MESSAGE], **options)


@pytest.mark.parametrize("word_count", [0, 1, 10, 11, 5000])
def test_prose_has_the_requested_length_without_repetition(word_count):
    tokens = prose(word_count, seed=3).split()
    windows = [tuple(tokens[start : start + 10]) for start in range(len(tokens))]
    assert len(set(windows)) == len(tokens) == word_count
