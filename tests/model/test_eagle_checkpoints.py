"""What loads and what is refused. tests/decode/drafters/test_eagle.py compares the logits of each layout."""

import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import save_file

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import CheckpointError, DrafterError
from specjax.model.draft.eagle_config import read_eagle_config
from specjax.model.draft.eagle_loader import eagle_layout, eagle_prefixes, is_eagle, load_eagle, named_target
from specjax.model.layers.rope import YarnScaling
from specjax.model.loading.config import read_config
from specjax.model.loading.conversion import convert
from specjax.model.loading.kinds import load_model

TAP_IDS = "eagle_aux_hidden_state_layer_ids"


@pytest.fixture
def target(golden):
    return read_config(open_checkpoint(golden / "eagle" / "target"))


@pytest.fixture
def changed(golden, tmp_path):
    """Opens a copy of a golden head with other settings or tensors. None drops a tensor; `layer` edits the nested."""

    def change(case, tensors=None, layer=None, **settings):
        source = open_checkpoint(golden / "eagle" / case)
        folder = shutil.copytree(source.folder, tmp_path / case)
        if layer:
            settings["transformer_layer_config"] = source.config["transformer_layer_config"] | layer
        (folder / "config.json").write_text(json.dumps(source.config | settings))
        if tensors:
            merged = {name: tensor.read() for name, tensor in source.tensors.items()} | tensors
            save_file({name: x for name, x in merged.items() if x is not None}, folder / "model.safetensors")
        return open_checkpoint(folder)

    return change


def same_weights(a, b):
    return all(np.array_equal(x, y) for x, y in zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True))


def test_every_head_is_recognised_and_checks_without_a_target(golden):
    folders = sorted(path.parent for path in golden.glob("*/*/config.json"))
    heads = sorted(golden.glob("block/peagle*"))
    heads += [folder for folder in folders if folder.parent.name == "eagle" and folder.name != "target"]
    heads.append(golden / "training-v1" / "eagle3")
    assert [folder for folder in folders if is_eagle(open_checkpoint(folder))] == heads
    for folder in heads:
        eagle_layout(open_checkpoint(folder)).check()


@pytest.mark.parametrize("case", ["modelopt", "modelopt-early"])
def test_the_target_loads_from_a_checkpoint_that_holds_both(golden, case):
    both, alone = (open_checkpoint(golden / "eagle" / name) for name in (case, "target"))
    assert eagle_prefixes(alone) == ()
    assert same_weights(load_model(both), load_model(alone))


@pytest.mark.parametrize("case", ["original", "modelopt", "nemo"])
def test_a_converted_head_loads_the_same(golden, target, tmp_path, case):
    source = golden / "eagle" / case
    before, after = (load_eagle(open_checkpoint(path), target) for path in (source, convert(source, tmp_path / "out")))
    assert before.config == after.config
    assert same_weights(before, after)


def test_a_head_may_name_its_target(changed):
    assert named_target(changed("speculators")) == "example/target"
    assert named_target(changed("original")) is None


def test_a_head_is_cast_but_its_map_is_not(changed, target):
    head = load_eagle(changed("original"), target, "bfloat16")
    assert {leaf.dtype for leaf in jax.tree.leaves(head)} == {jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.int32)}


def test_a_head_does_not_inherit_the_targets_rope_or_length(changed, target):
    config = load_eagle(changed("eagle1", max_position_embeddings=None), target).config
    assert (config.layers.rope.theta, config.layers.rope.scaling, config.trained_length) == (10_000, None, 2048)


def test_a_head_keeps_the_yarn_that_model_optimizer_adds(changed, target):
    added = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 2048}
    rope = load_eagle(changed("modelopt-exported", rope_scaling=added), target).config.layers.rope
    assert (rope.theta, rope.scaling) == (300, YarnScaling(32, 2048))
    assert rope.attention_factor == pytest.approx(1.34657, abs=1e-5)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_a_head_of_llama_layers_may_bear_its_targets_model_type(golden, changed, target, family):
    plain = load_eagle(open_checkpoint(golden / "eagle" / "specforge"), target)
    assert load_eagle(changed("specforge", model_type=family), target).config == plain.config


