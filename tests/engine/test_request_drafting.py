"""A request's own number of drafts, static tree and thresholds, and drafts from the earlier replies of its scope."""

import dataclasses

import numpy as np
import pytest

from specjax import LLM, DrafterConfig, RequestError, SamplingParams
from specjax.engine.scheduler import reply_cache
from tests.engine.checks import no_compiling, outputs
from tests.tiny_models import blurred

PARAMS = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
TREE = [[0], [1], [0, 0], [0, 1], [1, 0], [0, 0, 0]]


def with_(**changes):
    return dataclasses.replace(PARAMS, **changes)


def static_engine(model, choices=TREE, **options):
    drafter = DrafterConfig(blurred(model, 0.03), choices=choices)
    return LLM(model, drafter, adaptive=False, max_num_seqs=1, max_model_len=60, **options)


def test_each_row_of_a_batch_has_its_own_drafts_and_the_same_text_with_no_compile(make_llm):
    llm = make_llm()
    usual = llm.generate(["a"] * 4, PARAMS)
    llm.generate(["a"], PARAMS)
    own = [with_(num_speculative_tokens=2), with_(tree_choices=[[0], [1]]), with_(num_speculative_tokens=0), PARAMS]
    with no_compiling():
        results = llm.generate(["a"] * 4, own)
    assert outputs(results) == outputs(usual) and results[3].stats == usual[3].stats
    two, shallow, none, _ = (result.stats for result in results)
    assert two.drafted == 2 * two.rounds and two.accepted and none.drafted == 0
    assert len(shallow.acceptance_by_depth) == 1 and shallow.rounds < shallow.drafted <= 2 * shallow.rounds


@pytest.mark.slow
@pytest.mark.parametrize(
    ("acceptance", "engines", "own"),
    [
        ("shared-noise", [[0], [2], [0, 0], [2, 0], [2, 1], [2, 1, 0]], [[2], [2, 1], [2, 1, 0]]),
        ("shared-noise", TREE, [[0], [1], [0, 0], [1, 0]]),
        ("rejection", TREE, [[0], [0, 0], [0, 0, 0]]),
    ],
)
def test_a_requests_tree_drafts_as_an_engine_with_that_tree(model, acceptance, engines, own):
    [expected] = static_engine(model, own, acceptance=acceptance).generate([[1, 2]], with_(temperature=0))
    llm = static_engine(model, engines, acceptance=acceptance)
    [result] = llm.generate([[1, 2]], with_(temperature=0, tree_choices=own))
    assert (result.token_ids, result.stats) == (expected.token_ids, expected.stats)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "own"),
    [
        ("threshold", {"accept_threshold_single": 0.001, "accept_threshold_accumulated": 0.5}),
        ("typical", {"posterior_threshold": 0.02, "posterior_alpha": 1}),
    ],
)
def test_a_requests_thresholds_act_as_an_engines(model, rule, own):
    [expected] = static_engine(model, acceptance=f"{rule}:{','.join(map(str, own.values()))}").generate([[1]], PARAMS)
    llm = static_engine(model, acceptance=rule)
    [usual] = llm.generate([[1]], PARAMS)
    with no_compiling():
        [result] = llm.generate([[1]], with_(**own))
    assert result.token_ids == expected.token_ids != usual.token_ids


@pytest.mark.parametrize(
    ("acceptance", "own", "message"),
    [
        ("shared-noise", {"num_speculative_tokens": 7}, "at most 6 drafts"),
        ("shared-noise", {"num_speculative_tokens": 1, "speculate": False}, "cannot go with speculate=False"),
        ("shared-noise", {"tree_choices": [0]}, "lists of ranks"),
        ("shared-noise", {"tree_choices": [[0, 0]]}, "needs its parent"),
        ("shared-noise", {"tree_choices": [[2]]}, "3 ranks, and this engine's drafter has at most 2"),
        ("shared-noise", {"tree_choices": [[0] * depth for depth in range(1, 5)]}, "4 levels"),
        ("shared-noise", {"tree_choices": [[1], [1, 1]]}, r"\[1, 1\], which this engine's static tree lacks"),
        ("rejection", {"tree_choices": [[1]]}, "may skip no rank"),
        ("shared-noise", {"posterior_alpha": 0.5}, "whose acceptance rule is typical"),
        ("typical", {"accept_threshold_single": 0.5}, "whose acceptance rule is threshold"),
        ("typical", {"posterior_alpha": 0}, "above 0 and at most 1"),
    ],
)
def test_what_the_engine_cannot_honour_is_refused(model, acceptance, own, message):
    with pytest.raises(RequestError, match=message):
        static_engine(model, acceptance=acceptance).generate([[1]], with_(**own))


def test_suffix_drafts_from_earlier_replies_of_its_own_scope_alone(model):
    llm = LLM(model, "suffix", adaptive=False, max_num_seqs=1, max_model_len=150)

    def rounds(salt, **changes):
        [result] = llm.generate([[1, 2]], with_(cache_salt=salt, **changes))
        texts.append(result.token_ids)
        return result.stats.rounds

    texts = []
    first = rounds("alice")
    assert first > 30 and rounds("alice") < 10
    assert rounds("bob") == rounds(None) == first
    assert rounds("alice", prediction=[3] * 20) < 10
    llm.release_cache()
    assert rounds("alice") == first and texts == [texts[0]] * 6


@pytest.mark.parametrize("options", [{"enable_prefix_caching": False}, {"acceptance": "typical"}])
def test_no_reply_is_kept_without_the_prefix_cache_or_where_it_would_change_the_text(model, options):
    assert not any(request.recalls for request in LLM(model, "suffix", **options)._requests([1], with_(n=2)))


def test_the_reply_cache_keeps_the_latest_tokens_of_the_latest_scopes(monkeypatch):
    monkeypatch.setattr(reply_cache, "_TOKENS_PER_SCOPE", 4)
    monkeypatch.setattr(reply_cache, "_MOST_SCOPES", 2)
    cache = reply_cache.ReplyCache()
    for salt, tokens in [(b"a", [1, 2, 3]), (b"b", [9]), (b"a", [4, 5]), (b"c", list(np.arange(9)))]:
        cache.add(salt, tokens)
    found = [cache.latest(*each).tolist() for each in [(b"a", 9), (b"a", 2), (b"a", 0), (b"b", 9), (b"c", 9)]]
    assert found == [[2, 3, 4, 5], [4, 5], [], [], [5, 6, 7, 8]]
