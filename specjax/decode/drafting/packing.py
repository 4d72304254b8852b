"""A batch's trees share one budget of nodes, and the target's matmuls run on those alone.

Where a pass is bound by arithmetic, a padded node costs as much as a live one. Packed, a row with nothing to draft
costs one token, and the rest of its share goes to the rows and branches that are likeliest to be accepted.
"""

from typing import Self

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.cache.paged import GroupedCache
from specjax.cache.spec import CacheSpec
from specjax.decode.drafting.expert_cost import ExpertCost
from specjax.decode.rows import Rows
from specjax.decode.tree import Tree
from specjax.kernels.choice import Backend
from specjax.kernels.gather import take
from specjax.model.target import Target
from specjax.paged_attention.heads import Heads
from specjax.pytree import Struct

_UNKNOWN_CHANCE = 0.5  # of a draft given its parent, for a drafter that gives none
_BENEFIT_OF_THE_DOUBT = 2  # rounds


def can_pack(target: Target) -> bool:
    """Only plain attention is spread back into rows. A mixture of experts skips padding by itself."""
    return all(isinstance(spec, CacheSpec) for spec in target.cache_specs()) and ExpertCost.of(target) is None


def likeliest_of_batch(tree: Tree, rows: Rows, budget: int) -> Tree:
    """The running rows' roots, and the likeliest drafts, by the drafter's word and its record in each row."""
    index = jnp.arange(tree.size)
    if tree.chances is None:
        chances = _UNKNOWN_CHANCE ** tree.depths()
    else:
        chances = take(tree.chances, tree.lineage()).min(axis=-1)  # rounding may put a child above its parent
    accepted = rows.counts.accepted_by_depth[:, :1] + _BENEFIT_OF_THE_DOUBT
    offered = rows.counts.offered_by_depth[:, :1] + _BENEFIT_OF_THE_DOUBT
    is_draft = (index > 0) & (index < tree.live[:, None]) & rows.running[:, None]
    scores = jnp.where(is_draft, jnp.nan_to_num(chances) * accepted / offered, -1).ravel()

    # Ties go to the lower index, so a parent ranks ahead of its children.
    places = jnp.arange(len(scores))
    ahead = (scores > scores[:, None]) | ((scores == scores[:, None]) & (places < places[:, None]))
    ranks = ahead.sum(axis=1).reshape(is_draft.shape)
    return tree.only((index == 0) | (is_draft & (ranks < budget - rows.running.sum())))


def within_budget(tree: Tree, running: Bool[Array, " B"], budget: int) -> Tree:
    """The last rows lose their last nodes, if there are too many."""
    drafts = jnp.where(running, tree.live - 1, 0)
    room = budget - running.sum() - (jnp.cumsum(drafts) - drafts)
    return tree.replace(live=1 + jnp.clip(room, 0, drafts))


class Packing(Struct):
    """Between rows of N nodes, and one row with the live nodes of them all. Padding on either side repeats a node."""

    places: Int[Array, "B N"]
    sources: Int[Array, " M"]  # counted through the rows

    @classmethod
    def of(cls, live: Int[Array, " B"], size: int, budget: int) -> Self:
        ends = jnp.cumsum(live)
        starts = ends - live
        packed = jnp.arange(budget)
        row = jnp.minimum(jnp.sum(ends <= packed[:, None], axis=1), len(live) - 1)
        sources = row * size + jnp.minimum(packed - starts[row], size - 1)
        return cls(jnp.minimum(starts[:, None] + jnp.arange(size), budget - 1), sources)

    def pack(self, x: Array) -> Array:
        return x.reshape(self.places.size, *x.shape[2:]).at[self.sources].get(mode="promise_in_bounds")[None]

    def spread(self, x: Array) -> Array:
        return x[0].at[self.places].get(mode="clip")


class PackedCache(Struct):
    """Takes packed tokens, and attends in rows."""

    cache: GroupedCache
    packing: Packing

    @property
    def backend(self) -> Backend:
        return self.cache.backend

    def for_layer(self, layer: int, window: int | None, sinks: int) -> Self:
        return self.replace(cache=self.cache.for_layer(layer, window, sinks))

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "1 M H D"], Self]:
        spread = self.packing.spread
        in_rows = heads.replace(fused=spread(heads.fused), cos=spread(heads.cos), sin=spread(heads.sin))
        mixed, cache = self.cache.attend(layer, in_rows)
        return self.packing.pack(mixed), self.replace(cache=cache)
