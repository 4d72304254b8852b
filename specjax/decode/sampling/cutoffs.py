"""Top-k, then top-p over what is left, then min-p, as in transformers. Each comes down to a floor under the logits."""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.sampling.select import floor_for
from specjax.kernels.invariant import exact_sum, settled
from specjax.pytree import Struct

type Logits = Float[Array, "B N V"]
type Floor = Float[Array, "B N"]

_ALL_ODDS = 2.0**30


class Cutoffs(Struct):
    """Floors are raw logits, so comparing with them is exact however the division by the temperature is compiled."""

    top_k: Int[Array, " B"]  # off below 1
    top_p: Float[Array, "B #N"]  # off at 1
    min_p: Float[Array, " B"]  # off at 0

    @property
    def on(self) -> Bool[Array, " B"]:
        return (self.top_k > 0) | (self.top_p < 1).any(axis=1) | (self.min_p > 0)

    def cut(self, logits: Logits, temperature: Float[Array, " B"], wanted: Bool[Array, " B"]) -> Logits:
        """The logits of the `wanted` rows, with -inf for the tokens that are ruled out."""

        def find(logits: Logits) -> Floor:
            floor, odds, budget = self._terms(logits, temperature, wanted)
            return jnp.fmax(floor, floor_for(logits, odds, budget))

        return jnp.where(logits < _floor(wanted & self.on, find, logits)[..., None], -jnp.inf, logits)

    def choose(
        self, logits: Logits, noisy: Logits, temperature: Float[Array, " B"], wanted: Bool[Array, " B"]
    ) -> Int[Array, "B N"]:
        """The best of `noisy` among the tokens that `cut` would keep.

        It need not find the top-p floor. If the best token is ruled out, so is every token with a lower logit, and the
        best of the others is tried next. A few tries settle it, at one pass over the logits each.
        """

        def climb(first: Int[Array, "B N"]) -> Int[Array, "B N"]:
            floor, odds, budget = self._terms(logits, temperature, wanted)

            def retry(carry: tuple[Array, Array]) -> tuple[Int[Array, "B N"], Int[Array, ""]]:
                choice, _ = carry
                own = jnp.take_along_axis(logits, choice[..., None], axis=-1, mode="clip")
                above = logits > own
                out = wanted[:, None] & ((own[..., 0] < floor) | (jnp.where(above, odds, 0).sum(axis=-1) >= budget))
                better = jnp.where(above & (logits >= floor[..., None]), noisy, -jnp.inf).argmax(axis=-1)
                moves = out & above.any(axis=-1)
                return jnp.where(moves, better, choice), moves.sum()

            # A count and not a flag; see `COMPILER_OPTIONS`.
            return lax.while_loop(lambda carry: carry[1] > 0, retry, (first, jnp.int32(1)))[0]

        return lax.cond((wanted & self.on).any(), climb, lambda first: first, noisy.argmax(axis=-1))

    def usual_reach(self, temperature: Float[Array, " B"]) -> Float[Array, " B"]:
        """About how far below the best logit the floor lies in natural text, for drafters, which cannot search."""
        by_count = jnp.where(self.top_k > 0, 2.5 * jnp.log(self.top_k), jnp.inf)
        return jnp.minimum(
            by_count, -temperature * jnp.maximum(1.3 * jnp.log1p(-self.top_p[:, 0]), jnp.log(self.min_p))
        )

    def _terms(
        self, logits: Logits, temperature: Float[Array, " B"], wanted: Bool[Array, " B"]
    ) -> tuple[Floor, Int[Array, "B N V"], Int[Array, "B N"]]:
        """The floor of top-k and min-p, each token's odds, and the odds that top-p keeps.

        Odds are integers, so that their sums do not depend on the order in which they are taken.
        """

        def by_count(logits: Logits) -> Floor:
            return floor_for(logits, jnp.ones(logits.shape, jnp.int32), self.top_k[:, None])

        floor, best = _floor(wanted & (self.top_k > 0), by_count, logits), logits.max(axis=-1)
        odds = jnp.where(logits < floor[..., None], 0, jnp.exp((logits - best[..., None]) / temperature[:, None, None]))
        whole_odds = jnp.round(odds * (_ALL_ODDS / exact_sum(odds))[..., None]).astype(jnp.int32)
        # The best token is kept even at a top-p of 0.
        budget = jnp.where(self.top_p < 1, jnp.maximum(self.top_p * _ALL_ODDS, 1), 1.5 * _ALL_ODDS).astype(jnp.int32)
        floor = jnp.fmax(floor, best + settled(temperature * jnp.log(self.min_p))[:, None])
        return floor, whole_odds, jnp.broadcast_to(budget, best.shape)


def _floor(rows: Bool[Array, " B"], find: Callable[[Logits], Floor], logits: Logits) -> Floor:
    """What `find` gives for the chosen rows, and -inf for the others. A batch with none skips the search."""

    def search(logits: Logits) -> Floor:
        # Without the barrier XLA:GPU takes a branch made only of sums for a cheap one, and runs it in every round.
        return lax.optimization_barrier(find(logits))

    floor = lax.cond(rows.any(), search, lambda x: jnp.full(x.shape[:2], -jnp.inf, x.dtype), logits)
    return jnp.fmax(jnp.where(rows[:, None], floor, -jnp.inf), -jnp.inf)
