"""Validates merged JSON against the schema of its tool or response format."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Any


def matches_schema(text: str, schema: Any) -> bool:
    """Return whether `text` is JSON that is valid under `schema`. No `$ref` is ever fetched."""
    from jsonschema import Draft202012Validator, validators  # slow to import, and only a merge needs it
    from referencing import Registry

    try:
        validator_class = _extend_validator(validators.validator_for(schema or {}, Draft202012Validator))
        return bool(validator_class(schema or {}, registry=Registry()).is_valid(json.loads(text)))
    except Exception:  # an unusable schema verifies nothing
        return False


@cache
def _extend_validator(validator_class: Any) -> Any:
    from jsonschema import validators

    checks = {
        keyword: partial(_check_keyword, check) for keyword, check in validator_class.VALIDATORS.items()
    }
    return validators.extend(validator_class, checks)  # type: ignore[no-untyped-call]


def _check_keyword(
    check: Callable[..., Any], validator: Any, value: Any, instance: Any, schema: dict[str, Any]
) -> Iterator[Exception]:
    """Honor OpenAPI's `nullable`, and skip a pattern in a syntax that `re` lacks, such as `\\p{L}`."""
    if instance is not None or schema.get("nullable") is not True:
        with suppress(re.PatternError):
            yield from check(validator, value, instance, schema) or ()
