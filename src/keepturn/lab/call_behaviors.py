"""How the scripted model continues truncated tool calls: as requested, or with a fault of real models."""

import json
import re
from collections.abc import Callable, Sequence
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from jiter import from_json

from keepturn.lab.answer import ToolCall

type _Path = list[Any]
"""The keys and indices that lead to a value."""


class _SplitValue(NamedTuple):
    """The truncated string or array, split at the position that the continuation prompt specifies."""

    before: Any
    overlap: Any
    rest: Any

    @property
    def complete(self) -> Any:
        return self.before + self.overlap + self.rest

    @property
    def first_line(self) -> Any:
        """The first line or item of `rest`."""
        return self.rest[:1] if isinstance(self.rest, list) else "".join(self.rest.partition("\n")[:2])


def _reword_lines(text: str) -> str:
    """Change every line with several words, as a model does that writes a file again from memory."""
    return re.sub(r"(?m)^((?:[^\w\n]*\w+){3})\b", r"\1_v2", text)


def _move_block(value: _SplitValue) -> str:
    """Restart, with the last paragraph before the overlap moved to the end."""
    *earlier, block, current = ["", "", *re.split(r"(?<=\n\n)(?=\w)", value.before)]
    return f"{''.join(earlier)}{current}{value.overlap}{value.rest}{block}"


_PLACEHOLDER = (
    "# The rest of the file is unchanged from the previous version, so it is not repeated in this call.\n"
)
_SEQUENCE_BEHAVIORS: dict[str, Callable[[_SplitValue], Any]] = {
    "plain": lambda value: value.rest,
    "nothing": lambda value: value.overlap,
    "twice": lambda value: value.overlap + value.overlap + value.rest,
    "relapse": lambda value: value.overlap + value.complete,
    "line-then-restart": lambda value: value.overlap + value.first_line + value.complete,
    "line-only": lambda value: value.overlap + value.first_line,
}
_STRING_BEHAVIORS: dict[str, Callable[[_SplitValue], str]] = _SEQUENCE_BEHAVIORS | {
    "trimmed": lambda value: re.sub(r"(?m)^[ \t]+", "", value.overlap + value.rest[:400]) + value.rest[400:],
    "headed": lambda value: "".join(value.before.splitlines(True)[:2]) + value.overlap + value.rest,
    "line-then-reworded": lambda value: value.overlap + value.first_line + _reword_lines(value.complete),
    "moved": _move_block,
    "placeholder": lambda value: value.overlap + _PLACEHOLDER,
    "dots": lambda value: f"{value.overlap}...",
    "reopened": lambda value: f"{value.overlap}cat >> output.txt <<'EOF'\n{value.rest}",
}
CALL_BEHAVIORS = (
    *_STRING_BEHAVIORS,
    "other-tool",
    "other-path",
    "append",
    "in-prose",
    "halves",
    "calls-again",
)


def continue_calls(
    calls: Sequence[ToolCall], saved_lines: Sequence[str], opening_lines: Sequence[str], behavior: str
) -> list[ToolCall]:
    """Return the reply to a prompt that lists calls as `name: arguments`. The last line may be truncated."""
    lines = [f"{call.name}: {json.dumps(call.arguments, ensure_ascii=False)}" for call in calls]
    indices = range(len(saved_lines) - 1, len(lines))
    index = next((index for index in indices if saved_lines[-1] in lines[index]), None)
    if behavior == "reworded":
        return [ToolCall(call.name, _reword_strings(call.arguments)) for call in calls]
    if index is None or behavior == "restart":
        return list(calls)
    if behavior == "in-prose":
        return []
    rest = lines[index].partition(saved_lines[-1])[2]
    *repeated, continued = map(_parse_call, (*opening_lines[:-1], opening_lines[-1] + rest))
    if rest and lines[index].startswith(saved_lines[-1]):
        continued = _apply_behavior(continued, calls[index], saved_lines[-1], opening_lines[-1], behavior)
    duplicates = map(_rephrase_call, calls[:index]) if behavior == "calls-again" else ()
    return [*repeated, continued, *duplicates, *calls[index + 1 :]]


def _parse_call(line: str) -> ToolCall:
    name, _, arguments = line.partition(": ")
    return ToolCall(name, json.loads(arguments))


def _apply_behavior(
    reply: ToolCall, intended: ToolCall, saved_line: str, opening_line: str, behavior: str
) -> ToolCall:
    opening_path, overlap = _find_open_sequence(opening_line)
    if not opening_path:  # the prompt requests complete arguments, not the remainder of a value
        return reply
    root: Any = [reply.arguments]
    parent = reduce(getitem, opening_path[:-1], root)
    rest = parent[opening_path[-1]][len(overlap) :]
    intended_root: Any = [intended.arguments]
    complete = reduce(getitem, _find_open_sequence(saved_line)[0], intended_root)
    value = _SplitValue(complete[: len(complete) - len(rest) - len(overlap)], overlap, rest)
    behaviors = _STRING_BEHAVIORS if isinstance(overlap, str) else _SEQUENCE_BEHAVIORS
    match behavior, root[0]:
        case "nothing", _ if isinstance(overlap, list) and "[as before]" in opening_line:
            pass  # after a complete, long item, that is a valid end of the array
        case _ if behavior in behaviors:
            parent[opening_path[-1]] = behaviors[behavior](value)
        case "other-tool", _:
            return ToolCall(f"{reply.name}_more", reply.arguments)
        case "other-path", dict(arguments):
            first_key = next(iter(arguments))
            arguments[first_key] = f"part2-{arguments[first_key]}"
        case "append", dict(arguments):
            arguments["append"] = True
        case "halves", _:
            _halve_later_arguments(root, opening_path)
    return ToolCall(reply.name, root[0])


def _find_open_sequence(line: str) -> tuple[_Path, Any]:
    """Return the path in `[arguments]` and the value of the string or array in which `line` ends."""
    text = "[" + line.partition(": ")[2]
    structure, open_quote, _ = re.sub(r'"(?:[^"\\]++|\\.)*+"', "", text).partition('"')
    depth = len(re.findall(r"[\[{]", structure)) - len(re.findall(r"[\]}]", structure))
    path: _Path = []
    value = from_json(text.encode(), partial_mode="trailing-strings")
    for _ in range(depth if open_quote else depth - 1):
        path.append(list(value)[-1] if isinstance(value, dict) else len(value) - 1)
        value = value[path[-1]]
    return ([] if isinstance(value, dict) else path), value


def _halve_later_arguments(value: Any, path: _Path) -> None:
    """Make every argument after the truncated one describe only the second half."""
    for step in path:
        for key in list(value)[list(value).index(step) + 1 :] if isinstance(value, dict) else ():
            if type(value[key]) is int:
                value[key] //= 2
            elif isinstance(text := value[key], str):
                value[key] = text[len(text) // 2 :] if "\n" in text else f"{text}_part2"
        value = value[step]


def _rephrase_call(call: ToolCall) -> ToolCall:
    """Return the same call with its keys in reverse order, and another description if it has one."""
    if isinstance(call.arguments, str):
        return call
    arguments = dict(reversed([*call.arguments.items()]))
    return ToolCall(
        call.name, arguments | {"description": "Do it now"} if "description" in arguments else arguments
    )


def _reword_strings(value: Any) -> Any:
    match value:
        case dict():
            return {key: _reword_strings(member) for key, member in value.items()}
        case list():
            return [*map(_reword_strings, value)]
        case str() if len(value) > 100:
            return value.replace("e", "a")
    return value
