"""Self-attention with grouped key heads. The cache does the attending."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache, CacheSpec
from specjax.model.config import ModelConfig
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.rope import Rotation
from specjax.model.parallel.mesh import AXIS
from specjax.paged_attention.heads import Heads


class Attention(nnx.Module):
    """Its sizes are the config's, so a layer with other heads is given a config that has them."""

    def __init__(
        self,
        config: ModelConfig,
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        qkv_bias: bool = False,
        out_bias: bool = False,
        qk_norm: bool = False,
        scale: float | None = None,
        inputs: int | None = None,
        sink_logits: bool = False,
    ) -> None:
        """`scale` multiplies the scores, in place of 1 / sqrt(head_dim). `inputs` is the hidden size by default.

        With `sink_logits` each head has a learned score that takes a share of its softmax, and adds nothing.
        """
        self.head_dim = config.head_dim
        self.scale = scale
        queries = Part("query heads", config.num_heads, config.head_dim)
        keys = Part("key heads", config.num_kv_heads, config.head_dim, shareable=True)
        inputs = inputs or config.hidden_size
        self.qkv = Linear(inputs, (queries, keys, keys), dtype, rngs, split="column", bias=qkv_bias)
        self.out = Linear(queries.size, config.hidden_size, dtype, rngs, split="row", bias=out_bias)
        self.q_norm = config.create_norm(dtype, config.head_dim) if qk_norm else None
        self.k_norm = config.create_norm(dtype, config.head_dim) if qk_norm else None
        self.sink_logits = nnx.Param(jnp.zeros(config.num_heads, dtype)) if sink_logits else None

    @property
    def heads(self) -> int:
        """On this device, as is `kv_heads`."""
        return self.qkv.spec.parts[0].count

    @property
    def kv_heads(self) -> int:
        return self.qkv.spec.parts[1].count

    def cache_spec(self, dtype: DTypeLike) -> CacheSpec:
        return CacheSpec(self.kv_heads, self.head_dim, np.dtype(dtype))

    def heads_of(self, projected: Float[Array, "B Q N"], rotation: Rotation) -> Heads:
        fused = projected.reshape(*projected.shape[:-1], -1, self.head_dim)
        heads = Heads.of(fused, rotation.cos, rotation.sin, self.kv_heads, self.scale)
        if self.q_norm is not None and self.k_norm is not None:
            heads = heads.replace(norms=(self.q_norm.for_kernel(), self.k_norm.for_kernel()))
        if rotation.interleaved:
            heads = heads.normed()
            rotating, values = jnp.split(heads.fused, [self.heads + self.kv_heads], axis=-2)
            heads = heads.replace(fused=jnp.concatenate([rotation.in_halves(rotating), values], axis=-2))
        if self.sink_logits is None:
            return heads
        device = 0 if self.qkv.spec.devices == 1 else lax.axis_index(AXIS)
        return heads.replace(sink_logits=self.sink_logits[...].reshape(-1, self.heads)[device])

    def mix[C: Cache](
        self, projected: Float[Array, "B Q N"], rotation: Rotation, cache: C, layer: int
    ) -> tuple[Float[Array, "B Q H*D"], C]:
        """All that lies between `qkv` and `out`."""
        mixed, cache = cache.attend(layer, self.heads_of(projected, rotation))
        return mixed.reshape(*projected.shape[:-1], -1), cache

    def __call__[C: Cache](
        self,
        x: Float[Array, "B Q K"],
        rotation: Rotation,
        cache: C,
        layer: int,
        *,
        norm: RMSNorm | None,
        residual: Float[Array, "B Q H"] | None = None,
    ) -> tuple[Float[Array, "B Q H"], C]:
        """The norm and the residual are passed in, so that the matmul kernels can take them on."""
        mixed, cache = self.mix(self.qkv(x, cache.backend, norm=norm), rotation, cache, layer)
        return self.out(mixed, cache.backend, residual=residual), cache
