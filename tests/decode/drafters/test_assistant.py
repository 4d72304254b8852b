"""Gemma 4's assistant, on the folders that scripts/golden/assistant.py wrote with transformers."""

import dataclasses
import itertools
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import LLM, CheckpointError, DrafterConfig, DrafterError, SamplingParams, load_drafter, load_model
from specjax.checkpoint.folder import open_checkpoint
from specjax.decode import StaticTree, pad_prompts
from specjax.decode.drafters.assistant import Assistant
from specjax.decode.generation import begin
from specjax.decode.stepper import jit_prefill
from specjax.engine.scheduler.adaptive_controller import AdaptiveController, Choice
from specjax.model.draft.assistant_loader import assistant_layout, read_assistant_config
from specjax.model.loading.config import config_from_json
from specjax.model.loading.conversion import convert
from specjax.model.quantize import quantization_of
from specjax.pytree import size_of
from tests.engine.checks import assert_pool_is_whole
from tests.engine.test_families import GREEDY, assert_greedy
from tests.model.test_families import FOLDERS

ASSISTANTS = {folder.name: folder for folder in sorted((Path(__file__).parents[2] / "golden/assistant").iterdir())}
CLUSTERED = "gemma4_text"
PROMPT = np.random.default_rng(0).integers(48, size=129).tolist()
SEEN = []


def prefilled(target, drafter, prompts):
    speculator, state = jax.jit(begin, static_argnames="max_tokens")(
        target, *pad_prompts(prompts), max_tokens=4, drafter=drafter
    )
    state = jit_prefill(speculator, state)
    return state.context(speculator, state.rows.running), state.memory


@jax.jit
def first_logits(drafter, context, states):
    final = drafter.run(context, context.rows.newest[:, None], states[:, None])
    return drafter.network.logits(final, "xla")[:, 0]


def changed(tmp_path, text=None, **settings):
    folder = shutil.copytree(ASSISTANTS[CLUSTERED], tmp_path / "assistant")
    raw = json.loads((folder / "config.json").read_text()) | settings
    (folder / "config.json").write_text(json.dumps(raw | {"text_config": raw["text_config"] | (text or {})}))
    return folder


@pytest.mark.parametrize("name", [CLUSTERED, pytest.param("gemma4_unified", marks=pytest.mark.slow)])
def test_a_chain_has_the_logits_of_transformers(name):
    expected = np.load(ASSISTANTS[name] / "expected.npz")
    target = load_model(FOLDERS[name], "float32")
    drafter = load_drafter(DrafterConfig(ASSISTANTS[name], depth=3), target)
    context, memory = prefilled(target, drafter, [expected["tokens"].tolist()])
    tree, _ = jax.jit(Assistant.propose)(drafter, context, memory)
    assert tree.tokens[0, 1:].tolist() == expected["logits"].argmax(axis=-1).tolist()
    np.testing.assert_allclose(tree.drawn_from[0, :3], expected["logits"], atol=3e-5, rtol=0)


class Watched(Assistant):
    def propose(self, context, memory):
        logits = first_logits(self, context, memory.rows)
        jax.debug.callback(lambda *row: SEEN.append(row), context.active[0], context.rows.lengths[0], logits[0])
        return super().propose(context, memory)


