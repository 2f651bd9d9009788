import pytest

from keepturn.engine.merge.reasoning import ReasoningMerger
from tests.support.text_merges import PROSE, split_deltas


@pytest.mark.parametrize(
    ("continuation", "added"),
    [
        (PROSE[100:], PROSE[100:]),
        (PROSE, PROSE[100:]),
        (PROSE[:50] + "? No.", "\n\n? No."),
        ("Tidy up.", "\n\nTidy up."),
    ],
    ids=["continues", "restarts", "diverges", "unrelated"],
)
def test_repeated_reasoning_is_not_emitted_twice(continuation, added):
    merger = ReasoningMerger(PROSE[:100])
    assert "".join(map(merger.feed_reasoning, split_deltas(continuation))).strip() == added.strip()
