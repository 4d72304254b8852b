"""Training DFlash and DSpark."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from specjax.cache.none import NoCache
from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import TrainingError
from specjax.model.draft.dflash_loader import dflash_layout
from specjax.model.loading.kinds import load_model
from specjax.model.presets import preset_config
from specjax.model.target import FINAL_STATE
from specjax.train.recipes.dflash import DFlashRecipe, DSparkRecipe, ScaledNetwork
from specjax.train.settings import Settings
from tests.decode.drafters.parallel_rig import GOLDEN
from tests.tiny_models import TINY
from tests.train.test_job import assert_same_weights, count_updates

ORACLES = [(DFlashRecipe, "dflash/z-lab"), (DSparkRecipe, "block/dspark-vanilla")]


def scaled_oracle(kind, folder):
    """The recipe, and the oracle's network with scales that its `fc` undoes."""
    target = load_model((GOLDEN / folder).with_name("target"))
    network = dflash_layout(open_checkpoint(GOLDEN / folder)).load()
    scales = 2.0 ** np.random.default_rng(0).integers(-2, 3, (len(network.config.taps), 16)).astype(np.float32)
    network.fc.weight.set_value(network.fc.weight[...] / scales.reshape(-1))
    return kind(target, jnp.arange(48), 1.0, network.config.max_drafts), ScaledNetwork(network, jnp.asarray(scales))


@pytest.mark.parametrize(("kind", "folder"), ORACLES)
def test_training_gives_the_oracles_logits_at_each_depth(kind, folder):
    recipe, network = scaled_oracle(kind, folder)
    family, name = folder.split("/")
    golden = np.load(GOLDEN / family / "expected.npz")
    anchors = golden["anchors"]
    tokens = np.tile(golden["tokens"], (len(anchors), 1))
    for row, anchor in enumerate(anchors):
        tokens[row, anchor + 1 : anchor + 1 + recipe.depth] = golden[name][row].argmax(axis=-1)

    @jax.jit
    def every_block(recipe, network, tokens):
        taps = (*network.network.config.taps, FINAL_STATE)
        _, states, _ = recipe.target(tokens, jnp.arange(tokens.shape[1])[None], NoCache(), taps)
        return jnp.stack([guess.logits for guess in recipe.guess(network, tokens, states)], axis=2)

    logits = np.asarray(every_block(recipe, network, tokens))[np.arange(len(anchors)), anchors - 1]
    np.testing.assert_allclose(logits, golden[name], atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "folder"), ORACLES)
def test_an_export_holds_what_the_oracle_wrote(kind, folder, tmp_path):
    recipe, network = scaled_oracle(kind, folder)
    recipe.export(network, None, tmp_path)
    theirs, ours = open_checkpoint(GOLDEN / folder), open_checkpoint(tmp_path)
    left_out = ("embed_tokens.", "lm_head.", "confidence_head.")
    assert ours.tensors.keys() == {name for name in theirs.tensors if not name.startswith(left_out)}
    for name, tensor in ours.tensors.items():
        np.testing.assert_array_equal(tensor.read(), theirs.tensors[name].read(), strict=True)
    assert ours.config["architectures"] == theirs.config["architectures"]
    assert dflash_layout(ours).abstract.config == dflash_layout(theirs).abstract.config


def test_a_reduced_output_is_not_trained():
    network = dflash_layout(open_checkpoint(GOLDEN / "block" / "dspark-speculators")).abstract
    frozen = nnx.split(ScaledNetwork(network, jnp.ones((2, 16))), DSparkRecipe.trained, ...)[2]
    paths = {path for path, _ in nnx.to_flat_state(frozen)}
    assert paths == {("network", "head", "weight"), ("network", "id_offsets"), ("scales",)}


def test_the_taps_lie_between_layers_and_at_8b_are_the_published_ones():
    assert DSparkRecipe.taps(preset_config("qwen3-8b")) == (2, 10, 18, 26, 34, FINAL_STATE)
    assert DSparkRecipe.taps(TINY) == (1, FINAL_STATE)
    with pytest.raises(TrainingError, match="only one layer"):
        DSparkRecipe.taps(dataclasses.replace(TINY, num_layers=1))


def test_by_default_a_block_has_seven_drafts_over_the_whole_vocabulary():
    plan = Settings(kind="dspark").for_machine(
        on_cpu=False, devices=1, memory=2**34, hidden_size=64, vocab_size=50_000, max_positions=4096
    )
    assert (plan.depth, plan.draft_vocab) == (7, 50_000)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "draft_vocab"), [("dflash", None), ("dspark", None), ("dspark", 256)])
def test_it_learns_and_an_interrupted_run_reaches_the_same_weights(run, kind, draft_vocab, tmp_path, monkeypatch):
    settings = {"kind": kind, "draft_vocab": draft_vocab, "epochs": 20}
    untrained = run(tmp_path / "untrained", **settings | {"epochs": 1}, learning_rate=1e-9, trials=4)
    report = run(tmp_path / "whole", **settings, trials=4)
    assert report.held_out_loss < 0.5 * untrained.held_out_loss
    assert report.held_out_accuracy[-1] > 0.4 > 2 * untrained.held_out_accuracy[-1]
    assert report.tokens_per_round > max(1.5, untrained.tokens_per_round)
    assert json.loads((tmp_path / "whole" / "config.json").read_text()).get("draft_vocab_size") == draft_vocab
    assert ("d2t" in load_file(tmp_path / "whole" / "model.safetensors")) == bool(draft_vocab)

    def interrupt(number, learner):
        if number == 3:
            raise KeyboardInterrupt
        return learner

    calls = count_updates(monkeypatch, interrupt)
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path / "resumed", **settings, save_seconds=0)
    run(tmp_path / "resumed", **settings)
    assert len(calls) == report.steps + 1
    assert_same_weights(tmp_path / "resumed", tmp_path / "whole")


@pytest.mark.slow
def test_on_sampled_text_the_markov_head_knows_what_a_block_cannot(run, tmp_path):
    settings = {"temperature": 0.7, "draft_vocab": None, "epochs": 10}
    dflash, dspark = (run(tmp_path / kind, kind=kind, **settings) for kind in ("dflash", "dspark"))
    assert dspark.held_out_accuracy[-1] > dflash.held_out_accuracy[-1] + 0.1
