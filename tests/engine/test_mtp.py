"""A checkpoint's own MTP head, on the heads that scripts/golden/mtp.py wrote with transformers."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import LLM, DrafterConfig, DrafterError, load_drafter, load_model
from specjax.bench.workloads.models import build_entrants
from specjax.model.loading.conversion import convert
from specjax.model.target import FINAL_STATE
from tests.decode.reference import NoCache
from tests.engine.checks import assert_pool_is_whole
from tests.engine.test_families import GREEDY, PROMPT, SMALL, assert_greedy
from tests.model.test_families import FOLDERS

HEADS = {folder.name: folder for folder in sorted((Path(__file__).parents[1] / "golden/mtp").iterdir())}


def with_head(name, tmp_path):
    folder = shutil.copytree(FOLDERS[name], tmp_path / name)
    tensors = load_file(folder / "model.safetensors") | load_file(HEADS[name] / "head.safetensors")
    save_file(tensors, folder / "model.safetensors")
    return folder


@jax.jit
def two_steps(model, head, tokens):
    positions = jnp.arange(tokens.shape[1])[None]
    states = head.project(model(tokens, positions, NoCache(), (FINAL_STATE,))[1], "xla")
    logits = []
    for step in (1, 2):
        length = tokens.shape[1] - step
        states, _ = head(model, states[:, :length], tokens[:, step:], positions[:, :length], NoCache())
        logits.append(head.logits(model, states))
    return logits


@pytest.mark.parametrize("name", HEADS)
def test_logits_match_transformers_also_after_converting(name, tmp_path):
    folder = with_head(name, tmp_path)
    model = load_model(folder, "float32")
    expected = np.load(HEADS[name] / "expected.npz")
    for source in (folder, convert(folder, tmp_path / "converted")):
        head = load_drafter(DrafterConfig("mtp", checkpoint=source), model).head
        first, second = two_steps(model, head, expected["tokens"])
        np.testing.assert_allclose(first, expected["first"], atol=1e-4)
        np.testing.assert_allclose(second, expected["second"], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["mtp", "mtp,depth=2,top_k=12,tree_size=40,quantization=int8"])
@pytest.mark.parametrize("name", ["qwen3_5_moe_text", "nemotron_h"])
def test_a_chain_and_a_tree_give_the_targets_ids_cold_and_from_the_cache(name, drafter, tmp_path):
    llm = LLM(with_head(name, tmp_path), DrafterConfig.parse(drafter), dtype="float32", **SMALL)
    results = [llm.generate([PROMPT], GREEDY)[0] for _ in range(2)]
    for result in results:
        assert_greedy(load_model(FOLDERS[name], "float32"), result)
    assert [result.cached_tokens for result in results] == [0, 128] and results[0].stats == results[1].stats
    assert results[0].stats.accepted or drafter == "mtp"
    assert_pool_is_whole(llm)


def test_a_head_takes_new_weights_under_its_stored_names(tmp_path):
    name = "qwen3_5_moe_text"
    llm = LLM(with_head(name, tmp_path), "mtp", **SMALL)
    tensors = {key: 2 * value for key, value in load_file(HEADS[name] / "head.safetensors").items()}
    before = jax.tree.leaves(llm._runner.speculator.drafter)
    llm.update_weights(drafter=tensors)
    for old, new in zip(before, jax.tree.leaves(llm._runner.speculator.drafter), strict=True):
        np.testing.assert_array_equal(2 * old, new)


def test_a_head_that_is_not_there_is_refused_by_name():
    with pytest.raises(DrafterError, match="A llama model has no MTP head"):
        LLM(FOLDERS["llama"], "mtp")
    with pytest.raises(DrafterError, match="was saved without its MTP head"):
        LLM(FOLDERS["qwen3_5"], "mtp")
    with pytest.raises(DrafterError, match="A model in memory has no MTP head"):
        LLM(load_model(FOLDERS["qwen3_5"]), "mtp")


def test_a_benchmark_takes_a_checkpoints_own_head_and_a_random_one_for_a_preset(tmp_path):
    folder = with_head("qwen3_5_text", tmp_path)
    model = load_model(folder, "float32")
    stored = load_file(HEADS["qwen3_5_text"] / "head.safetensors")["mtp.fc.weight"]
    for name, is_stored in ((str(folder), True), ("qwen3.5-9b", False)):
        _, entrant = build_entrants(name, {"mtp": DrafterConfig("mtp")}, [], model, None)
        assert np.array_equal(entrant.drafter.head.join.weight[...], stored) == is_stored
