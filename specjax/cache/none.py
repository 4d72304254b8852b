"""No cache at all, for a whole sequence that passes at once, as in training."""

from typing import Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.cache.recurrent import FromZeros
from specjax.kernels.choice import Backend
from specjax.kernels.device import device_profile
from specjax.paged_attention.heads import Heads
from specjax.pytree import Struct, static


class NoCache(Struct, FromZeros):
    """Each token sees those before it, and nothing is kept."""

    window: int | None = static(default=None)
    sinks: int = static(default=0)

    @property
    def backend(self) -> Backend:
        return "xla"

    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        return self.replace(window=window, sinks=sinks)

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B T H D"], Self]:
        queries, keys, values = heads.rotated()
        _, length, _, head_dim = queries.shape
        mask = None
        implementation: Literal["cudnn", "xla"] = "xla"
        if self.window is not None and self.window < length:
            slots = jnp.arange(length)
            mask = ((slots[:, None] - slots < self.window) | (slots < self.sinks))[None, None]
        elif device_profile().has_cudnn_attention and queries.dtype == jnp.bfloat16 and head_dim in (64, 128):
            implementation = "cudnn"
        mixed = jax.nn.dot_product_attention(
            queries, keys, values, mask=mask, scale=heads.scale, is_causal=True, implementation=implementation
        )
        return mixed, self
