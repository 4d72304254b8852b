"""Predicted outputs, with a model that is made to write a known text."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest

from specjax import LLM, DrafterConfig, RequestError, SamplingParams
from specjax.engine.requests import input_processor
from specjax.model.draft.eagle import random_eagle
from tests.engine.checks import assert_pool_is_whole
from tests.tiny_models import tiny_model

VOCAB, PROMPT = 320, [1, 2, 3]
TEXT = np.random.default_rng(0).permutation(np.arange(4, VOCAB))[:150].tolist()  # so that a lookup finds nothing
PARAMS = SamplingParams(max_tokens=len(TEXT), ignore_eos=True)
MODEL = tiny_model(vocab_size=VOCAB, max_positions=400)


def engine(drafter, **options):
    def dictate(logits, seen):
        wanted = jnp.array(TEXT).at[seen.length - len(PROMPT)].get(mode="clip")
        return jnp.where(jnp.arange(VOCAB) == wanted, logits, -jnp.inf)

    sizes = {"max_num_seqs": 1, "max_model_len": len(PROMPT) + len(TEXT) + 90}
    options["enable_prefix_caching"] = False  # or a lookup would find the text among its earlier replies
    return LLM(MODEL, drafter, adaptive=False, logits_processors=[dictate], **sizes | options)


@pytest.fixture(scope="module")
def llm():
    return engine("suffix")


def rounds(llm, prediction):
    [result] = llm.generate([PROMPT], dataclasses.replace(PARAMS, prediction=prediction))
    assert result.token_ids == TEXT
    assert_pool_is_whole(llm)
    return result.stats.rounds


def test_a_right_prediction_fills_every_round_from_the_first(llm):
    assert (rounds(llm, None), rounds(llm, TEXT), rounds(llm, TEXT + TEXT)) == (150, 9, 9)


@pytest.mark.parametrize(
    ("prediction", "most"),
    [
        pytest.param(TEXT[:40] + TEXT[45:], 9 + 6, id="five tokens are inserted"),
        pytest.param(TEXT[:40] + [0] * 15 + TEXT[40:], 9 + 1, id="fifteen are deleted"),
        pytest.param([0, 0, *TEXT[2:70], 0, *TEXT[71:]], 9 + 4, id="the first two and another are replaced"),
        pytest.param(TEXT[:60], 4 + 90, id="it ends early"),
        pytest.param(TEXT[::-1], 150, id="it is wrong"),
    ],
)
def test_drafting_picks_up_again_after_an_edit(llm, prediction, most):
    assert rounds(llm, prediction) <= most


@pytest.mark.slow
@pytest.mark.parametrize("top_k", [1, 3])
def test_beside_a_heads_chain_or_tree(top_k):
    llm = engine(DrafterConfig(random_eagle(MODEL.config, "float32"), depth=4, top_k=top_k))
    assert rounds(llm, TEXT) == 30


def test_a_bad_prediction_is_refused_and_one_without_a_drafter_is_reported(llm, caplog):
    with pytest.raises(RequestError, match="In prediction, the token id 320"):
        rounds(llm, [VOCAB])
    with pytest.raises(RequestError, match="prediction must be a string or a list of token ids"):
        SamplingParams(prediction=[0.5])
    input_processor._warn_of_unused_prediction.cache_clear()
    engine(None)._requests(PROMPT, dataclasses.replace(PARAMS, prediction=TEXT))
    assert "A prediction is used only with a drafter" in caplog.text
