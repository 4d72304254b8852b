"""`logit_bias` and `allowed_token_ids`."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from specjax.decode.controls.base import Lean, Shaper
from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits
from specjax.paged_attention.masks import unpack


class Bias(Shaper):
    token_ids: Int[Array, "B K"]
    amounts: Float[Array, "B K"]  # padded with 0
    allowed: UInt32[Array, "B V/32"]  # one bit for each token

    def __call__(self, logits: Logits, history: History) -> Logits:
        return logits + self._offset(logits.shape[-1])[:, None]

    def lean(self, lean: Lean, history: History) -> Lean:
        return lean.replace(offset=lean.offset + self._offset(lean.offset.shape[-1]))

    def _offset(self, width: int) -> Float[Array, "B V"]:
        offset = jnp.where(unpack(self.allowed, width), 0.0, -jnp.inf)
        ids = jnp.where(self.amounts == 0, width, self.token_ids)
        return offset.at[jnp.arange(len(offset))[:, None], ids].add(self.amounts, mode="drop")
