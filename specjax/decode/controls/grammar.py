"""Grammars as token-level automata on the device, so that every node has its own state and its own mask.

All automata share one FSM table of integers. One is stored as the class of each token, then a row for each state: the
next state for each class, or -1 where it is not allowed, and last the token that the state forces, or -1.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from specjax.decode.controls.history import History
from specjax.decode.tree import Tree
from specjax.pytree import Struct

type FsmTable = Int[Array, " cells"]
type States = Int[Array, "B N"]


class Grammar(Struct):
    """A state of -1 allows anything. Rows without a grammar have it, and so do nodes after an illegal draft."""

    classes: Int[Array, " B"]  # where they begin in the fsm_table
    table: Int[Array, " B"]  # likewise
    width: Int[Array, " B"]  # of a state's row
    state: Int[Array, " B"]  # after the row's newest token

    def allows(self, fsm_table: FsmTable, states: States, token_ids: Int[Array, " V"]) -> Bool[Array, "B N V"]:
        classes = _read(fsm_table, self.classes[:, None] + token_ids)
        return (states < 0)[..., None] | (_read(fsm_table, self._rows(states)[..., None] + classes[:, None]) >= 0)

    def step(self, fsm_table: FsmTable, states: States, tokens: Int[Array, "B N"]) -> States:
        classes = _read(fsm_table, self.classes[:, None] + tokens)
        return jnp.where(states < 0, -1, _read(fsm_table, self._rows(states) + classes))

    def forced(self, fsm_table: FsmTable, states: States) -> Int[Array, "B N"]:
        return jnp.where(states < 0, -1, _read(fsm_table, self._rows(states + 1) - 1))

    def states(self, fsm_table: FsmTable, history: History) -> States:
        states = jnp.broadcast_to(self.state[:, None], history.depths.shape)
        for back in reversed(range(history.drafts.shape[-1])):
            states = jnp.where(back < history.depths, self.step(fsm_table, states, history.drafts[..., back]), states)
        return states

    def with_forced_run(self, fsm_table: FsmTable, tree: Tree, root: History) -> Tree:
        """Draft the tokens that the grammar forces, in the rows where they go further than any legal path."""
        states, run = self.state[:, None], [tree.tokens[:, :1]]
        for _ in range(min(tree.max_depth, tree.size - 1)):
            run.append(self.forced(fsm_table, states))
            states = jnp.where(run[-1] < 0, -1, self.step(fsm_table, states, run[-1]))
        chain = jnp.pad(jnp.concatenate(run, axis=1), [(0, 0), (0, tree.size - len(run))], constant_values=-1)
        live, index = (chain >= 0).sum(axis=1), jnp.arange(tree.size)

        history = root.through(tree)
        legal = (self.states(fsm_table, history) >= 0) & (index < tree.live[:, None])
        better = live - 1 > jnp.where(legal, history.depths, 0).max(axis=1)
        return tree.replace(
            tokens=jnp.where(better[:, None], jnp.maximum(chain, 0), tree.tokens),
            parents=jnp.where(better[:, None], jnp.maximum(index - 1, 0) * (index < len(run)), tree.parents),
            live=jnp.where(better, live, tree.live),
        )

    def _rows(self, states: States) -> Int[Array, "B N"]:
        return self.table[:, None] + states * self.width[:, None]


def _read(fsm_table: FsmTable, index: Int[Array, "..."]) -> Int[Array, "..."]:
    return fsm_table.at[index].get(mode="clip", wrap_negative_indices=False)
