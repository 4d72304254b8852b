"""The recurrence of Mamba-2 and of the gated delta net: a token decays a head's state, and adds an outer product.

Each token is stepped from its parent's state, in float32 and with every sum in a fixed order. The chunked forms of
these recurrences are quicker for a prompt, but their bits depend on where a chunk begins.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.kernels.gather import take
from specjax.kernels.invariant import settled
from specjax.pytree import Struct

type HeadStates = Float[Array, "B H K V"]


class Steps(Struct):
    """What a layer makes of its tokens. Neighbouring heads may share queries and keys: G divides H."""

    queries: Float[Array, "B Q G K"]
    keys: Float[Array, "B Q G K"]
    values: Float[Array, "B Q H V"]
    decays: Float[Array, "B Q H"]
    # With these, a token writes only this share of what the state does not already hold for its key: the delta rule.
    strengths: Float[Array, "B Q H"] | None = None


class Updates(Struct):
    """What tokens did to the state. It is far smaller than a state for each, and enough to do it again."""

    keys: Float[Array, "B Q G K"]
    values: Float[Array, "B Q H V"]
    decays: Float[Array, "B Q H"]


def scan_chain(
    state: HeadStates, steps: Steps, live: Int[Array, " B"]
) -> tuple[Float[Array, "B Q H V"], Updates, HeadStates]:
    """Each token follows the one before. The last result is the state after the first `live`."""

    def one(state: HeadStates, token: tuple[Int[Array, ""], Steps]) -> tuple[HeadStates, tuple[Array, Updates]]:
        index, step = token
        after, output, update = _step(state, step)
        return _where(index < live, after, state), (output, update)

    state, results = lax.scan(one, state, (jnp.arange(steps.decays.shape[1]), _swap(steps)))
    return *_swap(results), state


def scan_tree(
    state: HeadStates, steps: Steps, lineage: Int[Array, "B Q depth+1"]
) -> tuple[Float[Array, "B Q H V"], Updates]:
    """Nodes are visited depth first, so a node's parent is the latest that was visited one level up."""
    batch, _, levels = lineage.shape
    rows = jnp.arange(batch)
    depths = jnp.sum(lineage != 0, axis=-1)
    above = depths[..., None] - 1 - jnp.arange(levels)
    order, ranks = dictionary_order(jnp.where(above >= 0, jnp.take_along_axis(lineage, above, axis=-1, mode="clip"), 0))

    def one(stack: Array, node: tuple[Int[Array, " B"], Steps]) -> tuple[Array, tuple[Array, Updates]]:
        depth, step = node
        after, output, update = _step(stack.at[rows, depth].get(mode="clip"), step)
        return stack.at[rows, depth + 1].set(after, mode="drop"), (output, update)

    stack = jnp.broadcast_to(state[:, None], (batch, levels, *state.shape[1:]))
    _, results = lax.scan(one, stack, _swap(of_tokens((depths, steps), order)))
    return of_tokens(_swap(results), ranks)


def replay(state: HeadStates, updates: Updates, count: Int[Array, " B"]) -> HeadStates:
    """The state after the first `count` updates, with the bits that it had when they were made."""

    def one(state: HeadStates, token: tuple[Int[Array, ""], Updates]) -> tuple[HeadStates, None]:
        index, update = token
        return _where(index < count, _written(_decayed(state, update.decays), update), state), None

    return lax.scan(one, state, (jnp.arange(updates.decays.shape[1]), _swap(updates)))[0]


def dictionary_order(words: Int[Array, "B Q letters"]) -> tuple[Int[Array, "B Q"], Int[Array, "B Q"]]:
    """The word at each place, and the place of each word. A sort would keep the loop out of a CUDA graph."""
    differences = words[:, :, None] - words[:, None]
    first = jnp.argmax(differences != 0, axis=-1, keepdims=True)
    ranks = jnp.sum(jnp.take_along_axis(differences, first, axis=-1, mode="clip")[..., 0] > 0, axis=-1)
    return jnp.argmax(ranks[:, None, :] == jnp.arange(words.shape[1])[:, None], axis=-1), ranks


def of_tokens[T](tree: T, indices: Int[Array, "B ..."]) -> T:
    """The entries that each row has for these tokens."""
    return jax.tree.map(lambda x: take(x, indices), tree)


def _step(state: HeadStates, step: Steps) -> tuple[HeadStates, Float[Array, "B H V"], Updates]:
    """`step` and the update are one token's, and have no axis Q."""
    decayed = _decayed(state, step.decays)
    values = step.values
    if step.strengths is not None:
        values = settled(step.strengths[..., None] * (values - _read(decayed, step.keys)))
    update = Updates(step.keys, values, step.decays)
    state = _written(decayed, update)
    return state, _read(state, step.queries), update


def _decayed(state: HeadStates, decays: Float[Array, "B H"]) -> HeadStates:
    return settled(state * decays[..., None, None])


def _written(state: HeadStates, update: Updates) -> HeadStates:
    return state + settled(_for_each_head(update.keys, state) * update.values[..., None, :])


def _read(state: HeadStates, keys: Float[Array, "B G K"]) -> Float[Array, "B H V"]:
    """Halves are added to each other, since XLA would order a reduction by the shape of the batch."""
    terms = settled(state * _for_each_head(keys, state))
    while (count := terms.shape[2]) > 1:
        first, second, odd = jnp.split(terms, [count // 2, count - count % 2], axis=2)
        terms = jnp.concatenate([first + second, odd], axis=2)
    return terms[:, :, 0]


def _for_each_head(keys: Float[Array, "B G K"], state: HeadStates) -> Float[Array, "B H K 1"]:
    return jnp.repeat(keys, state.shape[1] // keys.shape[1], axis=1)[..., None]


def _where(chosen: Bool[Array, " B"], new: HeadStates, old: HeadStates) -> HeadStates:
    return jnp.where(chosen[:, None, None, None], new, old)


def _swap[T](tree: T) -> T:
    """Between rows first and tokens first."""
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tree)
