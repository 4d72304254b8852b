"""Every drafter through the engine and the Mosaic kernels, in bfloat16."""

import dataclasses
import math
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax import LLM, DrafterConfig, SamplingParams
from specjax.decode import Sampling
from specjax.engine.executor import programs
from specjax.engine.setup.loaded_model import LoadConfig
from specjax.model.draft.dflash import random_dflash
from specjax.model.draft.eagle import random_eagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.parallel.mesh import make_mesh
from specjax.model.quantize import quantize
from tests.decode.reference import logits_of
from tests.tiny_loras import write_lora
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
def test_each_token_is_the_targets_choice_or_within_rounding_of_it(text):
    check(text, rounded_model())


def test_through_sliding_windows():
    check("model,depth=4,top_k=3", rounded_model().configured(windows=(70, 20) * 3, sinks=3))


def test_under_shard_map(monkeypatch):
    monkeypatch.setattr(LoadConfig, "mesh", property(lambda _: make_mesh(min(jax.device_count(), 2))))
    check("eagle1,window=100", rounded_model())


def test_with_an_adapter(tmp_path):
    target = rounded_model()
    merged = write_lora(tmp_path / "a", target, 0, scale=0.02)
    check("eagle3", target, expected=merged, lora=tmp_path / "a", max_loras=2, max_prompt_vectors=1)


@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_with_packed_weights(scheme):
    check("self,quantization=int4,depth=3", quantize(rounded_model(), scheme))


@pytest.mark.parametrize("dtype", ["int8", "fp8"])
def test_with_a_quantized_cache(dtype):
    """The reference has no such cache, and float8 keeps four bits of a value where bfloat16 keeps eight."""
    check("eagle3", rounded_model(), margin=0.3 if dtype == "int8" else 1, exact=0.85, kv_cache_dtype=dtype)


def rounded_model():
    return jax.tree.map(lambda x: x.astype(jnp.bfloat16).astype(jnp.float32), tiny_model(**SHAPE))


def copies_of_pools(runner):
    """In the round that has run. XLA makes them without a word, and only the speed shows it."""
    state = runner.device.state
    sizes = {pool.data.addressable_shards[0].data.size for pool in (state.pools[0], state.memory.pool) if pool}
    hlo = programs.burst.lower(*runner._burst_arguments((), 3, 0, 0)).compile().as_text()
    copies = re.findall(r"\[([\d,]+)\]\S* copy\(", hlo)
    return [shape for shape in copies if math.prod(map(int, shape.split(","))) in sizes]


def check(text, target, *, expected=None, lora=None, margin=0.3, exact=0.93, backend="mosaic", **options):
    config = DrafterConfig.parse(text)
    if config.source in NETWORKS:
        config = dataclasses.replace(config, source=NETWORKS[config.source](target))
    options |= {"dtype": "bfloat16", "backend": backend, "adaptive": False, "max_num_seqs": 3, "max_model_len": 512}
    llm = LLM(target, config, **options)
    llm._runner.levels.bucket = lambda rows: 3  # one program in place of two
    if lora:
        llm.load_lora("a", lora)

    random, temperatures = np.random.default_rng(0), [0, 1, 0.7]
    prompts = [random.integers(16, size=length).tolist() for length in (1, 60, 120)]
    params = [
        SamplingParams(temperature=t, seed=7, lora=lora and "a", max_tokens=400 - len(p))
        for t, p in zip(temperatures, prompts, strict=True)
    ]
    results = llm.generate(prompts, params)
    assert sum(result.stats.accepted for result in results) > 50
    assert not copies_of_pools(llm._runner)

    tokens = np.array([result.prompt_token_ids + result.token_ids for result in results])
    sampling = Sampling.create(3, temperature=np.array(temperatures), seed=7)
    scores = np.asarray(
        sampling.noisy(sampling.tempered(logits_of(expected or target, tokens[:, :-1])), 1 + np.arange(399)[None])
    )
    shortfall = scores.max(axis=-1) - np.take_along_axis(scores, tokens[:, 1:, None], axis=-1)[..., 0]
    generated = np.concatenate([row[len(prompt) - 1 :] for row, prompt in zip(shortfall, prompts, strict=True)])
    print(text, "largest shortfall:", generated.max(), "exact:", np.mean(generated == 0))
    assert generated.max() < margin  # the logits have a spread of 1.5
    assert np.mean(generated == 0) > exact
