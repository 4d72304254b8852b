"""Every drafter through the engine and the Mosaic kernels, in bfloat16."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import LLM, DrafterConfig, SamplingParams
from specjax.decode import Sampling
from specjax.engine import gears
from specjax.model.dflash import random_dflash
from specjax.model.eagle import random_eagle
from specjax.model.medusa import random_medusa
from tests.decode.reference import logits_of
from tests.tiny_models import blurred, tiny_model

pytestmark = pytest.mark.gpu

# With a vocabulary this small, even a random drafter is often right.
SHAPE = {"vocab_size": 16, "hidden_size": 512, "intermediate_size": 1024, "num_layers": 6, "head_dim": 128}
NETWORKS = {
    "model": lambda target: blurred(target),
    "eagle1": lambda target: random_eagle(target.config, jnp.bfloat16, version=1),
    "eagle3": lambda target: random_eagle(target.config, jnp.bfloat16),
    "medusa": lambda target: random_medusa(target.config, jnp.bfloat16),
    "dflash": lambda target: random_dflash(target.config, jnp.bfloat16),
}


@pytest.mark.parametrize(
    "text",
    [
        "model,depth=4,top_k=3",
        "eagle1,window=100",
        "eagle3,lookup=suffix",
        "medusa",
        "dflash,tree_size=32",
        "ngram,min_match=1",
        "self,budget=64,selection=snapkv",
    ],
)
def test_each_token_is_the_targets_choice_or_within_rounding_of_it(text, monkeypatch):
    monkeypatch.setattr(gears, "_BATCH_BUCKETS", ())  # one program in place of two
    target, config = tiny_model(**SHAPE), DrafterConfig.parse(text)
    target = jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), target)
    if config.source in NETWORKS:
        config = dataclasses.replace(config, source=NETWORKS[config.source](target))
    llm = LLM(target, config, dtype="bfloat16", backend="mosaic", adaptive=False, max_num_seqs=3, max_model_len=512)

    random, temperatures = np.random.default_rng(0), [0, 1, 0.7]
    prompts = [random.integers(16, size=length).tolist() for length in (1, 60, 120)]
    params = [
        SamplingParams(temperature=t, seed=7, max_tokens=400 - len(p))
        for t, p in zip(temperatures, prompts, strict=True)
    ]
    results = llm.generate(prompts, params)
    assert sum(result.stats.accepted for result in results) > 50

    tokens = np.array([result.prompt_token_ids + result.token_ids for result in results])
    sampling = Sampling.create(3, temperature=np.array(temperatures), seed=7)
    scores = np.asarray(sampling.noisy(sampling.tempered(logits_of(target, tokens[:, :-1])), 1 + np.arange(399)[None]))
    shortfall = scores.max(axis=-1) - np.take_along_axis(scores, tokens[:, 1:, None], axis=-1)[..., 0]
    generated = np.concatenate([row[len(prompt) - 1 :] for row, prompt in zip(shortfall, prompts, strict=True)])
    print(text, "largest shortfall:", generated.max(), "exact:", np.mean(generated == 0))
    assert generated.max() < 0.3  # the logits have a spread of 1.5
    assert np.mean(generated == 0) > 0.93
