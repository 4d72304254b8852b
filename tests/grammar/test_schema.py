import json
from datetime import datetime, time
from decimal import Decimal
from itertools import combinations, product

import jsonschema
import pytest

from specjax.errors import RequestError
from specjax.grammar.limits import MAX_NESTING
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
    "unknown keywords": ({"id": "x", "self": {"vendor": 1}, "maxlength": 1, "format": "color", **STRING}, ["abc"]),
    "ids": (
        {"$id": "http://a.example/top", "items": {"$ref": "n.json"}, "prefixItems": [{"$ref": "#s"}]}
        | {"$defs": {"n": {"$id": "n.json", **NULL}, "s": {"$anchor": "s", **STRING}}},
        [["a", None]],
    ),
    "long": (
        array(STRING | {"minLength": 5, "maxLength": 10_000}, minItems=3, maxItems=10_000),
        [["é" * 10_000, "abcde", "abcde"]],
    ),
    "counted pattern": (STRING | {"pattern": r"^a[b-z]*\d{3}$", "minLength": 6, "maxLength": 30}, ["abc123"]),
    "lengths with gaps": (STRING | {"pattern": "^(ab)+$|^c{5}$", "minLength": 3, "maxLength": 4}, ["abab"]),
    "long count in a pattern": (STRING | {"pattern": "^[^/]{1,60000}$"}, ["a" * 2000]),
    "strings that overlap": (
        {"anyOf": [STRING | {"maxLength": 300}, STRING | {"pattern": "^a*$", "maxLength": 9}, {"const": "ab"}]},
        ["b" * 300, "a" * 300],
    ),
    "multiples": (
        record(a=INTEGER | {"multipleOf": 7}, b={"type": "number", "multipleOf": 0.25, "maximum": 3}),
        [{"a": -7007, "b": 2.75}],
    ),
    "names": (
        {"propertyNames": {"maxLength": 3}, "patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}}
        | {"properties": {"ab": {"maximum": 6}, "long": NULL}, "additionalProperties": NULL},
        [{"ab": 5, "a": 1, "axb": 9, "b": 7.5, "c": None}],
    ),
    "counted properties": (
        {"properties": dict.fromkeys("abcd", NULL), "required": ["d"], "minProperties": 2, "maxProperties": 3},
        [dict.fromkeys("ad"), dict.fromkeys("bcd")],
    ),
    "set": (array({"enum": list("abc")}, uniqueItems=True, minItems=1), [["c", "a"], ["b", "c", "a"]]),
    "set of integers": (
        array(
            {"type": "integer", "minimum": -2, "exclusiveMaximum": 10, "multipleOf": 3}, uniqueItems=True, minItems=2
        ),
        [[9, 0], [3, 0, 9, 6]],
    ),
    "large set": (array({"enum": list(range(12))}, uniqueItems=True, maxItems=3), [[], [1, 10, 11]]),
    "overlapping oneOf": ({"oneOf": [INTEGER, {"type": "number", "maximum": 2}]}, [3, 1.5]),
    "one of two names": (
        {"properties": dict.fromkeys("abc", NULL), "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [dict.fromkeys("a"), dict.fromkeys("bc")],
    ),
    "many titled values": ({"oneOf": [{"const": n, "title": str(n)} for n in range(600)]}, [599]),
    "not these objects": ({"properties": {"a": {"enum": [1, 2]}}, "not": {"const": {"a": 1}}}, [{}, {"a": 2}]),
    "password": (STRING | {"pattern": r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,64}$"}, ["abcDEF12"]),
    "huge counts": (array(STRING | {"maxLength": 2**64}, maxItems=2**63), [["a", "b"]]),
    "not": (STRING | {"not": {"anyOf": [{"enum": ["a"]}, {"pattern": "^b"}]}}, ["", "ab"]),
    "condition": (
        record(a=INTEGER, b={})
        | {"if": {"properties": {"a": {"const": 1}}}, "then": record(a={}, b=NULL), "else": record(a={}, b=STRING)},
        [{"a": 1, "b": None}, {"a": 10, "b": ""}],
    ),
    "dependency": (
        {"properties": dict.fromkeys("ab", NULL), "dependentRequired": {"a": ["b"]}},
        [{}, dict.fromkeys("b"), dict.fromkeys("ab")],
    ),
    "enum beside others": ({"enum": ["a", "bb", [1], []], "minLength": 2, "items": NULL}, ["bb", []]),
    "any object": ({"type": "object"}, [{}, {"a": [{"b": [1, None]}], "c": "d"}]),
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_what_a_grammar_allows_is_valid(compiled, tokenizer, name):
    schema, values = SCHEMAS[name]
    automaton = compiled("json_schema", schema)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    for text in walks(automaton, tokenizer, 40):
        validator.validate(json.loads(text))
    for value, style in product(values, [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}]):
        assert accepts(automaton, tokenizer, json.dumps(value, **style))


def test_times_can_be_parsed(compiled, tokenizer):
    # jsonschema checks these two formats only with an optional package.
    for text in walks(compiled("json_schema", SCHEMAS["times"][0]), tokenizer, 100):
        value = json.loads(text)
        assert datetime.fromisoformat(value["at"]).tzinfo and time.fromisoformat(value["time"]).tzinfo


def test_every_subset_of_optional_properties_can_be_written(compiled, tokenizer):
    automaton = compiled("json_schema", {"properties": dict.fromkeys("abcde", NULL)})
    for count in range(6):
        for names in combinations("abcde", count):
            assert accepts(automaton, tokenizer, json.dumps(dict.fromkeys(names)))


def test_the_forms_of_draft_4_are_read(compiled, tokenizer):
    schema = {"items": [INTEGER | {"minimum": 1, "maximum": 2, "exclusiveMinimum": True}], "additionalItems": False}
    automaton = compiled("json_schema", schema | {"minItems": 1})
    assert {json.dumps(json.loads(text)) for text in walks(automaton, tokenizer, 20)} == {"[2]"}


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
        {"multipleOf": 3, "minimum": 14},
        {"multipleOf": 0.5, "maximum": 110, "not": {"enum": [1, 2.5, -1]}},
    ],
)
def test_numeric_bounds_are_exact(compiled, tokenizer, kind, bounds):
    schema = {"type": kind, **bounds}
    automaton, validator = compiled("json_schema", schema), jsonschema.Draft202012Validator(schema)
    for number, decimals in product(
        range(-250, 1300), range(1 if kind == "integer" else 2 if "multipleOf" in bounds else 3)
    ):
        text = str(Decimal(number).scaleb(-decimals))
        if decimals and bounds.get("multipleOf") == 3:
            continue  # whole multiples are written without a point
        assert accepts(automaton, tokenizer, text) == validator.is_valid(json.loads(text)), text


