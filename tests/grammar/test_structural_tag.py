import re
from itertools import product

import pytest

from specjax.errors import RequestError
from specjax.grammar import SchemaError
from tests.grammar_walks import accepts

NULL = {"type": "json_schema", "json_schema": {"type": "null"}}
REFUSED = {"type": "json_schema", "json_schema": {"$ref": "elsewhere.json"}}
TAGS = [
    {"begin": "<<a", "content": {"type": "const_string", "value": "1"}, "end": ">"},
    {"type": "tag", "begin": "<<b", "content": {"type": "any_text"}, "end": ">"},
]
TAG, TEXT = "<<(?:a1|b[^>]*)>", "(?:(?!<<).)*"


@pytest.mark.parametrize(
    ("format_", "pattern"),
    [
        ({"type": "any_text", "excludes": ["<<a", "a1"]}, "(?:(?!<<a|a1).)*"),
        ({"type": "plus", "content": {"type": "regex", "pattern": "a1?"}}, "(?:a1?)+"),
        ({"type": "tags_with_separator", "tags": TAGS, "separator": "1"}, f"(?:{TAG}(?:1{TAG})*)?"),
        ({"type": "triggered_tags", "triggers": ["<<"], "tags": TAGS}, f"(?:{TEXT}{TAG})*{TEXT}"),
        ({"type": "triggered_tags", "triggers": ["<<"], "tags": TAGS, "at_least_one": True}, f"(?:{TAG}{TEXT})+"),
        ({"type": "triggered_tags", "triggers": ["<<"], "tags": TAGS, "stop_after_first": True}, f"{TEXT}(?:{TAG})?"),
    ],
)
def test_a_format_allows_what_its_regex_does(compiled, tokenizer, format_, pattern):
    automaton = compiled("structural_tag", {"type": "structural_tag", "format": format_})
    for text in ("".join(each) for count in range(6) for each in product(["<", "<<b>", "a", "1", ">"], repeat=count)):
        assert accepts(automaton, tokenizer, text) == bool(re.fullmatch(pattern, text)), text


def test_a_refused_schema_gives_way_to_its_fallback_or_is_pointed_out(compiled, tokenizer):
    format_ = {"type": "sequence", "elements": [NULL, REFUSED | {"fallback": NULL}]}
    assert accepts(compiled("structural_tag", format_), tokenizer, "nullnull")
    with pytest.raises(SchemaError, match="not local") as caught:
        compiled("structural_tag", {"type": "or", "elements": [format_, REFUSED]})
    assert caught.value.index == 2


@pytest.mark.parametrize(
    ("format_", "cause"),
    [
        ("[", "not valid JSON"),
        ({"type": ["regex"]}, "with a 'type' of"),
        ({"type": "regex"}, "regex lacks 'pattern'"),
        ({"type": "any_text", "exclude": []}, "no field 'exclude'"),
        ({"type": "any_text", "excludes": [""]}, "not empty"),
        ({"type": "triggered_tags", "triggers": ["["], "tags": TAGS}, "must begin with one of the triggers"),
        ({"type": "const_string", "value": "\ud800"}, "surrogate"),
        ({"type": "any_text", "excludes": ["ab" * 100_000]}, "too large"),
        ({"type": "or", "elements": []}, "No text fits"),
    ],
)
def test_a_refusal_names_its_cause(compiled, format_, cause):
    with pytest.raises(RequestError, match=cause):
        compiled("structural_tag", format_)
