"""Which beams go on and which end, by the rules of transformers' beam search and of its group beam search."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.sampling.select import top_k
from specjax.pytree import Struct, static


class BeamSettings(Struct):
    max_tokens: Int[Array, ""]
    length_penalty: Float[Array, ""]
    diversity_penalty: Float[Array, ""]
    stop_when_full: Bool[Array, ""]  # early_stopping=True
    stop_when_sure: Bool[Array, ""]  # early_stopping="never"
    is_eos: Bool[Array, " V"]
    padding: Int[Array, ""]  # the token that a group repeats once it is done, which later groups are penalised for
    width: int = static()
    groups: int = static()


class Beams(Struct):
    """Best first. A score of -inf marks an empty place."""

    tokens: Int[Array, "... T"]  # the new ones
    lengths: Int[Array, "..."]
    logprobs: Float[Array, "..."]  # the model's own, summed
    scores: Float[Array, "..."]  # less the diversity penalties, and with the length penalty once a beam has ended

    @classmethod
    def empty(cls, shape: tuple[int, ...], room: int) -> Self:
        zeros = jnp.zeros(shape, jnp.float32)
        return cls(jnp.zeros((*shape, room), jnp.int32), jnp.zeros(shape, jnp.int32), zeros, zeros - jnp.inf)

    def best(self, count: int) -> Self:
        index = top_k(self.scores, count)[1]
        return jax.tree.map(lambda field: field[index], self)


class Group(Struct):
    """Beams that compete with each other. Ordinary beam search has one group."""

    running: Beams
    ended: Beams
    parents: Int[Array, " S"]  # the place in the group from which each running beam came
    newest: Int[Array, " S"]  # each running beam's last token
    done: Bool[Array, ""]

    @classmethod
    def start(cls, size: int, room: int, newest: Int[Array, ""]) -> Self:
        """Only one beam runs at first, or all would choose the same token."""
        empty = Beams.empty((size,), room)
        running = empty.replace(scores=empty.scores.at[0].set(0))
        return cls(running, empty, jnp.zeros(size, jnp.int32), jnp.full(size, newest), jnp.array(False))


@jax.named_scope("choose")
def extend_groups(groups: Group, logprobs: Float[Array, "G S V"], settings: BeamSettings) -> Group:
    """Add a token to each of the stacked groups in turn, with a penalty for the tokens that earlier ones took."""

    def extend(taken: Int[Array, " V"], mine: tuple[Group, Float[Array, "S V"]]) -> tuple[Int[Array, " V"], Group]:
        before, logprobs = mine
        after = _extend(before, logprobs, settings.diversity_penalty * taken, settings)
        return taken.at[jnp.where(before.done, settings.padding, after.newest)].add(1), after

    return lax.scan(extend, jnp.zeros(logprobs.shape[-1], jnp.int32), (groups, logprobs))[1]


def _extend(group: Group, logprobs: Float[Array, "S V"], penalty: Float[Array, " V"], settings: BeamSettings) -> Group:
    (size, vocab_size), old = logprobs.shape, group.running
    length = old.lengths[0] + 1
    totals = logprobs - penalty + old.scores[:, None]

    def best_of(totals: Float[Array, "S V"]) -> tuple[Beams, Int[Array, " S"], Int[Array, " S"]]:
        scores, index = top_k(totals.ravel(), size)
        parents, newest = jnp.divmod(index, vocab_size)
        tokens = jnp.where(jnp.arange(old.tokens.shape[1]) == length - 1, newest[:, None], old.tokens[parents])
        return (
            Beams(tokens, old.lengths + 1, old.logprobs[parents] + logprobs[parents, newest], scores),
            parents,
            newest,
        )

    # Only a beam among the best of all may end, and the best that do not end go on.
    leaders, _, last = best_of(totals)
    running, parents, newest = best_of(jnp.where(settings.is_eos, -jnp.inf, totals))
    stopped, at_limit = settings.is_eos[last], length == settings.max_tokens

    # transformers' two searches differ twice. With groups, the bound is the best beam of all, not the best running
    # one, and a group that its EOS tokens fill on the last step stops early, without the beams that the limit cuts.
    grouped = settings.groups > 1
    if grouped:
        filled = jnp.isfinite(group.ended.scores).sum() + stopped.sum() >= size
        at_limit &= ~(settings.stop_when_full & filled)
    bound = (leaders if grouped else running).scores[0]

    now, at_best = _length_factors(length, settings)
    scores = jnp.where((stopped | at_limit) & ~group.done, leaders.scores * now, -jnp.inf)
    ended = jax.tree.map(lambda *fields: jnp.concatenate(fields), group.ended, leaders.replace(scores=scores)).best(
        size
    )
    worst = ended.scores[-1]
    done = jnp.isfinite(worst) & (settings.stop_when_full | (worst >= bound * at_best))
    return Group(running, ended, parents, newest, group.done | done)


def _length_factors(length: Int[Array, ""], settings: BeamSettings) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """What the length penalty multiplies a total by now, and the factor that a running beam is allowed to hope for."""
    # The worst ended beam is often the very one that gives the bound, and that tie must survive rounding.
    now, last = lax.optimization_barrier(jnp.stack([length, settings.max_tokens]) ** -settings.length_penalty)
    return now, jnp.where(settings.stop_when_sure, jnp.minimum(now, last), now)
