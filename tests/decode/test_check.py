"""`check_drafter` catches faulty drafters, and stepping shows what a round did."""

import runpy
from pathlib import Path

import jax.numpy as jnp
import pytest

from specjax.decode import Drafter, Memory, Tree, check_drafter, static, step_rounds
from specjax.errors import DrafterError
from tests.tiny_models import tiny_model

TARGET = tiny_model(vocab_size=4)
FAULTS = ["", "orphan", "leak", "drift"]


class Repeat(Drafter):
    """Proposes the newest token twice. Its fault is a leaf, so that all of them share one program."""

    fault: jnp.ndarray
    claimed: int = static(default=3)
    depth = 2

    @property
    def size(self):
        return self.claimed

    def has(self, fault):
        return self.fault == FAULTS.index(fault)

    def create_memory(self, target, batch):
        return jnp.zeros(batch, jnp.int32)

    def commit(self, context, memory, chunk):
        return Memory(jnp.ones_like(memory.rows))

    def propose(self, context, memory):
        newest = context.rows.newest
        guess = jnp.where(self.has("leak"), jnp.roll(newest, 1), newest) + self.has("drift") * memory.rows
        tree = Tree.chain(newest, jnp.stack([guess, guess], axis=1))
        return tree.replace(parents=jnp.where(self.has("orphan"), tree.parents + 1, tree.parents)), memory


def repeat(fault="", **options):
    return Repeat(jnp.int32(FAULTS.index(fault)), **options)


def test_a_sound_drafter_passes():
    assert check_drafter(repeat(), TARGET).deepest_path == 2


@pytest.mark.parametrize(
    ("drafter", "message"),
    [
        (repeat(claimed=4), "declares 4 nodes and depth 2, and proposes 3"),
        (repeat("orphan"), "Node 1 has the parent 1"),
        (repeat("leak"), "leaks between rows"),
        (repeat("drift"), "fresh prefill"),
    ],
)
def test_a_fault_is_named(drafter, message):
    with pytest.raises(DrafterError, match=message):
        check_drafter(drafter, TARGET)


def test_stepping_shows_each_tree_and_what_was_kept():
    newest, emitted = 2, 0
    for info in step_rounds(TARGET, [[1, 2]], max_tokens=20, drafter=repeat()):
        assert info.drafts(0) == [(newest,), (newest, newest)]
        assert tuple(info.emitted(0)[:-1]) in [(), *info.drafts(0)]
        newest, emitted = info.emitted(0)[-1], emitted + len(info.emitted(0))
    assert emitted == 20


def test_the_example_samples_inside_a_jit(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "inside_jit.py"))
    first, second = capsys.readouterr().out.splitlines()
    assert first != second
    assert example["tokens"].shape == (2, 12) and (example["tokens"] >= 0).all()
    assert example["reward"].tolist() == pytest.approx((example["tokens"] % 2 == 0).mean(axis=1).tolist())
