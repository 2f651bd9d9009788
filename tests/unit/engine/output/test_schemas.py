import pytest

from keepturn.engine.output.schemas import matches_schema

SCHEMA = {
    "type": "object",
    "required": ["name"],
    "properties": {
        "name": {"type": "string", "pattern": r"^\p{L}+$"},
        "unit": {"type": "string", "enum": ["m"], "nullable": True},
        "code": {"type": "string", "pattern": "^[A-Z]+$"},
    },
}


@pytest.mark.parametrize(
    "text", ['{"name": "Zoë"}', '{"name": "a", "unit": null}', '{"name": "a", "unit": "m"}']
)
def test_unicode_property_pattern_and_nullable_accept_valid_arguments(text):
    assert matches_schema(text, SCHEMA)


@pytest.mark.parametrize(
    "text",
    ["{}", '{"name": 1}', '{"name": null}', '{"name": "a", "unit": "km"}', '{"name": "a", "code": "x"}'],
)
def test_other_constraints_of_such_a_schema_still_apply(text):
    assert not matches_schema(text, SCHEMA)
