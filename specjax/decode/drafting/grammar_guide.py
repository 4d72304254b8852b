"""A grammar as drafters see it, where a node's whole position is one integer.

That holds its state and the site of its top frame. Counters are not followed, and a pop of any other frame gives -1,
which allows anything. So a draft may break the grammar, and is then not accepted.
"""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from specjax.decode.controls.grammar import FsmTable, Grammar, Tables
from specjax.decode.controls.history import History
from specjax.decode.tree import Tree
from specjax.grammar import automaton as columns
from specjax.grammar.limits import MAX_ACTIONS, MAX_STATES
from specjax.kernels.gather import take
from specjax.pytree import Struct

type States = Int[Array, "B N"]

_UNKNOWN_SITE = 2**31 // MAX_STATES - 1


class GrammarGuide(Struct):
    tables: Tables
    root: Int[Array, "B 1"]

    @classmethod
    def of(cls, grammar: Grammar, fsm_table: FsmTable) -> Self:
        root = grammar.progress.root
        return cls(grammar.tables(fsm_table), _packed(root.states, take(root.sites[:, 0], root.tops)))

    def allows(self, states: States, token_ids: Int[Array, " V"]) -> Bool[Array, "B N V"]:
        cells = self.tables.cell(_state(states)[..., None], self.tables.class_of(token_ids[None])[:, None])
        return (states < 0)[..., None] | (cells >= 0)

    def forced(self, states: States) -> Int[Array, "B N"]:
        return jnp.where(states < 0, -1, self.tables.state(_state(states), columns.FORCED))

    def step(self, states: States, tokens: Int[Array, "B N"]) -> States:
        return self._step(states, tokens)[0]

    def _step(self, states: States, tokens: Int[Array, "B N"]) -> tuple[States, Bool[Array, "B N"]]:
        """And whether each token is allowed, as far as is known."""
        tables = self.tables
        state, site = _state(states), lax.div(states, MAX_STATES)
        first = tables.cell(state, tables.class_of(tokens))
        number = tables.state(state, columns.ACTIONS) + first
        exits = tables.action(number, columns.EXIT)
        pops = (first >= 0) & (first < MAX_ACTIONS) & (exits >= 0)
        back = tables.after_pop(site, exits)
        rest = jnp.where(site == _UNKNOWN_SITE, -1, tables.cell(back, tables.action(number, columns.TARGET)))
        cell = jnp.where(pops, rest, first)
        number = jnp.where(pops, tables.state(back, columns.ACTIONS) + rest, number)

        acts = cell < MAX_ACTIONS
        pushes = jnp.where(acts, tables.action(number, columns.PUSHES), 0)
        site = jnp.where(pops, _UNKNOWN_SITE, site)
        site = jnp.where(pushes > 0, tables.action(number, columns.SITES + pushes - 1), site)
        state = jnp.where(acts, tables.action(number, columns.TARGET), cell - MAX_ACTIONS)
        is_lost = (states < 0) | (cell < 0) | (acts & (tables.action(number, columns.EXIT) >= 0))
        return _packed(jnp.where(is_lost, -1, state), site), (states < 0) | (first >= 0)

    def with_forced_run(self, tree: Tree, root: History) -> Tree:
        """Draft the tokens that the grammar forces, in the rows where they go further than any legal path."""
        depth = min(tree.max_depth, tree.size - 1)
        history = root.through(tree)
        index = jnp.arange(tree.size)

        # Column 0 follows the forced run, and the others the tree's drafts.
        def descend(level: Int[Array, ""], carry: tuple[Array, ...]) -> tuple[Array, ...]:
            states, legal, chain = carry
            back = history.depths - 1 - level
            drafts = jnp.take_along_axis(history.drafts, back[..., None], axis=-1, mode="clip")[..., 0]
            forced = self.forced(states[:, :1])
            after, allowed = self._step(states, jnp.where(index == 0, forced, drafts))
            after = jnp.where((index == 0) & (forced < 0), -1, after)
            return after, legal & (allowed | (back < 0)), jnp.where(index == level + 1, forced, chain)

        start = jnp.repeat(self.root, tree.size, axis=1), index < tree.live[:, None], jnp.where(index, -1, tree.tokens)
        _, legal, chain = lax.fori_loop(0, depth, descend, start)
        live = (chain >= 0).sum(axis=1)
        better = live - 1 > jnp.where(legal, history.depths, 0).max(axis=1)
        return tree.replace(
            tokens=jnp.where(better[:, None], jnp.maximum(chain, 0), tree.tokens),
            parents=jnp.where(better[:, None], jnp.maximum(index - 1, 0) * (index <= depth), tree.parents),
            live=jnp.where(better, live, tree.live),
        )


def _state(states: States) -> Int[Array, "B N"]:
    return states & (MAX_STATES - 1)


def _packed(state: Int[Array, "B N"], site: Int[Array, "B N"]) -> States:
    """A grammar that has been copied out for `min_tokens` may have more states than fit."""
    fits = (state >= 0) & (state < MAX_STATES)
    return jnp.where(fits, state + MAX_STATES * jnp.minimum(site, _UNKNOWN_SITE), -1)
