"""Sample texts and helpers for the tests of `TextMerger` and `ReasoningMerger`."""

import json
import re

from keepturn.engine.continuation.prompts import build_continuation
from keepturn.engine.continuation.request import ContinuationStrategy
from keepturn.engine.merge.errors import MergeError
from keepturn.engine.merge.text import TextEnd, TextMerger
from keepturn.engine.output.partial import PartialOutput

PROSE = (
    "Tides rise because the Moon pulls harder on the near side of the Earth than on its centre. The far "
    "side bulges too, since it is pulled least of all.\n\nMost coasts therefore see two high tides a day. "
    "Sailors knew that that rhythm followed the Moon ten thousand years before Newton could say why, and "
    "they kept tables."
)
CODE = (
    "Here is the loader:\n\n```python\ndef load(path):\n    try:\n        data = read(path)\n"
    "    except OSError as error:\n        log.warning(error)\n        return None\n    try:\n"
    "        rows = parse(data)\n    except OSError as error:\n        log.warning(error)\n"
    "        return None\n    return [[0, 0, 0], [0, 0, 0], rows]\n```\n\nIt never raises."
)
LIST = "Steps:\n" + "".join(f"{n}. Check that server {n} is answering on its port\n" for n in range(1, 7))
JSON = json.dumps([{"name": name, "port": 9090, "replicas": 3} for name in ("web", "api", "db")], indent=4)


def split_deltas(text):
    """Split `text` as a tokenizer would: long words in parts, with leading spaces and separate newlines."""
    return re.findall(r"\n+| ?[A-Za-z]{1,6}|\d\d|[ \t]+(?= )| ?\S|\s", text)


def merge_deltas(request, deltas, text_end=TextEnd.STOP):
    """Return the text that the client has after the merge, and whether the merge was accepted."""
    merger, added = TextMerger(request), []
    try:
        for delta in deltas:
            added.append(merger.feed_text(delta))
        added.append(merger.end_text(text_end))
    except MergeError:
        return request.partial.text + "".join(added), False
    return request.partial.text + "".join(added), merger.is_merged


def build_overlap_request(partial_text, **fields):
    return build_continuation(PartialOutput(partial_text, **fields), ContinuationStrategy.OVERLAP)