def test_whitespace_is_bounded(compiled, tokenizer):
    automaton = compiled("json_schema", array(NULL))
    assert accepts(automaton, tokenizer, f"[\n{' ' * 32}null\n]")
    for text in (f"[\n{' ' * 33}null]", "[\n\nnull]", "[  null]", " []", "[] "):
        assert not accepts(automaton, tokenizer, text)


@pytest.mark.parametrize("schema", [{}, array({"$ref": "#"}), {"anyOf": [array({"$ref": "#"}), array({}, maxItems=1)]}])
def test_values_nest_as_deeply_as_the_stack_goes(compiled, tokenizer, schema):
    automaton = compiled("json_schema", schema)
    depth = MAX_NESTING - 1
    assert accepts(automaton, tokenizer, "[" * depth + "]" * depth)
    assert not accepts(automaton, tokenizer, "[" * depth + "]" * (depth - 1))
    assert not accepts(automaton, tokenizer, "[" * (depth + 1) + "]" * (depth + 1))


def test_counts_are_exact(compiled, tokenizer):
    automaton = compiled("json_schema", array(STRING | {"minLength": 5, "maxLength": 300}, minItems=3, maxItems=70))
    for items, length in product((2, 3, 70, 71), (4, 5, 300, 301)):
        text = json.dumps(["abcde"] * (items - 1) + ["😀\n" + "a" * (length - 2)], ensure_ascii=False)
        assert accepts(automaton, tokenizer, text) == (3 <= items <= 70 and 5 <= length <= 300)


def test_a_prefix_is_where_the_automaton_starts(compiled, tokenizer):
    schema = record(a=array(STRING | {"maxLength": 3}))
    automaton = compiled("json_schema", schema, prefix='{"a": ["xy')
    assert accepts(automaton, tokenizer, 'z"]}') and not accepts(automaton, tokenizer, 'zz"]}')
    with pytest.raises(RequestError, match="grammar_prefix does not fit the grammar, from 'w' on"):
        compiled("json_schema", schema, prefix='{"a": ["xyzw')


def doubling(levels):
    references = [{"$ref": f"#/$defs/{level + 1}"} for level in range(levels)]
    definitions = {str(level): {"anyOf": [reference] * 2} for level, reference in enumerate(references)}
    return {"$defs": definitions | {str(levels): False}, "$ref": "#/$defs/0"}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$dynamicRef": "#a"}, "'\\$dynamicRef' cannot"),
        (array(STRING, uniqueItems=True, minItems=2), "'uniqueItems' cannot"),
        ({"type": "object", "minProperties": 2}, "'minProperties' cannot"),
        ({"oneOf": [record(a={"const": n}) for n in (1, 1.0)]}, "No value"),
        ({"allOf": [record(a=NULL), record(b=NULL)]}, "No value"),
        ({"pattern": "(?<=a)"}, "lookbehind"),
        ({"pattern": r"\p{Unheard}"}, "no property 'Unheard'"),
        ({"$ref": "other.json#/a"}, "'\\$ref'.*not local"),
        ({"$ref": "#/$defs/missing"}, "points to nothing"),
        (record(again={"$ref": "#"}), "No value"),
        (INTEGER | {"minimum": 1.2, "maximum": 1.8}, "No value"),
        ({"type": "text"}, "'type' must be"),
        ({"minItems": -1}, "'minItems' must be"),
        ({"items": 3}, "'items' must be"),
        (record(a="string"), "must be an object or a boolean"),
        ('{"type": ', "not valid JSON"),
        ({"const": float("nan")}, "not valid JSON"),
        ({"pattern": r"\p{L}" * 5000}, "too large"),
        (doubling(40), "too large"),
    ],
)
def test_a_refusal_names_its_cause(compiled, schema, cause):
    with pytest.raises(RequestError, match=cause):
        compiled("json_schema", schema)
