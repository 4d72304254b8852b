"""Which beams go on and which end, by the rules of transformers' beam search and of its group beam search.

A search has W places. Its beams take the first `width` of them, a group after a group, and each group's best first.
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.sampling.select import top_k
from specjax.pytree import Struct


class BeamSettings(Struct):
    width: Int[Array, ""]
    groups: Int[Array, ""]
    max_tokens: Int[Array, ""]
    length_penalty: Float[Array, ""]
    diversity_penalty: Float[Array, ""]
    stop_when_full: Bool[Array, ""]  # early_stopping=True
    stop_when_sure: Bool[Array, ""]  # early_stopping="never"
    padding: Int[Array, ""]  # the token that a group repeats once it is done, which later groups are penalised for


class Candidates(Struct):
    """The best K tokens after each beam."""

    tokens: Int[Array, "W K"]
    logprobs: Float[Array, "W K"]  # the model's own
    shaped: Float[Array, "W K"]  # those, after the controls
    stops: Bool[Array, "W K"]  # whether the beam would end there


class Picks(Struct):
    """A candidate for each place. A score of -inf marks an empty one."""

    parents: Int[Array, " W"]
    tokens: Int[Array, " W"]
    logprobs: Float[Array, " W"]
    stops: Bool[Array, " W"]
    scores: Float[Array, " W"]  # summed, less the diversity penalties, and with the length penalty if the beam ends

    def where(self, chosen: Bool[Array, " W"], others: Self) -> Self:
        return jax.tree.map(lambda mine, other: jnp.where(chosen, mine, other), self, others)


class Beams(Struct):
    running: Picks  # the latest choice
    ending: Picks  # the beams that ended at that choice
    ended: Float[Array, " W"]  # the best scores of all that have ended. The host keeps their tokens
    done: Bool[Array, " W"]  # of the place's group


@jax.named_scope("choose")
def choose(beams: Beams, candidates: Candidates, length: Int[Array, ""], settings: BeamSettings) -> Beams:
    """Give each group in turn its `length`-th token, with a penalty for the tokens that earlier ones took."""
    place = jnp.arange(len(beams.done))
    size = settings.width // settings.groups

    def extend(group: Int[Array, ""], carry: tuple[Beams, Int[Array, " W"]]) -> tuple[Beams, Int[Array, " W"]]:
        beams, taken = carry
        mine = place // size == group
        penalty = settings.diversity_penalty * (candidates.tokens[..., None] == taken).sum(axis=-1)
        totals = candidates.shaped - penalty + beams.running.scores[:, None]
        totals = jnp.where((mine & ~beams.done)[:, None], totals, -jnp.inf)
        after = _extend(beams, candidates, totals, mine, length, settings)
        newest = jnp.where(jnp.isfinite(after.running.scores), after.running.tokens, -1)
        return after, jnp.where(mine, jnp.where(beams.done, settings.padding, newest), taken)

    return lax.fori_loop(0, settings.groups, extend, (beams, jnp.full_like(place, -1)))[0]


def _extend(
    beams: Beams,
    candidates: Candidates,
    totals: Float[Array, "W K"],
    mine: Bool[Array, " W"],
    length: Int[Array, ""],
    settings: BeamSettings,
) -> Beams:
    """One group, whose places are `mine`."""
    place = jnp.arange(len(mine))
    first = jnp.argmax(mine)

    def ranked(scores: Float[Array, " n"]) -> tuple[Float[Array, " W"], Int[Array, " W"]]:
        """The best at the group's first place, and so on."""
        best, index = (array[jnp.maximum(place - first, 0)] for array in top_k(scores, len(place)))
        return jnp.where(mine, best, -jnp.inf), index

    def best_of(totals: Float[Array, "W K"]) -> Picks:
        scores, index = ranked(totals.ravel())
        picked = jax.tree.map(lambda array: array.ravel()[index], candidates)
        parents = jnp.where(jnp.isfinite(scores), index // totals.shape[1], place)
        return Picks(parents, picked.tokens, picked.logprobs, picked.stops & jnp.isfinite(scores), scores)

    # Only a beam among the best of all may end, and the best that do not end go on.
    leaders = best_of(totals)
    running = best_of(jnp.where(candidates.stops, -jnp.inf, totals))
    at_limit = length == settings.max_tokens

    # transformers' two searches differ twice. With groups, the bound is the best beam of all, not the best running
    # one, and a group that its EOS tokens fill on the last step stops early, without the beams that the limit cuts.
    grouped = settings.groups > 1
    earlier = jnp.where(mine, beams.ended, -jnp.inf)
    filled = jnp.isfinite(earlier).sum() + leaders.stops.sum() >= mine.sum()
    is_cut = at_limit & ~(grouped & settings.stop_when_full & filled)
    bound = jnp.where(grouped, leaders.scores, running.scores).max()

    now, at_best = _length_factors(length, settings)
    ending = leaders.replace(scores=jnp.where(leaders.stops | is_cut, leaders.scores * now, -jnp.inf))
    ended = ranked(jnp.concatenate([earlier, ending.scores]))[0]
    worst = jnp.where(mine, ended, jnp.inf).min()
    is_settled = jnp.isfinite(worst) & (settings.stop_when_full | (worst >= bound * at_best))
    done = is_settled | at_limit | ~jnp.isfinite(running.scores).any()
    return Beams(
        running=running.where(mine, beams.running),
        ending=ending.where(mine, beams.ending),
        ended=jnp.where(mine, ended, beams.ended),
        done=beams.done | (mine & done),
    )


def _length_factors(length: Int[Array, ""], settings: BeamSettings) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """What the length penalty multiplies a total by now, and the factor that a running beam is allowed to hope for."""
    # The worst ended beam is often the very one that gives the bound, and that tie must survive rounding.
    now, last = lax.optimization_barrier(jnp.stack([length, settings.max_tokens]) ** -settings.length_penalty)
    return now, jnp.where(settings.stop_when_sure, jnp.minimum(now, last), now)
