"""Convert between a setting's value and the text of its form field."""

import json
import re
import unicodedata
from collections.abc import Iterator

from msgspec import inspect

_INTEGER = re.compile(r"\d{1,15}")
_DECIMAL = re.compile(r"\d{1,15}\.?\d*|\.\d+")
_THOUSANDS_SEPARATOR = re.compile(r"(?<![\d.])\d{1,3},\d{3}(?!\d)")
"""Matches ambiguous input: `1,500` may be one number or two."""


def unwrap_optional(value_type: inspect.Type | None) -> inspect.Type | None:
    """Return `T` for `T | None`, and any other type unchanged."""
    return value_type.types[0] if isinstance(value_type, inspect.UnionType) else value_type


def flatten_fields(struct_type: inspect.Type) -> Iterator[tuple[inspect.Field, ...]]:
    """Yield the path to each field that is not itself a struct."""
    assert isinstance(struct_type, inspect.StructType)
    for field in struct_type.fields:
        if isinstance(inner := unwrap_optional(field.type), inspect.StructType):
            yield from ((field, *path) for path in flatten_fields(inner))
        else:
            yield (field,)


def format_value(value: object, separator: str = ", ") -> str:
    match value:
        case None:
            return ""
        case str():
            return value
        case {"provider": str(provider), "model": str(model), **other_keys} if not other_keys:
            return f"{provider}/{model}"
        case [*items]:
            return separator.join(map(format_value, items))
    return json.dumps(value, ensure_ascii=False)


def parse_value(value_type: inspect.Type, text: str) -> object:
    """Return `text` unparsed if it does not match `value_type`, so that validation reports the error."""
    if not (text := unicodedata.normalize("NFKC", text).strip()):  # converts full-width commas and digits
        return None
    match unwrap_optional(value_type):
        case inspect.VarTupleType(item_type=item) if not _THOUSANDS_SEPARATOR.search(text):
            return [parse_value(item, part) for part in re.split("[,、]", text) if part.strip()]
        case inspect.BoolType() if text in ("true", "false"):
            return text == "true"
        case inspect.IntType() if _INTEGER.fullmatch(text):
            return int(text)
        case inspect.FloatType() if _DECIMAL.fullmatch(text):
            return float(text)
    return text


def parse_selection(key: str, text: str) -> object:
    names = [line for line in text.split("\n") if line]
    if key != "fallbacks":
        return names or None
    routes = [name.partition("/") for name in names]
    return [{"provider": provider, "model": model} for provider, _, model in routes] or None
