"""Any two controls work together, or are refused by name."""

import pytest

from specjax import GenerationError, RequestError, SamplingParams
from tests.engine.checks import no_compiling
from tests.tiny_tokenizers import EOS, byte_level

TABLE = byte_level().get_vocab()
YES_OR_NO = {"choice": ["yes", "no"]}


def ids(letters):
    return [TABLE[letter] for letter in letters]


@pytest.fixture(scope="module")
def llm(make_llm):
    return make_llm()


@pytest.mark.parametrize(
    ("controls", "cause"),
    [
        (YES_OR_NO | {"min_tokens": 5}, r"grammar \(choice\) and min_tokens\.$"),
        (YES_OR_NO | {"min_tokens": 3, "stop_token_ids": ids("s")}, "min_tokens with stop_token_ids"),
        (YES_OR_NO | {"allowed_token_ids": [EOS, *ids("yen")]}, r"\(choice\) and allowed_token_ids\.$"),
        (YES_OR_NO | {"allowed_token_ids": ids("yesno")}, "allowed_token_ids. A grammar ends with the EOS"),
        ({"regex": "[12]", "bad_words": ["1", "2"]}, r"\(regex\) and bad_words"),
        ({"json_schema": {"type": "boolean"}, "min_tokens": 6}, r"\(json_schema\) and min_tokens"),
        ({"allowed_token_ids": [EOS], "min_tokens": 1}, "by allowed_token_ids together with min_tokens"),
        ({"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 1}, "min_tokens with stop_token_ids"),
        (
            {"allowed_token_ids": [9], "bad_words": [[9]], "min_tokens": 1},
            r"allowed_token_ids together with bad_words\.",
        ),
        ({"allowed_token_ids": [9, 10], "no_repeat_ngram_size": 2}, "no_repeat_ngram_size=2 .* allowed_token_ids"),
    ],
)
def test_a_sure_conflict_is_refused_before_it_runs(llm, controls, cause):
    with no_compiling(), pytest.raises(RequestError, match=cause) as caught:
        llm.generate("hi", SamplingParams(**controls))
    assert not isinstance(caught.value, GenerationError)


def test_a_token_map_is_one_more_such_control(make_llm):
    llm = make_llm(None, token_map=ids("ab"))
    for controls in (YES_OR_NO, {"allowed_token_ids": ids("c")}):
        with pytest.raises(RequestError, match="token_map"):
            llm.submit("hi", SamplingParams(**controls))


@pytest.mark.parametrize(
    ("controls", "texts"),
    [
        (YES_OR_NO | {"min_tokens": 3}, {"yes"}),
        (YES_OR_NO | {"allowed_token_ids": [EOS, *ids("yeno")]}, {"no"}),
        ({"regex": "1(23|45)", "bad_words": ["3"]}, {"145"}),
        ({"regex": "1{1,9}2", "min_tokens": 9}, {"1" * 8 + "2", "1" * 9 + "2"}),
        ({"regex": "1{60}", "allowed_token_ids": ids("1"), "max_tokens": 4}, {"1111"}),
        ({"regex": "12", "allowed_token_ids": ids("12"), "stop": "2"}, {"1"}),
        ({"allowed_token_ids": ids("1"), "no_repeat_ngram_size": 3, "max_tokens": 3}, {"111"}),
    ],
)
def test_otherwise_both_hold(llm, controls, texts):
    assert {result.text for result in llm.generate("hi", SamplingParams(n=8, seed=0, **controls))} <= texts


@pytest.mark.parametrize(
    ("controls", "cause"),
    [
        ({"regex": "1111", "no_repeat_ngram_size": 2}, r"2 tokens, .* no_repeat_ngram_size together with the grammar"),
        ({"regex": "123", "bad_words": ["23"]}, r"2 tokens, .* bad_words together with the grammar \(regex\)"),
    ],
)
def test_a_dead_end_that_only_running_shows_is_the_callers_error_and_names_its_controls(llm, controls, cause):
    with pytest.raises(GenerationError, match=cause) as caught:
        llm.generate("hi", SamplingParams(**controls))
    assert isinstance(caught.value, RequestError)


def test_a_top_p_of_zero_keeps_the_best_token_alone(llm):
    scored = {"logprobs": 3, "logprobs_mode": "processed_logprobs"}
    [greedy] = llm.generate("hi", SamplingParams(temperature=0))
    [best] = llm.generate("hi", SamplingParams(top_p=0, temperature=2, **scored))
    assert best.token_ids == greedy.token_ids
    assert [each.top for each in best.logprobs] == [{token: 0} for token in best.token_ids]
