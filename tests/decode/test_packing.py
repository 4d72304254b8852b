"""Rounds whose rows share one budget of nodes, and runs of rounds that stop when they fall behind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import NGram, Tree, pad_prompts
from specjax.decode.drafters.eagle import Eagle
from specjax.decode.drafting.packing import Packing, likeliest_of_batch, within_budget
from specjax.decode.drafting.shapes import DynamicTree
from specjax.decode.generation import begin
from specjax.decode.loop import StopLoss, prefill, run_rounds
from specjax.decode.rows import Status
from specjax.decode.tree import MAX_DEPTH
from specjax.model.draft.eagle import random_eagle
from tests.tiny_models import tiny_model

MODEL = tiny_model(num_layers=1, vocab_size=8)
PROMPTS = pad_prompts([[1, 2, 3, 1, 2], [4], [5, 5, 5, 6, 5, 5]])


def started(drafter, model=MODEL):
    return begin(model, *PROMPTS, max_tokens=24, drafter=drafter)


@jax.jit
def run(speculator, state, stop_loss=None):
    return run_rounds(speculator, prefill(speculator, state, 8), 24, stop_loss)


def test_nodes_go_to_the_likeliest_drafts_of_running_rows_and_less_to_a_row_that_has_been_wrong():
    rows = started(NGram())[1].rows.mark(jnp.ones(3, bool), Status.RUNNING)
    chances = jnp.array([[0.9, 0.8, 0.7], [0.1, 0.1, 0.1], [0.75, 0.2, 0.3]])
    tree = Tree.chain(rows.newest, jnp.zeros((3, 3), int)).with_chances(chances)
    assert likeliest_of_batch(tree, rows, 6).live.tolist() == [3, 1, 2]
    assert likeliest_of_batch(tree, rows.mark(jnp.arange(3) == 0, Status.STOP), 6).live.tolist() == [1, 2, 4]
    offered = rows.counts.table.at[0, 3 : 3 + MAX_DEPTH].set(30)
    wrong = rows.replace(counts=rows.counts.replace(table=offered))
    assert likeliest_of_batch(tree, wrong, 6).live.tolist() == [1, 1, 4]
    assert within_budget(tree, rows.running, 7).live.tolist() == [4, 2, 1]


def test_packing_and_spreading_keep_every_live_node():
    live = np.array([2, 0, 3])
    packing = Packing.of(jnp.asarray(live), 3, 6)
    nodes = np.arange(9).reshape(3, 3)
    packed = packing.pack(jnp.asarray(nodes))
    is_live = np.arange(3) < live[:, None]
    assert packed[0, :5].tolist() == nodes[is_live].tolist() == packing.spread(packed)[is_live].tolist()


@pytest.mark.parametrize("kind", ["lookup", pytest.param("head", marks=pytest.mark.slow)])
def test_packed_rounds_write_the_same_text_and_cache_with_fewer_nodes(kind):
    model = jax.tree.map(lambda x: x.astype(jnp.bfloat16), tiny_model(vocab_size=8))
    head = Eagle(DynamicTree(3, 3, 8), random_eagle(model.config, jnp.bfloat16))
    speculator, state = started(NGram() if kind == "lookup" else head, model)
    whole, packed = run(speculator, state), run(speculator.replace(packed_nodes=2), state)
    assert packed.rows.tokens.tolist() == whole.rows.tokens.tolist()
    slots = jnp.broadcast_to(jnp.arange(24), (3, 24))
    np.testing.assert_array_equal(*(each.cache.read(slots, slots >= 0) for each in (whole, packed)))
    counts = packed.rows.counts
    assert counts.accepted.sum() > 0 and counts.drafted.sum() < whole.rows.counts.drafted.sum()


def test_a_run_of_rounds_ends_when_it_has_lost_its_allowance():
    speculator, state = started(NGram())
    state = state.replace(rows=state.rows.replace(speculate=jnp.zeros(3, bool)))
    rounds = [run(speculator, state, StopLoss(price, 2.0)).rows.counts.rounds.max() for price in (1.0, 1.5, 9.0)]
    assert rounds == [24, 4, 1]