@pytest.mark.parametrize("case", ["original", "specforge", "speculators", "modelopt-exported", "deepspec", "nemo"])
@pytest.mark.parametrize("value", [None, False, True])
def test_norm_output_says_only_what_the_next_step_takes(changed, case, value):
    config = read_eagle_config(changed(case, norm_output=value))
    assert (config.final_norm, config.norm_output) == (True, bool(value))


def test_a_head_that_specjax_trained_feeds_back_the_state_before_its_norm(golden):
    config = read_eagle_config(open_checkpoint(golden / "training-v1" / "eagle3"))
    assert (config.final_norm, config.norm_output) == (True, False)


@pytest.mark.parametrize(
    ("case", "settings", "windows"),
    [
        ("original", {"sliding_window": 6}, (6,)),
        ("original", {"sliding_window": 6, "use_sliding_window": False}, ()),
        ("original", {"sliding_window": 6, "layer_types": ["full_attention"]}, ()),
        ("eagle1-two-layers", {"sliding_window": 6, "layer_types": ["full_attention", "sliding_attention"]}, (None, 6)),
        ("speculators", {"layer": {"layer_types": None}}, ()),
        ("nemo", {"model_type": "mistral", "sliding_window": 6}, ()),
    ],
)
def test_sliding_windows(changed, target, case, settings, windows):
    assert load_eagle(changed(case, **settings), target).config.windows == windows


def test_a_head_that_counts_its_taps_and_does_not_list_them_needs_them_set(changed, target):
    checkpoint = changed("deepspec", target_layer_ids=None, num_aux_hidden_states=5)
    with pytest.raises(DrafterError, match="reads 5 layers, and does not say which"):
        load_eagle(checkpoint, target)
    assert load_eagle(checkpoint, target, taps=[1, 2, 3, 4, 5]).config.taps == (1, 2, 3, 4, 5)


def test_a_head_under_the_names_of_a_whole_model_is_not_taken_for_one(golden):
    with pytest.raises(CheckpointError, match=r"is a drafter \(EAGLE\)"):
        load_model(golden / "eagle" / "nemo")


def test_fc_bias_may_be_missing_if_the_config_is_silent(changed, target):
    assert load_eagle(changed("eagle1", {"fc.bias": None}), target).fc.bias is None


def test_qkv_bias_is_loaded(changed, target):
    sizes = {"q": 16, "k": 8, "v": 8}
    biases = {f"layers.0.self_attn.{name}_proj.bias": np.ones(size, np.float32) for name, size in sizes.items()}
    head = load_eagle(changed("eagle1", biases, qkv_bias=True), target)
    assert np.asarray(head.first.attention.qkv.bias[...]).tolist() == [1] * 32


@pytest.mark.parametrize(
    ("settings", "override", "taps"),
    [
        ({}, None, (2, 4, 5)),
        ({"eagle_config": {TAP_IDS: [1, 2, 7]}}, None, (2, 3, 8)),
        ({"eagle_config": {TAP_IDS: [2, 3, 7]}}, None, (2, 3, 7)),
        ({TAP_IDS: [1, 2, 7]}, None, (1, 2, 7)),
        ({"target_layer_ids": [0, 2, 6]}, None, (1, 3, 7)),
        ({"target_layer_ids": [2, 3, 6]}, None, (3, 4, 7)),
        ({TAP_IDS: [2, 16, 29]}, [0, 3, 6], (0, 3, 6)),
    ],
)
def test_taps(changed, target, settings, override, taps):
    assert load_eagle(changed("original", **settings), target, taps=override).config.taps == taps


