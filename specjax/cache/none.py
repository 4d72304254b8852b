"""No cache at all, for a whole sequence that passes at once, as in training."""

import dataclasses
from typing import Literal, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.cache.recurrent import FromZeros
from specjax.kernels.choice import Backend
from specjax.kernels.device import device_profile
from specjax.paged_attention.heads import Heads, score_scale
from specjax.pytree import Struct, static


class WholeSequence(Struct, FromZeros):
    """Each token sees those before it, and as many after it as `ahead` says."""

    ahead: Int[Array, "B T"] | None = dataclasses.field(default=None, kw_only=True)


class NoCache(WholeSequence):
    """Nothing is kept."""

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
        if heads.sink_logits is not None:
            return self._with_sink_logits(queries, keys, values, heads.scale, heads.sink_logits), self
        if self.ahead is not None:
            seen = jnp.arange(length) <= (jnp.arange(length) + self.ahead)[:, None, :, None]
            return jax.nn.dot_product_attention(queries, keys, values, mask=seen, scale=heads.scale), self
        mask = None
        bias = None
        implementation: Literal["cudnn", "xla"] = "xla"
        if self.window is not None and self.window < length:
            mask = self._seen(length)[None, None]
        elif heads.distance_bias is not None:
            back = jnp.arange(length)[:, None] - jnp.arange(length)
            bias = heads.distance_bias.at[:, jnp.abs(back)].get(mode="clip")[None]
        elif device_profile().has_cudnn_attention and queries.dtype == jnp.bfloat16 and head_dim in (64, 128):
            implementation = "cudnn"
        mixed = jax.nn.dot_product_attention(
            queries, keys, values, bias, mask=mask, scale=heads.scale, is_causal=True, implementation=implementation
        )
        return mixed, self

    def _seen(self, length: int) -> Bool[Array, "T T"]:
        slots = jnp.arange(length)
        back = slots[:, None] - slots
        return (back >= 0) & ((back < (self.window or length)) | (slots < self.sinks))

    def _with_sink_logits(
        self,
        queries: Float[Array, "B T H D"],
        keys: Float[Array, "B T Hkv D"],
        values: Float[Array, "B T Hkv D"],
        scale: float | None,
        sink_logits: Float[Array, " H"],
    ) -> Float[Array, "B T H D"]:
        """`dot_product_attention` can return the softmax's sum, but passes no gradient through it."""
        batch, length, kv_heads, head_dim = keys.shape
        grouped = queries.reshape(batch, length, kv_heads, -1, head_dim)
        scores = jnp.einsum("bqhgd,bshd->bhgqs", grouped, keys, preferred_element_type=jnp.float32)
        scores = jnp.where(self._seen(length), scores * score_scale(scale, head_dim), -jnp.inf)
        sinks = jnp.broadcast_to(sink_logits.reshape(kv_heads, -1, 1, 1), (*scores.shape[:-1], 1))
        weights = jax.nn.softmax(jnp.concatenate([scores, sinks], axis=-1))[..., :-1]
        return jnp.einsum("bhgqs,bshd->bqhgd", weights.astype(values.dtype), values).reshape(queries.shape)
