"""Tiny random models. Tests that use the same configuration share compiled programs."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from specjax.model.families.llama import Llama, LlamaConfig

TINY = LlamaConfig(
    vocab_size=32, hidden_size=32, intermediate_size=48, num_layers=2, num_heads=4, num_kv_heads=2, head_dim=8
)


def randomised(abstract, seed=0, scale=1.0):
    """Fill a module from `nnx.eval_shape`, with matrices that keep their input's size, and vectors near one."""
    random = np.random.default_rng(seed)

    def fill(leaf):
        if leaf.ndim == 1:
            return jax.device_put((1 + 0.1 * random.standard_normal(leaf.shape)).astype(leaf.dtype))
        return jax.device_put((scale * random.standard_normal(leaf.shape) / leaf.shape[-1] ** 0.5).astype(leaf.dtype))

    return jax.tree.map(fill, abstract)


def tiny_model(seed=0, **changes):
    """Its next token depends on its whole context, so a fault in the cache changes its ids."""
    config = dataclasses.replace(TINY, **changes)
    return randomised(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))), seed, scale=1.5)


def blurred(model, amount=0.1, seed=1):
    """A copy with noise in its weights: a drafter that is often right, but not always."""
    random = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: jax.device_put(np.asarray(x) * (1 + amount * random.standard_normal(x.shape)).astype(x.dtype)), model
    )
