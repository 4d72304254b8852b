"""The log-probabilities of chosen tokens, and of their best rivals."""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.select import top_k
from specjax.kernels.invariant import logsumexp
from specjax.pytree import Struct, static


class Logprobs(Struct):
    chosen: Float[Array, "B Q"]
    top_ids: Int[Array, "B Q top"]  # best first
    top: Float[Array, "B Q top"]

    @classmethod
    def of(cls, logits: Logits, tokens: Int[Array, "B Q"], top: int) -> Self:
        total = logsumexp(logits)
        chosen = jnp.take_along_axis(logits, tokens[..., None], axis=-1, mode="clip")
        best, ids = top_k(logits, max(top, 1))
        return cls((chosen - total)[..., 0], ids[..., :top], (best - total)[..., :top])

    @classmethod
    def zeros(cls, batch: int, width: int, top: int) -> Self:
        shape = batch, width, top
        return cls(jnp.zeros(shape[:2], jnp.float32), jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))


class Scoring(Struct):
    """Which rows want the logprobs of their tokens."""

    wanted: Bool[Array, " B"]
    processed: Bool[Array, " B"]  # those of the distribution that was sampled, and not the model's own
    top: int = static()
