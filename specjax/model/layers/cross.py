"""A layer of the decoder of an encoder-decoder model. It attends to its own tokens, and then to the encoder's."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.cache.spec import Cache, CacheSpec
from specjax.model.layers.block import Chains, Hidden, Layer, Mix, if_whole
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.norm import normalized
from specjax.model.layers.plain import PlainConfig, PlainMLP, link_after
from specjax.model.layers.rope import Rotation
from specjax.paged_attention.attention import attend
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool
from specjax.pytree import Struct


class Source(Struct):
    """What every layer of one pass reads beside its cache."""

    pool: Pool  # each layer's keys and values of the encoder's output
    view: View
    distance_bias: Float[Array, "H R"] | None


class CrossBlock(Layer):
    source: Source | None  # set for each pass

    def __init__(self, config: PlainConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        heads = Part("heads", config.heads, config.head_dim)

        def into_heads(count: int) -> Linear:
            return Linear(config.width, [heads] * count, dtype, rngs, split="column", bias=config.biases)

        def out_of_heads() -> Linear:
            return Linear(heads.size, config.width, dtype, rngs, split="row", bias=config.biases)

        self.config = config
        self.norm = config.create_norm(dtype)
        self.qkv = into_heads(3)
        self.out = out_of_heads()
        self.cross_norm = config.create_norm(dtype)
        self.cross_q = into_heads(1)
        self.cross_kv = into_heads(2)
        self.cross_out = out_of_heads()
        self.mlp = PlainMLP(config, dtype, rngs, split=True)
        self.source = nnx.data(None)

    @property
    def heads(self) -> int:
        """On this device."""
        return self.qkv.spec.parts[0].count

    def cache_spec(self, dtype: DTypeLike) -> CacheSpec:
        return CacheSpec(self.heads, self.config.head_dim, np.dtype(dtype))

    def source_entries(self, encoded: Float[Array, "S H"]) -> Float[Array, "S 2 heads D"]:
        return self.cross_kv(encoded[None], "xla").reshape(len(encoded), 2, self.heads, -1)

    def chains(self) -> Chains | None:
        if self.config.post_norm:
            return None
        return if_whole(
            (link_after(self.norm, self.qkv),),
            (self.out.link(residual=True), link_after(self.cross_norm, self.cross_q)),
            (self.cross_out.link(residual=True), *self.mlp.links()),
        )

    def mixes(self) -> tuple[Mix, ...]:
        return self._to_itself, self._to_source

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        backend = cache.backend
        halves = (self.norm, self.qkv, self.out), (self.cross_norm, self.cross_q, self.cross_out)
        for (norm, into, out), mix in zip(halves, self.mixes(), strict=True):
            normed = normalized(norm, x, backend)
            mixed, cache = mix(into(normed, backend), rotation, cache, layer)
            x = out(mixed, backend, residual=normed if self.config.post_norm else x)
        with jax.named_scope("mlp"):
            return self.mlp(x, backend), cache

    @jax.named_scope("attention")
    def _to_itself[C: Cache](self, projected: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        assert self.source is not None
        heads = Heads.of(self._by_head(projected), rotation.cos, rotation.sin, self.heads, self.config.scale)
        mixed, cache = cache.attend(layer, heads.replace(distance_bias=self.source.distance_bias))
        return mixed.reshape(*projected.shape[:-1], -1), cache

    @jax.named_scope("cross_attention")
    def _to_source[C: Cache](self, projected: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        source = self.source
        assert source is not None
        index = jax.lax.optimization_barrier(jnp.int32(layer))
        mixed = attend(self._by_head(projected), source.pool, index, source.view, cache.backend, self.config.scale)
        return mixed.reshape(projected.shape), cache

    def _by_head(self, projected: Hidden) -> Float[Array, "B Q heads D"]:
        return projected.reshape(*projected.shape[:-1], -1, self.config.head_dim)
