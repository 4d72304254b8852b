"""The schemas that pydantic and Zod write; scripts/golden/zod_schemas.mjs saves Zod's."""

import datetime
import enum
import ipaddress
import json
import uuid
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal

import jsonschema
import pydantic
import pytest
import regex
from pydantic import Field

from tests.grammar_walks import accepts, walks

ZOD = json.loads((Path(__file__).parents[1] / "golden" / "zod_schemas.json").read_text())


class Colour(enum.Enum):
    RED, GREEN, BLUE = "red", "green", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"
    friends: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"
    weight: pydantic.PositiveFloat = 1


# Each type comes with a value that must be possible.
PYDANTIC = {
    "date": (datetime.date, "2024-02-29"),
    "datetime": (pydantic.AwareDatetime, "2024-02-29T10:00:00Z"),
    "time": (datetime.time, "10:00:00Z"),
    "duration": (datetime.timedelta, "P3DT4H5M"),
    "uuid": (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    "uuid4": (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    "path": (Path, "/a b/c.txt"),
    "url": (pydantic.HttpUrl, "https://example.com:8080/a?b=c#d"),
    "addresses": (tuple[ipaddress.IPv4Address, ipaddress.IPv6Address], ["10.0.0.1", "2001:db8::1"]),
    "set": (set[Colour], ["blue", "red"]),
    "keys": (dict[Colour, int], {"red": 1, "blue": 2}),
    "patterned keys": (dict[Annotated[str, Field(pattern="^k[0-9]+$")], bool], {"k1": True, "k22": False}),
    "letters": (Annotated[str, Field(pattern=r"^\p{L}+$", min_length=2, max_length=10_000)], "Zoë"),
    "multiple": (Annotated[int, Field(multiple_of=15, ge=0, le=1440)], 615),
    "union": (Annotated[Cat | Dog, Field(discriminator="kind")], {"kind": "cat", "friends": [{"friends": [{}]}]}),
    "any": (dict[str, Any], {"a": [[[[[[{"b": None}]]]]]]}),
}


@pytest.mark.parametrize("name", PYDANTIC)
def test_pydantic_takes_what_its_schema_allows(compiled, tokenizer, name):
    kind, value = PYDANTIC[name]
    adapter = pydantic.TypeAdapter(kind)
    automaton = compiled("json_schema", adapter.json_schema())
    assert accepts(automaton, tokenizer, json.dumps(value, ensure_ascii=False)) and not automaton.warnings
    for text in walks(automaton, tokenizer, 30):
        adapter.validate_json(text)


@pytest.mark.parametrize("pattern", [None, r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"])
def test_a_decimal_is_a_number_or_a_string(compiled, tokenizer, pattern):
    """Some releases of pydantic give the string a pattern, and only then is every string a decimal."""
    schema = pydantic.TypeAdapter(Decimal).json_schema()
    schema["anyOf"][1] |= {"pattern": pattern} if pattern else {}
    automaton = compiled("json_schema", schema)
    assert accepts(automaton, tokenizer, '"-12.50"') and accepts(automaton, tokenizer, "-12.50")
    for text in walks(automaton, tokenizer, 30) if pattern else ():
        pydantic.TypeAdapter(Decimal).validate_json(text)


def search(validator, pattern, instance, schema):
    r"""jsonschema's own check cannot read \p{L}."""
    if isinstance(instance, str) and not regex.search(pattern, instance):
        yield jsonschema.ValidationError(f"{instance!r} does not match {pattern!r}")


@pytest.mark.parametrize("name", ZOD)
def test_zods_schemas_are_enforced(compiled, tokenizer, name):
    schema, value = ZOD[name]
    automaton = compiled("json_schema", schema)
    assert accepts(automaton, tokenizer, json.dumps(value, ensure_ascii=False)) and not automaton.warnings
    validator = jsonschema.validators.extend(jsonschema.Draft202012Validator, {"pattern": search})(schema)
    for text in walks(automaton, tokenizer, 30):
        validator.validate(json.loads(text))
