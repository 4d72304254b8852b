"""What drafters gain from the controls. Equal text cannot show any of this."""

import jax
import jax.numpy as jnp
import numpy as np

from specjax.decode import Tree
from specjax.decode.controls.grammar import Grammar, cells_of
from specjax.decode.drafting.guide import Guide
from specjax.decode.round import RoundInfo
from specjax.decode.rows import Rows, Status
from specjax.grammar import Automaton
from tests.decode.test_controls import VOCAB, row

# Token n leads from state n - 1 to state n, and is forced up to 3. From state 3, every token is allowed.
TABLE = np.where(np.arange(VOCAB) == np.arange(1, 5)[:, None], np.arange(1, 5)[:, None], -1)
TABLE[3] = 3
COUNTING = Automaton.of_table(np.arange(VOCAB), TABLE, np.array([1, 2, 3, -1]))


def guided(settings, state=-1):
    rows = Rows.create(**jax.tree.map(jnp.asarray, row([5, 6], [6], **settings))).mark(
        jnp.ones(1, bool), Status.RUNNING
    )
    grammar = jax.tree.map(jnp.asarray, Grammar.of_row(COUNTING, 0, 2, []))
    root = grammar.progress.root.replace(states=jnp.full((1, 1), state))
    grammar = grammar.replace(progress=grammar.progress.replace(root=root))
    rows = rows.replace(controls=rows.controls.replace(grammar=grammar))
    return rows, Guide.of(rows, jnp.asarray(cells_of(COUNTING)), VOCAB)


def test_draft_logits_get_the_biases_and_penalties_of_the_root_under_their_own_ids():
    settings = {"logit_bias": {4: 2}, "allowed_token_ids": [4, 5, 6], "repetition_penalty": 2, "presence_penalty": 1}

    @jax.jit
    def shaped():
        rows, guide = guided(settings)
        logits, ids = jnp.linspace(-3, 3, VOCAB)[None, None], jnp.array([3, 4, 5, 6])
        return guide(logits[..., ids], jnp.full((1, 1), -1), ids), rows.controls.shape(logits, rows.history)[..., ids]

    np.testing.assert_allclose(*shaped(), rtol=1e-6)


def test_a_draft_step_is_masked_by_its_own_nodes_state():
    @jax.jit
    def allowed():
        _, guide = guided({}, state=0)
        states = guide.step(jnp.array([[0, 2, 0]]), jnp.array([[1, 3, 9]]))
        return jnp.isfinite(guide(jnp.zeros((1, 3, VOCAB)), states))[0]

    assert [np.flatnonzero(mask).tolist() for mask in allowed()] == [[2], list(range(VOCAB)), list(range(VOCAB))]


def test_forced_tokens_replace_drafts_that_get_less_far():
    @jax.jit
    def steered(drafts, count, state):
        rows, guide = guided({}, state)
        return guide.with_forced_run(Tree.chain(rows.newest, drafts[None], count[None]), rows)

    def longest(drafts, count, state):
        return RoundInfo(jax.device_get(steered(np.int32(drafts), np.int32(count), state)), None).drafts(0)[-1:]

    assert longest([0, 0, 0, 0], 0, 0) == longest([1, 9, 9, 9], 4, 0) == [(1, 2, 3)]
    assert longest([1, 2, 3, 9], 4, 0) == [(1, 2, 3, 9)]
    assert longest([8, 8, 8, 8], 2, 3) == longest([8, 8, 8, 8], 2, -1) == [(8, 8)]
