"""Adding up the lanes' results. One block may do it for itself, or `merge` for several, with the same bits."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.sm90 import Ref
from specjax.paged_attention.sm90.block import Block

type Part = tuple[Float[Array, "rows D"], Float[Array, " rows"]]  # a lane's 16-bit result, and the log of its total
type Spread = Callable[[Float[Array, " rows"]], Float[Array, "rows D"]]  # which may have its rows on either axis

FLOOR = -1e30  # a finite stand-in for the maximum of no scores
_TINY = 1e-30  # the least total, so that a query that sees nothing gets zeros
_13_BITS = -(2**11)


class Fold(NamedTuple):
    """Every product here is exact, so it does not matter which of them the compiler joins with a sum."""

    weighted: Float[Array, "rows D"]
    total: Float[Array, " rows"]
    top: Float[Array, " rows"]  # both sums are over two to this power, which between lanes is a whole number

    def add(self, part: Part, spread: Spread) -> Self:
        result, log_total = part
        top = jnp.maximum(self.top, lax.round(log_total, lax.RoundingMethod.TO_NEAREST_EVEN))
        fade = jnp.exp2(self.top - top)
        share = lax.bitcast_convert_type(jnp.exp2(log_total - top), jnp.int32) & _13_BITS
        share = lax.bitcast_convert_type(share, jnp.float32)
        weighted = self.weighted * spread(fade) + result.astype(jnp.float32) * spread(share)
        return type(self)(weighted, self.total * fade + share, top)

    def with_sinks(self, sink_logits: Ref | None, first_row: Array, layout: Any, spread: Spread) -> Self:
        """A sink is a lane before the first, whose result is zero. Rows take the group's sink logits in turn."""
        if sink_logits is None:
            return self
        [group] = sink_logits.shape
        members = lax.rem(first_row + plgpu.broadcasted_iota(jnp.int32, self.top.shape, 0, layout=layout), group)
        logs = self.top
        for member in range(group):
            logs = jnp.where(members == member, sink_logits[member].astype(jnp.float32), logs)
        # The last bit goes, so that no sum can take this product in.
        logs = lax.bitcast_convert_type(logs * math.log2(math.e), jnp.int32) & -2
        return self.add((jnp.zeros_like(self.weighted), lax.bitcast_convert_type(logs, jnp.float32)), spread)

    def part(self, spread: Spread, dtype: jnp.dtype) -> Part:
        total = jnp.maximum(self.total, _TINY)
        return (self.weighted * spread(1 / total)).astype(dtype), self.top + jnp.log2(total)


def over_lanes[Ahead](
    block: Block,
    attend_lane: Callable[[Any, Any, Ahead], tuple[Fold, Ahead]],
    start: Callable[[], Fold],
    words: Ahead,
    spread: Spread,
) -> Fold:
    """`attend_lane` takes the steps from one number up to another, and passes on the mask of the step after them."""
    if not block.folds:
        return attend_lane(0, block.steps, words)[0]

    def add_lane(lane: Array, carry: tuple[Fold, Array, Ahead]) -> tuple[Fold, Array, Ahead]:
        so_far, first, words = carry
        last = block.lane_end(lane)
        own, words = attend_lane(first, last, words)
        return so_far.add(own.part(spread, block.queries.dtype), spread), last, words

    return lax.fori_loop(0, block.lanes, add_lane, (start(), jnp.int32(0), words))[0]
