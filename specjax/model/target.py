"""What the rest of specjax asks of a language model. Nothing outside `model/` knows more of one than this."""

from typing import Any, Protocol, Self, runtime_checkable

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.cache.spec import LayerSpec, ModelCache
from specjax.kernels.choice import Backend
from specjax.model.config import ModelConfig
from specjax.model.layers.linear import Embedding, Linear
from specjax.model.layers.norm import RMSNorm
from specjax.paged_attention.pool import Pool

# Tap i is the residual stream that enters layer i, and tap `num_layers` the one that leaves the last. This one is
# the state after the final norm, which the output head reads.
FINAL_STATE = -1


@runtime_checkable
class Target(Protocol):
    """A Flax NNX module, and so a pytree. `Transformer` is one. A draft model is a target too."""

    config: ModelConfig
    embedding: Embedding
    norm: RMSNorm  # the final one
    head: Linear | None  # None if it is the embedding

    @property
    def dtype(self) -> jnp.dtype: ...

    @property
    def output_head(self) -> Linear: ...

    def cache_specs(self) -> tuple[LayerSpec, ...]:
        """One for each layer, and None for a layer that keeps nothing."""

    def create_pool(self, num_pages: int, page_size: int) -> Pool:
        """One pool for all its layers, as a drafter needs."""

    def embed(self, tokens: Int[Array, "B Q"]) -> Float[Array, "B Q H"]: ...

    def __call__[C: ModelCache](
        self, tokens: Int[Array, "B Q"], positions: Int[Array, "B Q"], cache: C, taps: tuple[int, ...] = ()
    ) -> tuple[Float[Array, "B Q H"], Float[Array, "B Q taps H"], C]:
        """The final states, the tapped states, and the cache with these tokens in it."""

    def logits(self, final: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... V"]:
        """Always float32: rounding them to bfloat16 would make ties common."""

    def local_logits(self, final: Float[Array, "... H"], backend: Backend) -> Float[Array, "... D"]:
        """Those of the tokens that this device has, which may run on past the vocabulary."""

    def configured(self, **changes: Any) -> Self:
        """A model over the same arrays, with other settings in its config."""


def soft_cap(logits: Float[Array, "..."], cap: float | None) -> Float[Array, "..."]:
    """What is not finite stays so: a token that is ruled out, or an overflow."""
    return logits if cap is None else jnp.where(jnp.isfinite(logits), cap * jnp.tanh(logits / cap), logits)
