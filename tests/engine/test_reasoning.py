"""Grammars and stops apply to the answer, and thoughts can have a budget. The weights are random."""

import json

import jsonschema
import pytest

from specjax import RequestError, SamplingParams
from specjax.text.output_text import Text
from specjax.text.thoughts import ThoughtTracker
from specjax.text.tokenizer import Tokenizer
from tests.engine.checks import assert_pool_is_whole
from tests.tiny_tokenizers import byte_level

TABLE = byte_level().get_vocab()
SCHEMA = {"type": "array", "items": {"anyOf": [{"$ref": "#"}, {"type": "string", "maxLength": 3}]}, "maxItems": 2}


def ids(letters):
    return [TABLE[letter] for letter in letters]


@pytest.fixture(scope="module")
def llm(make_llm):
    return make_llm()


def generate(llm, **fields):
    return llm.generate("hi", SamplingParams(**{"seed": 0, "n": 4, "max_tokens": 150} | fields))


@pytest.mark.parametrize("budget", [0, 1, 9])
def test_thoughts_are_free_until_their_budget_ends_them(llm, budget):
    fields = {"ignore_eos": True, "max_tokens": 20, "bad_words": ["/"]}
    results = generate(llm, reasoning_end="</t>", thinking_token_budget=budget, **fields)
    for result, free in zip(results, generate(llm, **fields), strict=True):
        assert result.token_ids[: budget + 4] == free.token_ids[:budget] + ids("</t>")
        assert len(result.token_ids) == 20


def test_a_grammar_holds_for_the_answer_with_any_drafts_and_through_preemption(llm):
    fields = {"n": 8, "reasoning_end": "</t>", "thinking_token_budget": 130, "max_tokens": 190}
    fields |= {"json_schema": SCHEMA, "logit_bias": {TABLE["["]: 1, TABLE["]"]: 2}}
    before = llm.metrics().preemptions
    results = generate(llm, **fields)
    assert llm.metrics().preemptions > before
    assert [each.token_ids for each in results] == [each.token_ids for each in generate(llm, speculate=False, **fields)]
    ended = [result.text.partition("</t>") for result in results if result.finish_reason == "stop"]
    assert len(ended) > 3
    for thoughts, _, answer in ended:
        assert len(thoughts) > 100
        jsonschema.validate(json.loads(answer), SCHEMA)
    assert_pool_is_whole(llm)


def test_a_model_that_may_open_its_thoughts_may_also_answer_at_once(llm):
    fields = {"reasoning_start": "(", "reasoning_end": ")", "thinking_token_budget": 5, "choice": ["1", "2"]}
    parts = [result.text.rpartition(")") for result in generate(llm, n=16, **fields)]
    assert {answer.strip() for _, _, answer in parts} == {"1", "2"}
    assert {thoughts.strip()[:1] for thoughts, _, _ in parts} == {"", "("}


@pytest.mark.parametrize("stop", [{"stop": "12"}, {"stop_token_sequences": [ids("12")]}, {"stop_token_ids": ids("1")}])
def test_a_stop_counts_only_in_the_answer(llm, stop):
    fields = {"allowed_token_ids": ids("12"), "reasoning_end": "11111", "ignore_eos": True, "n": 8}
    found = 0
    for result, free in zip(generate(llm, **stop, **fields), generate(llm, **fields), strict=True):
        thoughts, end, answer = free.text.partition("11111")
        assert result.text == thoughts + end + answer.partition("1" if "stop_token_ids" in stop else "12")[0]
        found += "12" in thoughts and result.finish_reason == "stop"
    assert found


@pytest.mark.parametrize(
    ("start", "reply", "kept"),
    [
        (None, "a\nb</t>\n\nc\nd", "a\nb</t>\n\nc"),
        ("<t>", "\n<t>a\nb</t>\nc\nd", "\n<t>a\nb</t>\nc"),
        ("<t>", "a<t>\nb</t>", "a<t>"),
        ("<t>", "<b>", ""),
        ("<t>", "<t><b</t><b", "<t><b</t>"),
    ],
)
def test_a_stop_string_does_not_see_the_thoughts_or_the_space_around_them(start, reply, kept):
    tokenizer = Tokenizer(byte_level())
    text = Text(tokenizer.detokenizer([]), ["\n", "<b"], include_stop=False, thoughts=ThoughtTracker(start, "</t>"))
    streamed = ""
    for token in tokenizer.encode(reply, add_special_tokens=False):
        stop = text.push(token, may_stop=True)
        streamed += text.take()
        if stop:
            break
    assert streamed == text.whole == kept


def test_a_prefix_is_the_start_of_the_grammars_text(llm):
    results = generate(llm, grammar='start: "(" start ")" | "1"', grammar_prefix="(((1", min_tokens=2)
    assert {result.text for result in results} == {")))"}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"thinking_token_budget": 3}, "need reasoning_end"),
        ({"reasoning_start": "<t>"}, "need reasoning_end"),
        ({"reasoning_end": ""}, "reasoning_end must be a string of 1 to 64"),
        ({"reasoning_end": "</s>"}, "cannot show in this model's text"),
        ({"grammar_prefix": "a"}, "needs a grammar"),
        ({"grammar_prefix": "a", "regex": "b"}, "does not fit"),
    ],
)
def test_what_cannot_be_followed_is_refused(llm, fields, cause):
    with pytest.raises(RequestError, match=cause):
        generate(llm, **fields)
