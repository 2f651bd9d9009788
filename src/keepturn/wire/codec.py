"""JSON encoding and decoding.

msgspec rejects lone surrogates, which gateways produce when they split an emoji between deltas.
The slower standard library is the fallback for those.
"""

import json
from typing import Any

import msgspec

JsonObject = dict[str, Any]
SHAPE_ERRORS = (AttributeError, LookupError, TypeError)
"""The exceptions from reading a `JsonObject` that does not have the shape that its protocol specifies."""


def decode_json(data: bytes | str) -> Any:
    """Raises `ValueError` if `data` is not JSON."""
    try:
        try:
            return msgspec.json.decode(data)
        except ValueError:
            return json.loads(data)
    except RecursionError:
        raise ValueError("JSON is nested too deeply") from None


def decode_as[Shape](decoder: msgspec.json.Decoder[Shape], data: bytes) -> Shape:
    """Raises `msgspec.ValidationError` for JSON of another shape, and `ValueError` for invalid JSON."""
    try:
        return decoder.decode(data)
    except ValueError, RecursionError:
        shaped: Shape = msgspec.convert(decode_json(data), decoder.type)
        return shaped


def decode_object(data: bytes | None) -> JsonObject | None:
    try:
        value = decode_json(data) if data else None
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def require_type[Shape](value: object, shape: type[Shape]) -> Shape:
    """Check `value` before it is stored, so that `TypeError` is raised here and not at its use."""
    if not isinstance(value, shape):
        raise TypeError(f"expected {shape.__name__}")
    return value


def encode_json(value: object) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        return json.dumps(value).encode()
