"""The one model: Llama, Qwen, Mistral and their kin differ only in their configuration."""

import dataclasses
from typing import Any, Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.model.config import LlamaConfig
from specjax.model.layers.block import Block, Cache, Embedding, Linear, RMSNorm
from specjax.model.layers.rope import Rotation
from specjax.paged_attention.pool import Pool
from specjax.pytree import rebuilt

# Tap i is the residual stream that enters layer i, and tap `num_layers` the one that leaves the last. This one is
# the state after the final norm, which the output head reads.
FINAL_STATE = -1


class ModelCache(Cache, Protocol):
    def within(self, window: int | None, sinks: int) -> Self:
        """For a layer that sees only the first `sinks` tokens and the last `window`."""


@jax.jit
def _run_layer[C: Cache](layer: Block, x: Array, rotation: Rotation, cache: C, index: int) -> tuple[Array, C]:
    """Layers differ only in their weights and their index, so one trace serves them all."""
    return layer(x, rotation, cache, index)


class Llama(nnx.Module):
    """A new model has random weights; `load_model` reads a checkpoint."""

    def __init__(self, config: LlamaConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Embedding(config.hidden_size, config.vocab_size, dtype, rngs)
        # A list, not a scan over stacked weights: a scan copies each layer's weights out of the stack.
        self.layers = nnx.List([Block(config, dtype, rngs) for _ in range(config.num_layers)])
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.head = None if config.tie_embeddings else Linear(config.hidden_size, config.vocab_size, dtype, rngs)

    @property
    def dtype(self) -> jnp.dtype:
        return self.norm.weight.dtype

    def __call__[C: ModelCache](
        self, tokens: Int[Array, "B Q"], positions: Int[Array, "B Q"], cache: C, taps: tuple[int, ...] = ()
    ) -> tuple[Float[Array, "B Q H"], Float[Array, "B Q taps H"], C]:
        """The final states, the tapped states, and the cache with these tokens in it."""
        rotation = Rotation.at(positions, self.config.rope, self.config.head_dim)
        states = [self.embedding.lookup(tokens)]
        for index, layer in enumerate(self.layers):
            if self.config.windows:
                cache = cache.within(self.config.windows[index], self.config.sinks)
            x, cache = _run_layer(layer, states[-1], rotation, cache, index)
            states.append(x)
        final = self.norm(states[-1])
        states.append(final)
        tapped = jnp.stack([states[tap] for tap in taps], axis=2) if taps else final[:, :, None][:, :, :0]
        return final, tapped, cache

    def logits(self, final: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... V"]:
        """Always float32: rounding them to bfloat16 would make ties common."""
        return (self.embedding if self.head is None else self.head)(final, backend, dtype=jnp.float32)

    def create_pool(self, num_pages: int, page_size: int) -> Pool:
        config, dtype = self.config, self.config.kv_dtype or self.dtype
        return Pool.create(config.num_layers, num_pages, config.num_kv_heads, page_size, config.head_dim, dtype)

    def configured(self, **changes: Any) -> Self:
        """A model over the same arrays, with other settings in its config."""
        copy = rebuilt(self)
        copy.config = dataclasses.replace(self.config, **changes)
        return copy
