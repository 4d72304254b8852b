"""The keys and values of every layer, in pages."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Bool, Float, Int, Shaped

from specjax.kernels.device import device_profile
from specjax.paged_attention.pages import SPARE_PAGE
from specjax.pytree import Struct, static

LARGEST_CODE = {"int8": 127, "float8_e4m3fn": 448}  # of each type that makes a quantized pool
_LEAST_SCALE = 2.0**-100  # for a vector of zeros


class Pool(Struct):
    """One array for all layers, so that committing a path is one gather and one scatter however deep the model is."""

    data: Shaped[Array, "layers pages 2 kv_heads page_size head_dim"]  # keys at index 0 of axis 2, values at 1

    @staticmethod
    def create(layers: int, pages: int, kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike) -> "Pool":
        shape, dtype = (layers, pages, 2, kv_heads, page_size, head_dim), jnp.dtype(dtype)
        if dtype.name in LARGEST_CODE:
            return QuantizedPool(jnp.zeros(shape, jnp.int8), jnp.zeros(shape[:-1], jnp.bfloat16), dtype)
        return Pool(jnp.zeros(shape, dtype))

    @property
    def dtype(self) -> jnp.dtype:
        return self.data.dtype

    @property
    def page_size(self) -> int:
        return self.data.shape[4]

    @property
    def lanes(self) -> int:
        """Attention sums a row's pages in this many parts, of which each is a block's work if a GPU has few rows.

        They fix the order of its sums, so they follow neither the batch nor the context. A power of two, from 4 on.
        """
        device = device_profile()
        *_, kv_heads, _, head_dim = self.data.shape
        if not device.is_gpu:
            return 4
        room = device.sms * (2 if isinstance(self, QuantizedPool) else 1) // kv_heads
        least = 8 if head_dim <= 64 else 4  # blocks for small heads can share an SM
        return min(1 << max(room, least).bit_length() - 1, 32 if head_dim <= 128 else 16)

    def locate(self, table: Int[Array, "B P"], slots: Int[Array, "B Q"], live: Bool[Array, "B Q"]) -> Int[Array, "B Q"]:
        """The address of each slot, `page * page_size + offset`. Slots that are not live fall in the spare page."""
        column = jnp.where(live, slots // self.page_size, 0)
        page = jnp.take_along_axis(table, column, axis=1, mode="fill", fill_value=SPARE_PAGE)
        return jnp.where(live, page, SPARE_PAGE) * self.page_size + slots % self.page_size

    def write(
        self,
        layer: Int[Array, ""] | int,
        addresses: Int[Array, "B Q"],
        keys: Float[Array, "B Q Hkv D"],
        values: Float[Array, "B Q Hkv D"],
    ) -> Self:
        return self._set(self._vectors(jnp.asarray(layer), addresses), jnp.stack([keys, values], axis=-3))

    def read(self, addresses: Int[Array, "B Q"]) -> Float[Array, "layers B Q 2 Hkv D"]:
        # Without the barrier XLA may fuse this into a later write, which then needs a copy of the whole pool.
        return lax.optimization_barrier(self._get(self._in_every_layer(addresses)))

    def read_layer(self, layer: Int[Array, ""], addresses: Int[Array, "B Q"]) -> Float[Array, "B Q 2 Hkv D"]:
        return self._get(self._vectors(layer, addresses))

    def fill(self, addresses: Int[Array, "B Q"], entries: Float[Array, "layers B Q 2 Hkv D"]) -> Self:
        """The inverse of `read`."""
        return self._set(self._in_every_layer(addresses), entries)

    def tiles(self, ids: Int[Array, "..."]) -> Float[Array, "... page_size D"]:
        """Tile `((layer * pages + page) * 2 + kind) * kv_heads + head` is one head's keys or values in one page."""
        return self._get(ids, self.page_size)

    def _vectors(self, layer: Int[Array, "..."], addresses: Int[Array, "B Q"]) -> Int[Array, "... B Q 2 Hkv"]:
        _, pages, _, heads, size, _ = self.data.shape
        first = (layer * pages + addresses // size) * (2 * heads * size) + addresses % size
        return first[..., None, None] + size * jnp.arange(2 * heads).reshape(2, heads)

    def _in_every_layer(self, addresses: Int[Array, "B Q"]) -> Int[Array, "layers B Q 2 Hkv"]:
        return self._vectors(jnp.arange(len(self.data))[:, None, None], addresses)

    def _get(self, indices: Int[Array, "..."], *run: int) -> Float[Array, "... D"]:
        return _gather(self.data, indices, *run, self.data.shape[-1])

    def _set(self, vectors: Int[Array, "..."], entries: Float[Array, "... D"]) -> Self:
        return self.replace(data=_scatter(self.data, vectors, entries))


class QuantizedPool(Pool):
    """Each head vector is 8-bit codes times a scale of its own, so it does not depend on its neighbours.

    It reads as float32, in which that product is exact, and what was read is written back as the same bits.
    `data` holds the codes' bytes as int8, because on a CPU a scatter into float8 copies the whole array.
    """

    scales: BFloat16[Array, "layers pages 2 kv_heads page_size"]
    code: jnp.dtype = static()

    @property
    def dtype(self) -> jnp.dtype:
        return self.code

    def _get(self, indices: Int[Array, "..."], *run: int) -> Float[Array, "... D"]:
        codes, scales = super()._get(indices, *run).view(self.code), _gather(self.scales, indices, *run)
        return codes.astype(jnp.float32) * scales[..., None].astype(jnp.float32)

    def _set(self, vectors: Int[Array, "..."], entries: Float[Array, "... D"]) -> Self:
        entries = entries.astype(jnp.float32)
        # Rounding the scale moves the largest entry by less than half a step, so it always gets the largest code.
        scales = jnp.maximum(jnp.abs(entries).max(axis=-1) / LARGEST_CODE[self.code.name], _LEAST_SCALE)
        scales = lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
        codes = entries / scales[..., None]
        codes = (jnp.round(codes) if self.code == jnp.int8 else codes).astype(self.code).view(jnp.int8)
        return self.replace(data=_scatter(self.data, vectors, codes), scales=_scatter(self.scales, vectors, scales))


# Gathers and scatters see an array as a list of items, with one index. Given several index axes, XLA may choose another
# layout for the operand, and then copies the whole pool on every round.


def _gather(array: Array, indices: Int[Array, "..."], *item: int) -> Array:
    return array.reshape(-1, *item).at[indices].get(mode="promise_in_bounds")


def _scatter(array: Array, indices: Int[Array, "..."], items: Array) -> Array:
    # Only writes to the spare page collide, and it does not matter which of them lands.
    flat = array.reshape(-1, *items.shape[indices.ndim :]).at[indices]
    return flat.set(items.astype(array.dtype), mode="promise_in_bounds", unique_indices=True).reshape(array.shape)
