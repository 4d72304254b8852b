"""What a drafter is told of the controls. It may be rough, since it changes only how many drafts are accepted."""

from typing import Self

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.decode.controls.base import Lean
from specjax.decode.controls.grammar import FsmTable
from specjax.decode.controls.pipeline import Controls
from specjax.decode.drafting.grammar_guide import GrammarGuide, States
from specjax.decode.rows import Rows
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.tree import Tree
from specjax.pytree import Struct

_FORCED_BONUS = 4.0  # a forced token is only the likeliest way to spell forced text
_STEEPER = 1.0  # logits past the likely cut-off fall this much more, rather than to -inf, as the guess may be wrong


class Guide(Struct):
    """It has no branch inside a draft step, where one would cost a GPU more than the arithmetic that it skips."""

    reach: Float[Array, " B"] | None = None
    lean: Lean | None = None
    grammar: GrammarGuide | None = None

    @classmethod
    def of(cls, rows: Rows, fsm_table: FsmTable | None, vocab_size: int) -> Self:
        if (controls := rows.controls) is None:
            return cls(rows.sampling.usual_reach())
        grammar = GrammarGuide.of(controls.grammar, fsm_table) if controls.grammar and fsm_table is not None else None
        return cls(rows.sampling.usual_reach(), _lean(rows, controls, vocab_size), grammar)

    def __call__(self, logits: Logits, states: States, token_ids: Int[Array, " V"] | None = None) -> Logits:
        """Shape the logits of nodes with these states. `token_ids` maps a reduced vocabulary to the target's."""
        ids = jnp.arange(logits.shape[-1]) if token_ids is None else token_ids
        if self.lean:
            logits = Lean(self.lean.repetition[:, ids], self.lean.offset[:, ids])(logits)
        if self.grammar:
            logits += _FORCED_BONUS * (ids == self.grammar.forced(states)[..., None])
            logits = jnp.where(self.grammar.allows(states, ids), logits, -jnp.inf)
        if self.reach is None:
            return logits
        floor = logits.max(axis=-1, keepdims=True) - self.reach[:, None, None]
        return jnp.where(logits < floor, logits + _STEEPER * (logits - floor), logits)

    def root_states(self, batch: int) -> Int[Array, "B 1"]:
        """A node's state is that of the row's grammar, or -1 if it is free or not known."""
        return self.grammar.root if self.grammar else jnp.full((batch, 1), -1)

    def step(self, states: States, tokens: Int[Array, "B N"]) -> States:
        return self.grammar.step(states, tokens) if self.grammar else states

    def with_forced_run(self, tree: Tree, rows: Rows) -> Tree:
        """A lookup knows nothing of grammars, and so gets their forced tokens here."""
        grammar = self.grammar
        if grammar is None or tree.size == 1:
            return tree
        bare = tree.replace(drawn_from=None)
        due = (rows.running & (grammar.forced(grammar.root)[:, 0] >= 0)).any()
        return lax.cond(due, lambda: grammar.with_forced_run(bare, rows.history), lambda: bare)


def _lean(rows: Rows, controls: Controls, vocab_size: int) -> Lean:
    def none() -> Lean:
        shape = len(controls.used), vocab_size
        return Lean(jnp.ones(shape, jnp.float32), jnp.zeros(shape, jnp.float32))

    def gather() -> Lean:
        lean = none()
        for shaper in controls.shapers:
            lean = shaper.lean(lean, rows.history)
        return lean

    return lax.cond(controls.any_shaped(rows.running), gather, none)
