"""What each row's media mean to the decoder, beyond the features that stand in for its tokens."""

from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.paged_attention.masks import View
from specjax.pytree import Struct


class RowMedia(Struct):
    """A model has only the parts that it reads. One row may stand for all."""

    source_pages: Int[Array, "#B P"] | None = None  # of the encoder's output, in the pool for cross-attention
    source_lengths: Int[Array, " #B"] | None = None

    def row(self, index: Int[Array, ""]) -> Self:
        return jax.tree.map(lambda x: x.at[index, None].get(mode="clip"), self)

    def source_view(self, batch: int, queries: int) -> View:
        """Every query sees all of its row's source."""
        assert self.source_pages is not None and self.source_lengths is not None
        table = jnp.broadcast_to(self.source_pages, (batch, self.source_pages.shape[1]))
        lengths = jnp.broadcast_to(self.source_lengths, batch)
        return View(table, lengths, jnp.zeros_like(lengths), jnp.zeros((batch, queries, 1), jnp.uint32))
