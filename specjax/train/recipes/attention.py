"""The attention of a drafter in training, which drafts from every slot of a sequence at once."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from specjax.cache.none import NoCache
from specjax.kernels.choice import Backend
from specjax.paged_attention.heads import Heads
from specjax.pytree import Struct

type Queries = Float[Array, "B T H D"]
type Keys = Float[Array, "B T Hkv D"]


class Unrolled(Struct):
    """For a one-layer EAGLE head that drafts from every slot at once, one call for each depth.

    Slot t sees the first call's slots up to t, which stand for the text so far, and slot t of each later call, which
    stand for the drafts that lead to it.
    """

    earlier: tuple[tuple[Keys, Keys], ...] = ()

    @property
    def backend(self) -> Backend:
        return "xla"

    def attend(self, layer: int, heads: Heads) -> tuple[Queries, Self]:
        queries, keys, values = heads.rotated()
        steps = (*self.earlier, (keys, values))
        mixed = _attend_to_drafts(queries, steps) if self.earlier else NoCache().attend(layer, heads)[0]
        return mixed, self.replace(earlier=steps)


class Blocks(Struct):
    """For a block drafter with a block after every slot. A row of its input holds the T blocks end to end.

    The block after slot t sees the context up to t, and the whole of itself.
    """

    context: tuple[tuple[Keys, Keys], ...]  # for each layer

    @property
    def backend(self) -> Backend:
        return "xla"

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B T*block H D"], Self]:
        batch, length = self.context[layer][0].shape[:2]
        queries, keys, values = (x.reshape(batch, length, -1, *x.shape[2:]) for x in heads.rotated())
        steps = (self.context[layer], *zip(jnp.unstack(keys, axis=2), jnp.unstack(values, axis=2), strict=True))
        # Scores are held for one place in the block at a time. Those of all places and layers would outgrow a GPU.
        at_one_place = jax.checkpoint(lambda own: _attend_to_drafts(own, steps))
        mixed = jnp.moveaxis(jax.lax.map(at_one_place, jnp.moveaxis(queries, 2, 0)), 0, 2)
        return mixed.reshape(batch, -1, *mixed.shape[3:]), self


def _attend_to_drafts(queries: Queries, steps: tuple[tuple[Keys, Keys], ...]) -> Queries:
    (keys, values), *drafts = steps
    draft_keys, draft_values = (jnp.stack(arrays, axis=3) for arrays in zip(*drafts, strict=True))
    batch, length, kv_heads, dim = keys.shape
    grouped = queries.reshape(batch, length, kv_heads, -1, dim)
    on_text = jnp.einsum("bthgd,bshd->bhgts", grouped, keys, preferred_element_type=jnp.float32)
    on_text = jnp.where(jnp.tri(length, dtype=bool), on_text, -jnp.inf)
    on_drafts = jnp.einsum("bthgd,bthjd->bhgtj", grouped, draft_keys, preferred_element_type=jnp.float32)
    weights = jax.nn.softmax(jnp.concatenate([on_text, on_drafts], axis=-1) / math.sqrt(dim)).astype(values.dtype)
    mixed = jnp.einsum("bhgts,bshd->bthgd", weights[..., :length], values)
    mixed += jnp.einsum("bhgtj,bthjd->bthgd", weights[..., length:], draft_values)
    return mixed.reshape(queries.shape)
