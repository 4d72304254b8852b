"""What each row's media mean to the decoder, beyond the features that stand in for its tokens."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.paged_attention.masks import View
from specjax.pytree import Struct, static


class RowMedia(Struct):
    """A model has only the parts that it reads. One row may stand for all."""

    source_pages: Int[Array, "#B P"] | None = None  # of the encoder's output, in the pool for cross-attention
    source_lengths: Int[Array, " #B"] | None = None
    # Each run of features: its first slot, and its rows and columns. Those that are not used have none.
    blocks: Int[Array, "#B M 3"] | None = None
    both_ways: bool = static(default=False)  # whether the features of a block see each other
    # mRoPE: how many of a head's pairs turn with time, with the row and with the column. They take turns.
    rope_sections: tuple[int, ...] | None = static(default=None)
    blank: Int[Array, " #B"] | None = None  # the slot that the answer fills, after one block; see `Infilling`

    @property
    def has_own_positions(self) -> bool:
        """Whether RoPE takes `rope_positions` in place of the slots."""
        return bool(self.rope_sections) or self.blank is not None

    def row(self, index: Int[Array, ""]) -> Self:
        return jax.tree.map(lambda x: x.at[index, None].get(mode="clip"), self)

    def ahead(self, slots: Int[Array, "B Q"]) -> Int[Array, "B Q"]:
        """How many features of its own block follow each slot."""
        index, rows, columns = self._within(slots)
        size = rows * columns
        return jnp.sum(size - 1 - index, axis=-1, where=(index >= 0) & (index < size))

    def rope_positions(self, slots: Int[Array, "B Q"], pairs: int) -> Int[Array, "B Q pairs"]:
        return self._on_three_axes(slots, pairs) if self.blank is None else self._in_a_blank(slots, pairs)

    def _in_a_blank(self, slots: Int[Array, "B Q"], pairs: int) -> Int[Array, "B Q pairs"]:
        """The first half of the pairs stay at the blank through the answer, and the others count its tokens from 1."""
        assert self.blocks is not None and self.blank is not None
        in_answer = jnp.maximum(slots - self.blocks[:, :, 2] + 1, 0)
        in_context = jnp.where(in_answer > 0, self.blank[:, None], slots)
        return jnp.where(np.arange(pairs) < pairs // 2, in_context[..., None], in_answer[..., None])

    def _on_three_axes(self, slots: Int[Array, "B Q"], pairs: int) -> Int[Array, "B Q pairs"]:
        """A block takes as many positions as its longer side has features, and text has one on all three axes."""
        assert self.rope_sections is not None
        index, rows, columns = self._within(slots)
        size = rows * columns
        is_inside = (index >= 0) & (index < size)
        saved = jnp.sum(size - jnp.maximum(rows, columns), axis=-1, where=index >= size)
        time = slots - saved - jnp.sum(index, axis=-1, where=is_inside)
        row, column = (jnp.sum(each, axis=-1, where=is_inside) for each in jnp.divmod(index, jnp.maximum(columns, 1)))
        turns, axes = np.divmod(np.arange(pairs), 3)
        axes = np.where(turns < np.array(self.rope_sections)[axes], axes, 0)
        return time[..., None] + (axes == 1) * row[..., None] + (axes == 2) * column[..., None]

    def _within(self, slots: Int[Array, "B Q"]) -> tuple[Int[Array, "B Q M"], Int[Array, "B 1 M"], Int[Array, "B 1 M"]]:
        """Each slot's index in each block, and the blocks' sides."""
        assert self.blocks is not None
        start, rows, columns = jnp.unstack(self.blocks[:, None], axis=-1)
        return slots[..., None] - start, rows, columns

    def source_view(self, batch: int, queries: int) -> View:
        """Every query sees all of its row's source."""
        assert self.source_pages is not None and self.source_lengths is not None
        table = jnp.broadcast_to(self.source_pages, (batch, self.source_pages.shape[1]))
        lengths = jnp.broadcast_to(self.source_lengths, batch)
        return View(table, lengths, jnp.zeros_like(lengths), jnp.zeros((batch, queries, 1), jnp.uint32))