@pytest.mark.parametrize(
    ("case", "other", "taps", "message"),
    [
        ("eagle1", {"hidden_size": 32}, None, "hidden size of 16, and this one has 32"),
        ("specforge", {"hidden_size": 24}, None, "hidden size of 16, and this one has 24"),
        ("original", {"vocab_size": 64}, None, "vocabulary size of 48, and this one has 64"),
        ("speculators", {"num_layers": 12}, None, "layer count of 8, and this one has 12"),
        ("deepspec", {"num_layers": 12}, None, "layer count of 8, and this one has 12"),
        ("modelopt-early", {"num_layers": 12}, None, "layer count of 8, and this one has 12"),
        ("specforge", {"num_layers": 6}, None, "after 7 layers, and the target has 6"),
        ("original", {"num_layers": 6}, None, "need 7 layers, and the target has 6"),
        ("original", {}, [1, 2, 9], "after 9 layers, and the target has 8"),
        ("original", {}, [1, 2], "must be 3 layer numbers"),
        ("original", {}, [1, 2, -1], "must be 3 layer numbers"),
        ("eagle1", {}, [1], "no use for taps"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(changed, target, case, other, taps, message):
    with pytest.raises(DrafterError, match=message):
        load_eagle(changed(case), dataclasses.replace(target, **other), taps=taps)


@pytest.mark.parametrize(
    ("case", "changes", "message"),
    [
        ("eagle1", {"bias": False}, "holds 'fc.bias'"),
        ("eagle1", {"bias": True, "tensors": {"fc.bias": None}}, "lacks 'fc.bias'"),
        ("eagle1", {"tensors": {"layers.0.input_layernorm.weight": np.ones(16, np.float32)}}, "holds 'layers.0.input"),
        ("eagle1", {"num_hidden_layers": 9_999}, "too few tensors"),
        ("original", {"tensors": {"d2t": None}}, "lacks 'd2t'"),
        ("original", {"tensors": {"d2t": np.zeros(19, np.int64)}}, "not as 20 integers"),
        ("original", {"tensors": {"d2t": np.full(20, 29)}}, "distinct token ids from 0 to 47"),
        ("original", {"tensors": {"d2t": np.full(20, -1)}}, "distinct token ids from 0 to 47"),
        ("original", {"tensors": {"d2t": -np.arange(20)}}, "distinct token ids from 0 to 47"),
        ("original", {"tensors": {"d2t": np.zeros(20, np.int64)}}, "t2d that marks other tokens"),
        ("specforge-bare", {"tensors": {"d2t": np.resize([1, -1], 48)}}, "reorders the whole vocabulary"),
        ("original", {"draft_vocab_size": 49}, r"\(49\) exceeds vocab_size \(48\)"),
        ("original", {TAP_IDS: [3, 2, 5]}, "rising list"),
        ("original", {TAP_IDS: [1, 2]}, "fc.weight"),
        ("specforge", {"tensors": {"embed_tokens.weight": None}}, "width 24 for a target of width 16"),
        ("deepspec", {"tensors": {"layers.1.hidden_norm.weight": np.ones(16, np.float32)}}, "several layers read"),
        ("nemo", {"tensors": {"fc.weight": np.ones(16, np.float32)}}, "both with the prefix"),
        ("specforge", {"fc_norm": False}, "holds 'fc_norm.0.weight'"),
        ("specforge", {"eagle_config": {"use_mtp_layernorm": True}}, "use_mtp_layernorm"),
        ("specforge", {"eagle_config": {"parallel_draft_step": 2}}, "parallel_draft_step"),
        ("specforge", {"eagle_config": {"use_input_layernorm_in_first_layer": False}}, "use_input_layernorm"),
        ("specforge", {"eagle_config": {"something_new": 1}}, "something_new"),
        ("modelopt-exported", {"rope_scaling": {"rope_type": "dynamic"}}, "dynamic"),
        ("modelopt", {"eagle": {"num_hidden_layers": 1}}, "which layers"),
        ("speculators", {"speculators_model_type": "peagle"}, "P-EAGLE head needs a mask_token_id"),
        ("speculators", {"speculators_model_type": "eagle"}, "speculators_model_type 'eagle'"),
        ("original", {"parallel_drafting": True}, "P-EAGLE head needs a mask_token_id"),
        ("original", {"tensors": {"mask_hidden": np.ones(48, np.float32)}}, "P-EAGLE head needs a mask_token_id"),
        ("speculators", {"layer": {"model_type": "gemma"}}, "gemma"),
        ("speculators", {"layer": {"layer_types": ["linear_attention"]}}, "linear_attention"),
        ("speculators", {"layer": {"sliding_window": None}}, "no sliding_window"),
    ],
)
def test_a_faulty_or_unknown_checkpoint_is_refused_by_name(changed, case, changes, message):
    with pytest.raises(CheckpointError, match=message):
        eagle_layout(changed(case, **changes)).check()


def test_model_optimizers_settings_must_be_there(changed):
    checkpoint = changed("modelopt")
    (checkpoint.folder / "modelopt_state.pth").unlink()
    with pytest.raises(CheckpointError, match=r"modelopt_state\.pth is missing"):
        eagle_layout(checkpoint)
