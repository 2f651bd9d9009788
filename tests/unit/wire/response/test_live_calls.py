import json

import pytest

from keepturn.engine.merge.errors import MergeError
from keepturn.engine.output.partial import PartialToolCall
from keepturn.wire.response.live_calls import _extend_arguments

ARGUMENTS = {
    "path": "é.py",
    "mode": 420,
    "edits": [{"old": 'a\\"b\n', "new": "🦊 屋根"}, [True, 1.5]],
    "end": None,
}
MERGED = PartialToolCall("edit", json.dumps(ARGUMENTS, ensure_ascii=False))


@pytest.mark.parametrize("options", [{"separators": (",", ":")}, {"indent": 2}, {"ensure_ascii": False}])
def test_merged_arguments_extend_delivered_bytes_in_any_serialization(options):
    received = json.dumps(ARGUMENTS, **options)
    for length in range(1, len(received)):
        text = _extend_arguments(received, length, MERGED)
        assert text.startswith(received[:length]) and json.loads(text) == ARGUMENTS


def test_merged_arguments_that_differ_from_delivered_bytes_are_rejected():
    received = json.dumps(ARGUMENTS | {"path": "b.py"}, separators=(",", ":"))
    with pytest.raises(MergeError):
        _extend_arguments(received, 30, MERGED)
