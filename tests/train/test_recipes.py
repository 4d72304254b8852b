from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from specjax.cache.none import NoCache
from specjax.checkpoint.folder import open_checkpoint
from specjax.model.draft.eagle_loader import eagle_layout
from specjax.model.draft.export import export_eagle3, export_medusa
from specjax.model.draft.medusa_loader import medusa_layout
from specjax.train.data.batches import Batch
from specjax.train.recipes.eagle import Eagle3Recipe, ScaledHead
from specjax.train.recipes.medusa import MedusaRecipe, fit_choices
from specjax.train.recipes.recipe import Guess, Recipe
from tests.decode.drafters import test_eagle as decoding

GOLDEN = Path(__file__).parents[1] / "golden"


def test_training_and_decoding_give_the_same_logits_at_each_depth(tmp_path):
    target, _ = decoding.target_and_states()
    head = decoding.golden_head("original")
    scales = np.random.default_rng(0).uniform(0.5, 2, (3, target.config.hidden_size)).astype(np.float32)
    recipe, network = Eagle3Recipe(target, head.token_ids(), 1.0, decoding.STEPS), ScaledHead(head, jnp.asarray(scales))
    recipe.export(network, None, tmp_path)
    exported = eagle_layout(open_checkpoint(tmp_path)).load()
    drafts, decoded = decoding.draft(exported)

    tokens = np.pad(decoding.TOKENS, [(0, 0), (0, decoding.STEPS)])
    for row, length in enumerate(decoding.LENGTHS):
        tokens[row, length : length + decoding.STEPS] = drafts[row]

    @jax.jit
    def unroll(recipe, network, tokens):
        _, states, _ = recipe.target(tokens, jnp.arange(tokens.shape[1])[None], NoCache(), recipe.taps(target.config))
        return jnp.stack([guess.logits for guess in recipe.guess(network, tokens, states)], axis=2)

    trained = np.asarray(unroll(recipe, network, tokens))[[0, 1], decoding.LENGTHS - 2]
    np.testing.assert_allclose(trained, np.asarray(decoded)[..., recipe.token_ids], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "layout", "export"),
    [("eagle/original", eagle_layout, export_eagle3), ("medusa/vllm", medusa_layout, export_medusa)],
)
def test_an_export_holds_the_tensors_that_the_oracle_wrote(name, layout, export, tmp_path):
    checkpoint = open_checkpoint(GOLDEN / name)
    network = decoding.golden_head("original") if layout is eagle_layout else layout(checkpoint).load()
    export(network, tmp_path)
    written = load_file(tmp_path / "model.safetensors")
    assert written.keys() == checkpoint.tensors.keys()
    for key, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(written[key], tensor.read(), strict=True)


class Foresight(MedusaRecipe):
    """It reads the answers off the target's later states, except at the slots that the network marks."""

    def guess(self, wrong, tokens, states):
        right = states[:, :, -1] @ self.output_rows().T
        return [Guess(jnp.where(wrong[..., None], -1, 1) * jnp.roll(right, -1 - j, axis=1)) for j in range(self.depth)]


def test_the_loss_falls_on_the_taught_tokens_at_each_depth(model):
    recipe, loss = Foresight(model, jnp.arange(220, 320), 1.0, 2), jax.jit(Recipe.loss)
    states = np.random.default_rng(0).standard_normal((1, 10, 1, 32), np.float32)
    tokens = np.where(np.arange(10) == 8, 5, 250)[None]  # 5 cannot be drafted
    batch = Batch(tokens, np.isin(np.arange(10), [6, 8])[None])

    for slot, depth in [(0, None), (3, 1), (4, 0), (5, None), (6, None)]:
        total, tally = jax.device_get(loss(recipe, np.arange(10)[None] == slot, batch, states))
        assert tally.slots.tolist() == [2, 2]
        assert (tally.loss > 1e-3).tolist() == [depth == 0, depth == 1]
        assert tally.hits[:, 0].tolist() == [depth != 0, depth != 1]
        assert total == pytest.approx(tally.loss[0] + 0.8 * tally.loss[1])


def test_eagles_output_is_not_trained():
    network = ScaledHead(decoding.golden_head("original"), jnp.ones((3, 16)))
    frozen = nnx.split(network, Eagle3Recipe.trained, ...)[2]
    assert {path for path, _ in nnx.to_flat_state(frozen)} == {
        ("head", "head", "weight"),
        ("head", "offsets"),
        ("scales",),
    }


def test_a_fitted_tree_holds_the_likeliest_paths():
    accuracy = np.array([[0.6, 0.2, 0.05], [0.5, 0.1, 0.01]])
    assert fit_choices(accuracy, 5) == ((0,), (1,), (0, 0), (0, 1), (1, 0))
    assert len(fit_choices(np.zeros((2, 3)), 100)) == 12
