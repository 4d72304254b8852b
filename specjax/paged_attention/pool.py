"""The keys and values of every layer, in pages."""

from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.paged_attention.pages import SPARE_PAGE
from specjax.pytree import Struct


class Pool(Struct):
    """One array for all layers, so that committing a path is one gather and one scatter however deep the model is."""

    data: Float[Array, "layers pages 2 kv_heads page_size head_dim"]  # keys at index 0 of axis 2, values at 1

    @classmethod
    def create(cls, layers: int, pages: int, kv_heads: int, page_size: int, head_dim: int, dtype: DTypeLike) -> Self:
        return cls(jnp.zeros((layers, pages, 2, kv_heads, page_size, head_dim), dtype))

    @property
    def page_size(self) -> int:
        return self.data.shape[4]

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
        return self._flat().at[self._in_every_layer(addresses)].get(mode="promise_in_bounds")

    def fill(self, addresses: Int[Array, "B Q"], entries: Float[Array, "layers B Q 2 Hkv D"]) -> Self:
        """The inverse of `read`."""
        return self._set(self._in_every_layer(addresses), entries)

    def copy_page(self, source: Int[Array, ""], destination: Int[Array, ""]) -> Self:
        return self.replace(data=self.data.at[:, destination].set(self.data[:, source]))

    # Gathers and scatters see the pool as a matrix of head vectors. Given several index axes, XLA may choose another
    # layout for the operand, and then copies the whole pool on every round.

    def _flat(self) -> Float[Array, "vectors D"]:
        return self.data.reshape(-1, self.data.shape[-1])

    def _vectors(self, layer: Int[Array, "..."], addresses: Int[Array, "B Q"]) -> Int[Array, "... B Q 2 Hkv"]:
        _, pages, _, heads, size, _ = self.data.shape
        first = (layer * pages + addresses // size) * (2 * heads * size) + addresses % size
        return first[..., None, None] + size * jnp.arange(2 * heads).reshape(2, heads)

    def _in_every_layer(self, addresses: Int[Array, "B Q"]) -> Int[Array, "layers B Q 2 Hkv"]:
        return self._vectors(jnp.arange(len(self.data))[:, None, None], addresses)

    def _set(self, vectors: Int[Array, "..."], entries: Float[Array, "... D"]) -> Self:
        # Only writes to the spare page collide, and it does not matter which of them lands.
        flat = (
            self._flat().at[vectors].set(entries.astype(self.data.dtype), mode="promise_in_bounds", unique_indices=True)
        )
        return self.replace(data=flat.reshape(self.data.shape))
