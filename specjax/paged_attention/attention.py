"""The one entry point for attention over the pool: prefill chunks, plain steps and trees all come through here."""

import dataclasses
import functools
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, UInt32

from specjax.kernels.choice import Backend
from specjax.paged_attention import native, xla
from specjax.paged_attention.choice import choose_attention, choose_cache_write
from specjax.paged_attention.heads import Heads, score_scale
from specjax.paged_attention.masks import View, causal
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.windows import slide
from specjax.pytree import Struct, static


# The inner jit and the traced `layer` let every layer share one lowering of the kernel.
@functools.partial(jax.jit, static_argnames=("backend", "scale"))
def attend(
    queries: Float[Array, "B Q H D"],
    pool: Pool,
    layer: Int[Array, ""] | int,
    view: View,
    backend: Backend,
    scale: float | None = None,
    sink_logits: Float[Array, " H"] | None = None,
    distance_bias: Float[Array, "H R"] | None = None,
) -> Float[Array, "B Q H D"]:
    """Softmax attention over the slots that `view` shows. Query head h reads key head `h // (H / Hkv)`."""
    scale = score_scale(scale, queries.shape[-1])
    chosen = choose_attention(backend, pool, biased=distance_bias is not None).backend
    if chosen == "native":
        return native.attend(queries, pool, jnp.asarray(layer), view, scale, sink_logits, distance_bias)
    if chosen == "xla":
        return xla.attend(queries, pool, jnp.asarray(layer), view, scale, sink_logits, distance_bias)

    if chosen == "mosaic-sm80":
        from specjax.paged_attention.sm80.attention import attend as kernel  # Pallas takes a second to import
    else:
        from specjax.paged_attention.sm90.attention import attend as kernel

    return kernel(queries, pool, jnp.asarray(layer), view, sink_logits, scale=scale)


def store(
    heads: Heads, pool: Pool, layer: Int[Array, ""], addresses: Int[Array, "B Q"], backend: Backend
) -> tuple[Float[Array, "B Q H D"], Pool]:
    """The rotated queries, and the pool with the keys and values at these addresses."""
    chosen = choose_cache_write(backend, pool, 2 * heads.cos.shape[-1]).backend
    if chosen == "native":
        return native.store(heads, pool, layer, addresses)
    if chosen != "xla":
        from specjax.paged_attention.sm90 import store as sm90_store  # it needs nothing that Ampere lacks

        queries, data = sm90_store.store(heads, pool.data, layer, addresses)
        return queries, pool.replace(data=data)
    queries, keys, values = heads.rotated()
    return queries, pool.write(layer, addresses, keys, values)


class _Viewing(Struct):
    pool: Pool
    view: View
    near: View | None = dataclasses.field(default=None, kw_only=True)  # what the next layer sees in place of `view`

    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        """For a layer that sees only the first `sinks` tokens and the last `window`."""
        if window is None:
            return self.replace(near=None)
        lanes = 1 if self.view.order is None else self.pool.lanes
        return self.replace(near=slide(self.view, window, sinks, self.pool.page_size, lanes))


class PagedCache(_Viewing):
    """A pool made ready for one forward pass: where the new keys and values go, and what each query sees."""

    addresses: Int[Array, "B Q"]
    backend: Backend = static()

    @classmethod
    def extend(
        cls,
        pool: Pool,
        table: Int[Array, "B P"],
        backend: Backend,
        *,
        prefix: Int[Array, " B"],
        live: Int[Array, " B"],
        mask: UInt32[Array, "B Q W"] | int,
        offset: Int[Array, ""] | int = 0,
    ) -> Self:
        """Write the first `live` of Q new entries from slot `prefix + offset` on. A row with none reads nothing.

        `mask` covers the slots from `prefix` on, of which `offset` are already written. An integer Q means causal.
        """
        mask = causal(len(prefix), mask) if isinstance(mask, int) else mask
        index = jnp.arange(mask.shape[1])
        addresses = pool.locate(table, prefix[:, None] + offset + index, index < live[:, None])
        view = View(table, jnp.where(live > 0, prefix, 0), jnp.where(live > 0, offset + live, 0), mask)
        return cls(pool, view, addresses, backend)

    def attend(self, layer: Int[Array, ""] | int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        # With the index opaque, all layers have the same kernels, which XLA then compiles once.
        index = jax.lax.optimization_barrier(jnp.int32(layer))
        queries, pool = store(heads, self.pool, index, self.addresses, self.backend)
        view = self.near or self.view
        mixed = attend(queries, pool, index, view, self.backend, *heads.options)
        return mixed, self.replace(pool=pool)


class ReadOnlyCache(_Viewing):
    """For a second pass over tokens that the pool holds already."""

    backend: Backend = static()

    def attend(self, layer: Int[Array, ""] | int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]:
        view = self.near or self.view
        return attend(self.rotated_queries(heads), self.pool, layer, view, self.backend, *heads.options), self

    def rotated_queries(self, heads: Heads) -> Float[Array, "B Q H D"]:
        """With the first pass's bits. The cache write sums a norm in its own order, so it runs again, on a copy."""
        if heads.norms is None:
            return heads.rotated()[0]
        page = jax.tree.map(lambda array: jnp.zeros_like(array[:1, :1]), self.pool)
        return store(heads, page, jnp.int32(0), jnp.zeros(heads.fused.shape[:2], jnp.int32), self.backend)[0]