@pytest.mark.slow
@pytest.mark.parametrize("devices", [1, 2])
def test_the_engine_drafts_as_from_a_fresh_whole_cache(devices, tmp_path, monkeypatch):
    """With freed pages, pauses and a cached prefix. A window of one page needs a second at the edge of a page."""
    if jax.local_device_count() < devices:
        pytest.skip("needs JAX_NUM_CPU_DEVICES=2")
    turns = itertools.count()

    def alternate(controller, rows, ready, *_):
        return Choice(ready[-(next(turns) % 2)], 5)

    monkeypatch.setattr(AdaptiveController, "choose", alternate)
    target = load_model(FOLDERS[CLUSTERED], "float32")
    target = target.configured(windows=tuple(window and 64 for window in target.config.windows))
    network = assistant_layout(open_checkpoint(changed(tmp_path, {"sliding_window": 64})), "float32").load()
    shape = StaticTree([[0], [1], [2], [0, 0], [1, 0]])
    llm = LLM(target, Watched(shape, network), max_num_seqs=1, max_model_len=256, tensor_parallel_size=devices)
    assert [window and window.horizon for window in llm._runner.capacity.layout.windows] == [None, 65]
    llm.warm_up()
    drafter = Assistant(shape, network)

    for cached in (0, 64):
        turns = itertools.count()
        SEEN.clear()
        [result] = llm.generate([PROMPT], SamplingParams(seed=0, max_tokens=100, ignore_eos=True))
        jax.effects_barrier()
        assert result.cached_tokens == cached and result.stats.accepted
        text = PROMPT + result.token_ids
        context, memory = prefilled(target, drafter, [text[:length] for length in range(len(PROMPT), len(text))])
        expected = first_logits(drafter, context, memory.rows)
        found = {int(length): logits for active, length, logits in SEEN if active}
        assert min(found) == len(PROMPT) and max(found) > 200 and np.diff(sorted(found)).max() > 5
        for length, logits in found.items():
            np.testing.assert_allclose(logits, expected[length - len(PROMPT)], atol=1e-3, rtol=0)
    assert_pool_is_whole(llm)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({}, {}),
        ({"depth": 3, "top_k": 3, "lookup": "suffix", "quantization": "int8"}, {"sliding_window": 5}),
    ],
)
def test_a_folder_drafts_and_the_ids_stay_the_targets(settings, options):
    drafter = DrafterConfig(ASSISTANTS[CLUSTERED], **settings)
    llm = LLM(
        FOLDERS[CLUSTERED], drafter, dtype="float32", max_num_seqs=2, max_model_len=200, adaptive=False, **options
    )
    for result in llm.generate([PROMPT, PROMPT[:1]], GREEDY):
        assert_greedy(llm._runner.speculator.target, result)
        assert result.stats.drafted
    assert_pool_is_whole(llm)


@pytest.mark.slow
@pytest.mark.parametrize("name", ASSISTANTS)
def test_it_can_be_converted(name, tmp_path):
    target = load_model(FOLDERS[name], "float32")
    network = load_drafter(ASSISTANTS[name], target).network
    converted = load_drafter(convert(ASSISTANTS[name], tmp_path / "plain"), target).network
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(converted), jax.tree.leaves(network))
    packed = load_drafter(convert(ASSISTANTS[name], tmp_path / "int8", quantization="int8"), target).network
    assert quantization_of(packed) == "int8" and size_of(packed) < size_of(network)


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        ({"hidden_size_per_layer_input": 8}, {}, "hidden_size_per_layer_input"),
        ({"enable_moe_block": True}, {}, "enable_moe_block"),
        ({"num_kv_shared_layers": 1}, {}, "num_kv_shared_layers"),
        ({}, {"num_centroids": 5}, "must divide"),
        ({}, {"centroid_intermediate_top_k": 13}, "exceeds num_centroids"),
        ({}, {"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({}, {"use_ordered_embeddings": False}, "masked_embedding"),
    ],
)
def test_a_setting_that_is_not_computed_is_refused(text, settings, cause, tmp_path):
    with pytest.raises(CheckpointError, match=cause):
        assistant_layout(open_checkpoint(changed(tmp_path, text, **settings))).check()


def test_clusters_must_hold_each_token_once(tmp_path):
    weights = changed(tmp_path) / "model.safetensors"
    save_file(load_file(weights) | {"masked_embedding.token_ordering": np.zeros(48, np.int64)}, weights)
    with pytest.raises(CheckpointError, match="distinct token ids"):
        assistant_layout(open_checkpoint(weights.parent))


def test_another_target_is_refused():
    config = read_assistant_config(open_checkpoint(ASSISTANTS[CLUSTERED]))
    target = config_from_json(json.loads((FOLDERS[CLUSTERED] / "config.json").read_text()))
    assert config.sources(target) == (1, 2)
    with pytest.raises(DrafterError, match="hidden size of 32, and this one has 64"):
        config.sources(dataclasses.replace(target, hidden_size=64))
    for name, cause in (("llama", "only for Gemma 4"), ("gemma4", "key heads")):
        with pytest.raises(DrafterError, match=cause):
            LLM(FOLDERS[name], ASSISTANTS[CLUSTERED])
    with pytest.raises(CheckpointError, match="is a drafter"):
        load_model(ASSISTANTS[CLUSTERED])
