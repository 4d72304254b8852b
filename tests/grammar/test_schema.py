import json
import re
from datetime import datetime, time
from decimal import Decimal
from itertools import combinations, product

import jsonschema
import pytest

from specjax.errors import RequestError
from specjax.grammar import escape, schema_regex
from tests.grammar_walks import accepts, walks

STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items, **keywords):
    return {"type": "array", "items": items, **keywords}


PETS = {"cat": record(kind={"const": "cat"}, lives=INTEGER), "dog": record(kind={"enum": ["dog"]}, name=STRING)}
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/a~1b"}, NULL]}}, "required": ["next"]}

# Each schema comes with values that must be possible, so that a grammar cannot pass by allowing little.
SCHEMAS = {
    "record": (
        record(name=STRING, score={"type": "number"}, ok={"type": "boolean"}) | {"title": "T", "x-order": 1},
        [{"name": 'é😀 "\\\n\x01', "score": -1.5e-30, "ok": True}],
    ),
    "nullable": (record(a={"type": ["string", "null"]}, b={"anyOf": [INTEGER, NULL]}), [{"a": None, "b": 0}]),
    "optional": (
        {"properties": {"a": INTEGER, 'b".': NULL, "c": INTEGER, "no": False}, "required": ['b".']},
        [{'b".': None}, {"a": 1, 'b".': None, "c": 2}],
    ),
    "unlisted name": ({"type": "object", "required": ["id"], "additionalProperties": INTEGER}, [{"id": 3}]),
    "map": ({"type": "object", "additionalProperties": array(INTEGER)}, [{}, {"a": [], "b": [1, 2]}]),
    "no arguments": ({"type": "object", "properties": {}}, [{}]),
    "enum": ({"enum": ["a.b", "a", 1, 12, None, 'x"\n']}, ["a.b", "a", 1, 12, None, 'x"\n']),
    "typed enum": ({"type": "integer", "enum": [1, True, "1", 1.5, 2.0]}, [1, 2.0]),
    "bounded array": (array(NULL, minItems=2, maxItems=3, uniqueItems=False), [[None] * 2, [None] * 3]),
    "tuple": (array(False, prefixItems=[INTEGER, STRING, NULL], minItems=2), [[1, ""], [1, "", None]]),
    "head and tail": (array(NULL, prefixItems=[INTEGER], maxItems=3), [[], [1], [1, None, None]]),
    "lengths": (STRING | {"minLength": 2, "maxLength": 4}, ["ab", '\n"\\a']),
    "pattern with quotes": (STRING | {"pattern": r"^[^a]\W.\s$"}, ['"\\"\n', "b!c "]),
    "unanchored pattern": (STRING | {"pattern": r"^a|\d{2}|(z$)"}, ["ax", "x12y", "xz"]),
    "pattern and lengths": (STRING | {"pattern": "^#[a-f]+$", "minLength": 3, "maxLength": 4}, ["#ab", "#abc"]),
    "formats": (
        record(**{name: STRING | {"format": name} for name in ("date", "uuid", "ipv4", "email")}),
        [
            {
                "date": "2024-02-29",
                "uuid": "-".join("a" * n for n in (8, 4, 4, 4, 12)),
                "ipv4": "255.0.1.20",
                "email": "a.b@c.de",
            }
        ],
    ),
    "times": (
        record(at=STRING | {"format": "date-time"}, time=STRING | {"format": "time"}),
        [{"at": "1999-12-31T23:59:59.5+01:00", "time": "00:00:00Z"}],
    ),
    "url": (STRING | {"format": "uri", "minLength": 1, "maxLength": 2083}, ["https://a.example/b?c=%20"]),
    "bounds": (
        record(a=INTEGER | {"minimum": -12, "maximum": 130}, b={"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
        [{"a": -12, "b": 0.001}, {"a": 130, "b": 1.0}],
    ),
    "tagged union": (
        {"$defs": PETS, "oneOf": [{"$ref": f"#/$defs/{name}"} for name in PETS], "discriminator": {}},
        [{"kind": "cat", "lives": 9}, {"kind": "dog", "name": "Rex"}],
    ),
    "siblings": (
        {"$defs": {"n": {"type": "number"}}, "allOf": [{"$ref": "#/$defs/n", "maximum": 9}, INTEGER]}
        | {"anyOf": [{"minimum": 7}, {"exclusiveMaximum": -3}]},
        [7, 9, -4],
    ),
    "recursive": ({"$defs": {"a/b": NODE}, "$ref": "#/$defs/a~1b"}, [{"next": {"next": {"next": None}}}]),
    "open value": (record(a={}), [{"a": {"b": [1, "c"]}}, {"a": 1.5}]),
    "any object": ({"type": "object"}, [{}, {"a": [{"b": [1, None]}], "c": "d"}]),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_what_a_grammar_allows_is_valid(compiler, tokenizer, name):
    schema, values = SCHEMAS[name]
    automaton = compiler.json_schema(schema)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for text in walks(automaton, tokenizer, 40):
        validator.validate(json.loads(text))
    for value, style in product(values, [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]):
        assert accepts(automaton, tokenizer, json.dumps(value, **style))


def test_times_can_be_parsed(compiler, tokenizer):
    # jsonschema checks these two formats only with an optional package.
    for text in walks(compiler.json_schema(SCHEMAS["times"][0]), tokenizer, 100):
        value = json.loads(text)
        assert datetime.fromisoformat(value["at"]).tzinfo and time.fromisoformat(value["time"]).tzinfo


def test_every_subset_of_optional_properties_can_be_written():
    regex = re.compile(schema_regex({"properties": dict.fromkeys("abcde", NULL)}))
    for count in range(6):
        for names in combinations("abcde", count):
            assert regex.fullmatch(json.dumps(dict.fromkeys(names)))


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "bounds",
    [
        {"minimum": 0},
        {"exclusiveMaximum": 0},
        {"minimum": -101, "maximum": 19},
        {"exclusiveMinimum": 9, "exclusiveMaximum": 100},
        {"minimum": 0.1, "maximum": 12.35},
        {"exclusiveMinimum": -2.3, "maximum": -0.07, "minimum": -50},
    ],
)
def test_numeric_bounds_are_exact(kind, bounds):
    schema = {"type": kind, **bounds}
    regex, validator = re.compile(schema_regex(schema)), jsonschema.Draft202012Validator(schema)
    for number, decimals in product(range(-250, 1300), range(3 if kind == "number" else 1)):
        text = str(Decimal(number).scaleb(-decimals))
        assert bool(regex.fullmatch(text)) == validator.is_valid(json.loads(text)), text


def test_whitespace_and_open_nesting_are_bounded(compiler, tokenizer):
    def fits(schema, text):
        return accepts(compiler.json_schema(schema), tokenizer, text)

    assert fits(array(NULL), "[\n    null\n]")
    assert not any(fits(array(NULL), text) for text in ("[\n     null]", "[\n\nnull]", "[  null]", " []", "[] "))
    assert fits({"type": "object"}, '{"a": [[[1]]]}')
    assert not fits({"type": "object"}, '{"a": [[[[1]]]]}')
    assert fits(record(a={}), '{"a": [[1]]}')
    assert not fits(record(a={}), '{"a": [[[1]]]}')


def test_a_schema_goes_between_tags_in_a_regex(compiler, tokenizer):
    call = escape("<call>\n") + schema_regex({"type": ["boolean", "null"]}) + escape("\n</call>")
    automaton = compiler.regex(f"(?:{call})+")
    assert accepts(automaton, tokenizer, "<call>\ntrue\n</call><call>\nnull\n</call>")
    assert not accepts(automaton, tokenizer, "<call>\ntrue")


def doubling(levels):
    references = [{"$ref": f"#/$defs/{level + 1}"} for level in range(levels)]
    definitions = {str(level): {"anyOf": [reference] * 2} for level, reference in enumerate(references)}
    return {"$defs": definitions | {str(levels): False}, "$ref": "#/$defs/0"}


UNENFORCED = "not if multipleOf uniqueItems contains patternProperties propertyNames minProperties dependentRequired"


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        *[
            (record(a={keyword: 1}), re.escape(f"'{keyword}' cannot"))
            for keyword in [*UNENFORCED.split(), "$id", "maxlength"]
        ],
        ({"oneOf": [INTEGER, {"type": "number"}]}, "'oneOf'"),
        ({"oneOf": [record(a=STRING), record(a={"const": "x"})]}, "'oneOf'"),
        ({"oneOf": [record(a={"const": n}) for n in (1, 1.0)]}, "'oneOf'"),
        ({"allOf": [{"maxLength": 1}, {"maxLength": 2}]}, "'maxLength'.*'allOf'"),
        ({"allOf": [record(a=NULL), record(b=NULL)]}, "'additionalProperties'"),
        ({"enum": ["a", "bb"], "minLength": 2}, "'minLength'.*'enum'"),
        ({"format": "ipv6"}, "'format' 'ipv6'"),
        ({"format": "date", "pattern": "^1"}, "'pattern'.*'format'"),
        ({"pattern": "a+", "maxLength": 3}, "'maxLength'.*'pattern'"),
        ({"pattern": "(?=a)"}, "lookahead"),
        ({"$ref": "other.json#/a"}, "'\\$ref'.*not local"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        (record(again={"$ref": "#"}), "No value"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "No value"),
        ({"type": "text"}, "'type' must be"),
        ({"minItems": -1}, "'minItems' must be"),
        ({"items": [STRING]}, "'items' must be"),
        (record(a="string"), "must be an object or a boolean"),
        ('{"type": ', "not valid JSON"),
        ({"const": float("nan")}, "not valid JSON"),
        (doubling(40), "too large"),
    ],
)
def test_a_refusal_names_its_cause(schema, cause):
    with pytest.raises(RequestError, match=cause):
        schema_regex(schema)
