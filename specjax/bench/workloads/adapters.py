"""LoRA adapters with random weights, in as many slots as an engine would have."""

import jax.numpy as jnp

from specjax.bench.workloads.arrays import random_array
from specjax.model.adapters.lora import Adapters, adaptable_layers
from specjax.model.target import Target

_SCALE = 0.002  # so that no activation overflows


def random_adapters(target: Target, slots: int, rank: int) -> Adapters:
    down = {}
    up = {}
    for path, layer in adaptable_layers(target).items():
        down[path] = _SCALE * random_array((slots, layer.rows(rank), layer.spec.inputs), target.dtype)
        up[path] = _SCALE * random_array((slots, layer.rows(rank), layer.spec.outputs), target.dtype)
    return Adapters(down, up)


def with_adapters(target: Target, adapters: Adapters, batch: int) -> Target:
    """The rows take the slots in turn."""
    slots = max(map(len, adapters.down.values()), default=1)
    return adapters.apply(target, jnp.arange(batch) % slots)
