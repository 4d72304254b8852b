"""Random mixes of controls and batch mates, under every drafter, in a pool so small that requests are preempted."""

import dataclasses
import functools
import re
import string

import numpy as np
import pytest
import scipy.special
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from specjax import LLM, GenerationError, RequestError, SamplingParams, load_model
from specjax.decode import DraftModel, DynamicTree
from tests.decode.cases import Case
from tests.decode.test_every_drafter import CASES
from tests.engine.checks import assert_pool_is_whole, no_compiling
from tests.engine.plain_decoding import LENGTH, decode, teacher_forced
from tests.model.test_families import FOLDERS
from tests.tiny_models import blurred, tiny_model

LETTERS = ["", *string.ascii_letters]
PATTERNS = ["(abc|ba)*cc", "[ab]{3}cabcab[abc]{0,30}", "(a[bc]+){2,9}"]


def gemma():
    model = load_model(FOLDERS["gemma3_text"], "float32").configured(eos_token_ids=())
    return model, DraftModel(DynamicTree(depth=3, top_k=2, size=7), blurred(model, 0.02))


BY_NAME = {case.name: case for case in [*CASES, Case("plain", lambda: (tiny_model(), None)), Case("gemma", gemma)]}
# Each mix has every control. CI runs it with a drafter that reads states, one that replays prefixes, and two tables.
QUICK = ("eagle-3", "sparse", "gemma")
EVERY = [pytest.param(name, marks=[] if name in QUICK else [pytest.mark.slow]) for name in BY_NAME]


@functools.lru_cache(3)
def engine(name):
    model, drafter = BY_NAME[name].build()
    table = dict(zip(["</s>", *LETTERS[1:]], range(model.config.vocab_size), strict=False))
    letters = Tokenizer(models.BPE(table, []))
    letters.pre_tokenizer, letters.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters, eos_token="</s>")
    sizes = {"max_model_len": LENGTH, "max_num_seqs": 4, "kv_cache_tokens": 384}
    llm = LLM(model, drafter, tokenizer=tokenizer, adaptive=False, **sizes)
    llm._runner._group_size = 3  # as on a GPU, short prompts share a pass
    llm._runner.levels.bucket = lambda rows: 4  # one program in place of two
    llm.warm_up()
    return model, llm


def draw(random, vocab_size):
    def tokens(least, most):
        return random.integers(1, vocab_size, random.integers(least, most + 1)).tolist()

    def word(size):
        return random.integers(1, 4, size).tolist()

    options = [
        {"temperature": 0},
        {"temperature": random.uniform(0.3, 2)},
        {"top_k": int(random.integers(1, 9))},
        {"top_p": 0.85},
        {"min_p": 0.1},
        {"top_p": 0.9, "top_p_decay": 0.8, "top_p_min": 0.3, "top_p_reset_token_id": 2},
        {"repetition_penalty": random.uniform(0.8, 1.6)},
        {"presence_penalty": random.uniform(-1, 1)},
        {"frequency_penalty": random.uniform(0, 0.5)},
        {"logit_bias": {token: random.uniform(0, 4) for token in (1, 2, 3)}},
        {"allowed_token_ids": [1, 2, 3, 0, *tokens(0, 4)]},
        {"min_tokens": int(random.integers(1, 20))},
        {"no_repeat_ngram_size": int(random.integers(3, 7))},
        {"bad_words": [word(2), word(3), tokens(2, 3)]},
        {"stop": ["".join(LETTERS[token] for token in word(size)) for size in (3, 4)]},
        {"stop_token_ids": tokens(1, 1)},
        {"stop_token_sequences": [word(3), word(4)]},
        {"include_stop_str_in_output": True},
        {"logprobs": int(random.integers(4))},
        {"logprobs": 3, "logprobs_mode": "processed_logprobs"},
        {"prompt_logprobs": 1},
        {"return_generation_logits": True},
        {"return_prompt_logits": True},
        {"n": 2},
        {"regex": str(random.choice(PATTERNS))},
        {"speculate": False},
    ]
    settings = {
        "seed": int(random.integers(2**32)),
        "max_tokens": int(random.integers(20, 90) if random.random() < 0.7 else 140),
    }
    share = random.choice([0, 0.15, 0.3])
    for option in options:
        settings |= option if random.random() < share else {}
    if "regex" not in settings and random.random() < 0.6:
        settings["ignore_eos"] = True
    prompt = [1, 2, 3] * int(random.choice([0, 0, 15, 30])) + tokens(1, 12)
    return prompt, SamplingParams(**settings | {"max_tokens": min(settings["max_tokens"], LENGTH - len(prompt))})


def is_taken(llm, prompt, params):
    """Controls that are sure to conflict are refused; test_conflicts.py checks which."""
    try:
        return bool(llm._input_processor.requests(prompt, params))
    except RequestError:
        return False


def assert_logprobs(found, tokens, distributions, top):
    assert [each.token_id for each in found] == tokens
    for each, expected in zip(found, distributions, strict=False):
        best = [token for token in np.argsort(-expected)[:top] if expected[token] > -np.inf]
        assert list(each.top) == best
        np.testing.assert_allclose([each.logprob, *each.top.values()], expected[[each.token_id, *best]], atol=2e-4)


