"""Seeded random schemas that mix every keyword, against jsonschema."""

import json
import random

import jsonschema
import pytest

from specjax.errors import RequestError
from tests.grammar_walks import walks

VALUES = [None, True, 0, 1, 2.5, -3, "", "a", "ab", "b1", [], [1], ["a", "a"], {}, {"a": 1}, {"b": "a"}]
PATTERNS = ["^a", "b$", r"\d", "^[ab]{1,3}$", "^(?!a)."]
TYPES = ["object", "array", "string", "number", "integer", "boolean", "null"]


def random_schema(rng, depth, inside=False):
    """Only `inside` an object or an array may it refer to the whole, or a validator would never end."""

    def part():
        return random_schema(rng, depth - 1, inside)

    def member():
        return random_schema(rng, depth - 1, True)

    def some(options):
        return rng.sample(options, rng.randint(1, 3))

    if rng.random() < 0.1:
        return rng.choice([True, True, False, {"$ref": "#"} if inside else {}])
    makers = {
        "type": lambda: some(TYPES),
        "enum": lambda: rng.sample(VALUES, 6),
        "required": lambda: some("abc")[:2],
        "pattern": lambda: rng.choice(PATTERNS),
        "multipleOf": lambda: rng.choice([2, 3, 0.5]),
        "uniqueItems": lambda: True,
        "dependentRequired": lambda: {"a": ["b"]},
        **dict.fromkeys(["minimum", "exclusiveMaximum"], lambda: rng.choice([-1, 1, 2.5])),
        **dict.fromkeys(["minLength", "minItems", "minProperties"], lambda: rng.choice([1, 1, 2, 5])),
        **dict.fromkeys(["maxLength", "maxItems", "maxProperties", "maxContains"], lambda: rng.choice([0, 1, 2, 6])),
    }
    nested = {
        "properties": lambda: {name: member() for name in some("abc")},
        "patternProperties": lambda: {rng.choice(PATTERNS): member()},
        "dependentSchemas": lambda: {"b": part()},
        "prefixItems": lambda: [member(), member()],
        **dict.fromkeys(["items", "contains", "additionalProperties", "propertyNames"], member),
        **dict.fromkeys(["unevaluatedItems", "unevaluatedProperties"], member),
        **dict.fromkeys(["anyOf", "oneOf", "allOf"], lambda: [part(), part()]),
        "not": part,
    }
    schema = {name: makers[name]() for name in rng.sample(list(makers), rng.randint(1, 3))}
    if depth:
        schema |= {name: nested[name]() for name in rng.sample(list(nested), rng.randint(1, 3))}
        schema |= {"if": part(), "then": part(), "else": part()} if rng.random() < 0.1 else {}
    return schema


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 20))])
def test_whatever_is_allowed_is_valid_and_can_be_finished(compiled, tokenizer, seed):
    rng = random.Random(seed)
    accepted = 0
    for _ in range(80):
        schema = random_schema(rng, 2)
        try:
            automaton = compiled("json_schema", schema)
        except RequestError:
            continue
        accepted += 1
        validator = jsonschema.Draft202012Validator(schema)
        for text in walks(automaton, tokenizer, 8):
            assert validator.is_valid(json.loads(text)), (schema, text)
    assert accepted > 40  # the others have no value, or are refused