def assert_scores(model, result, params, expected):
    prompt, logits = result.prompt_token_ids, teacher_forced(model, result.prompt_token_ids + result.token_ids)
    if params.logprobs is not None:
        assert_logprobs(result.logprobs, result.token_ids, expected.logprobs, params.logprobs)
        assert result.cumulative_logprob == pytest.approx(sum(each.logprob for each in result.logprobs))
    if params.prompt_logprobs is not None:
        assert result.prompt_logprobs[0] is None
        assert_logprobs(result.prompt_logprobs[1:], prompt[1:], scipy.special.log_softmax(logits, axis=-1), 1)
    if params.return_prompt_logits:
        np.testing.assert_allclose(result.prompt_logits, logits[: len(prompt)], atol=2e-4)
    if params.return_generation_logits:
        np.testing.assert_allclose(
            result.generation_logits, logits[len(prompt) - 1 :][: len(result.token_ids)], atol=2e-4
        )


@pytest.mark.parametrize("name", EVERY)
def test_any_mix_of_controls_gives_plain_decoding_and_compiles_nothing(name):
    model, llm = engine(name)
    random = np.random.default_rng(0)
    # The first three cannot all reach their ends in the pool, whatever the timing, so one is preempted.
    endless = {"max_tokens": 150, "frequency_penalty": 0.1, "logprobs": 1, "regex": "(a[bc]+c){99}"}
    drawn = [([1], SamplingParams(seed=seed, **endless)) for seed in range(3)]
    drawn += [draw(random, model.config.vocab_size) for _ in range(90)]
    drawn = [each for each in drawn if is_taken(llm, *each)]
    assert len(drawn) > 85
    with no_compiling():
        try:
            results = llm.generate(*zip(*drawn, strict=True))
        except GenerationError as error:
            results = error.results

    samples = [(prompt, params, sample) for prompt, params in drawn for sample in range(params.n)]
    for result, (prompt, params, sample) in zip(results, samples, strict=True):
        automaton, guess = (
            llm._input_processor.requests(prompt, params)[0].automaton,
            result.token_ids if result else [],
        )
        expected = decode(model, LETTERS, prompt, params, sample, automaton, guess)
        assert (result is None) == (expected is None), params
        if result:
            assert (result.token_ids, result.text, result.finish_reason) == (
                expected.token_ids,
                expected.text,
                expected.finish_reason,
            ), params
            assert sum(size * count for size, count in enumerate(result.stats.run_lengths, 1)) == len(guess)
            assert_scores(model, result, params, expected)
            if params.regex and result.finish_reason == "stop" and result.stop_reason is None:
                assert re.fullmatch(params.regex, result.text)

    assert_pool_is_whole(llm)
    metrics = llm.metrics()
    assert sum(map(bool, results)) > 70 and metrics.preemptions > 0 and metrics.cached_tokens > 0
    assert metrics.accepted > 100 or name == "plain"


@pytest.mark.parametrize("name", EVERY)
def test_a_cached_prefix_gives_the_drafts_of_a_cold_one(name):
    """The prompts part just before a page's edge, at it, and just after it."""
    model, llm = engine(name)
    base = np.random.default_rng(1).integers(1, model.config.vocab_size, 140).tolist()
    params = SamplingParams(seed=0, max_tokens=40, ignore_eos=True, cache_salt="warm")
    for shared, cached in ((127, 64), (128, 64), (129, 128)):
        llm.release_cache()  # or so small a pool would evict the pages behind a window
        llm.generate([base], dataclasses.replace(params, max_tokens=1))  # a longer reply would give a lookup drafts
        prompt = [*base[:shared], base[shared] % 3 + 1, *base[:2]]
        [warm] = llm.generate([prompt], params)
        [cold] = llm.generate([prompt], dataclasses.replace(params, cache_salt=f"cold {shared}"))
        assert (warm.cached_tokens, cold.cached_tokens) == (cached, 0)
        assert (warm.token_ids, warm.stats) == (cold.token_ids, cold.stats)


def test_a_stop_at_every_offset_of_a_run_ends_everything_there():
    _, llm = engine("eagle-3")
    params = SamplingParams(seed=1, max_tokens=14, logprobs=1, no_repeat_ngram_size=1, logit_bias={0: -100})
    [whole] = llm.generate([[1]], params)
    assert len(whole.stats.run_lengths) == 5  # a run of the full depth

    for end in range(2, 13):
        ids = whole.token_ids[:end]
        stops = {"stop": whole.text[end - 2 : end], "stop_token_ids": ids[-1:], "stop_token_sequences": [ids[-2:]]}
        [cut] = llm.generate([[1]], dataclasses.replace(params, max_tokens=end))
        for (kind, stop), silent in zip(stops.items(), (2, 1, 2), strict=True):
            for most in (end - 1, end, 14):
                deltas = list(llm.stream([1], dataclasses.replace(params, max_tokens=most, **{kind: stop})))
                result = deltas[-1].result
                assert "".join(delta.text for delta in deltas) == result.text
                assert [each for delta in deltas for each in delta.logprobs] == result.logprobs
                assert sum(sum(delta.drafted) for delta in deltas) == result.stats.accepted
                if most < end:
                    assert (result.text, result.finish_reason) == (whole.text[:most], "length")
                else:
                    assert (result.text, result.finish_reason) == (whole.text[: end - silent], "stop")
                    assert (result.token_ids, result.logprobs, result.stats) == (ids, cut.logprobs, cut.stats)
