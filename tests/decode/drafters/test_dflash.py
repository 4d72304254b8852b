import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.tensor import Tensor
from specjax.decode import StaticTree
from specjax.decode.drafters.dflash import DFlash
from specjax.errors import CheckpointError, DrafterError
from specjax.model.draft.dflash import DFlashConfig, DFlashNetwork, Sight, default_layer_ids, random_dflash
from specjax.model.draft.dflash_loader import dflash_layout, is_dflash
from specjax.model.loading.kinds import load_model
from specjax.model.presets import preset_config
from specjax.model.target import FINAL_STATE
from tests.decode.drafters.parallel_rig import (
    GOLDEN,
    assert_matches_oracle,
    assert_shares_noise,
    edited,
    without_opinion,
)
from tests.tiny_models import TINY, tiny_model

LAYOUTS = ["z-lab", "z-lab-variants", "z-lab-two-sided-window", "speculators", "speculators-variants"]
LAYOUTS += ["deepspec", "modelopt-causal", "modelopt-window"]
BAD_OFFSETS = Tensor((16,), np.dtype(int), np.full(16, 40).__getitem__)


@pytest.fixture(scope="module")
def target():
    return load_model(GOLDEN / "dflash" / "target")


def layout(name, **changes):
    return dflash_layout(edited(f"dflash/{name}", **changes))


@pytest.mark.parametrize("name", LAYOUTS)
def test_logits_match_the_oracle(target, name):
    drafter = DFlash.create(layout(name).load())
    assert drafter.depth == (4 if name in ("speculators-variants", "deepspec") else 3)
    assert_matches_oracle(target, drafter, "dflash", name)


def test_a_smaller_drafter_still_runs_the_whole_block(target):
    drafter = DFlash.create(layout("z-lab").load()).smaller()
    assert (drafter.depth, drafter.scratch_slots) == (2, 3)
    assert_matches_oracle(target, drafter, "dflash", "z-lab")


def test_noise_is_the_targets_under_a_reduced_vocabulary():
    token_ids = np.sort(np.random.default_rng(0).permutation(32)[:26])
    config = DFlashConfig(
        layers=dataclasses.replace(TINY, num_layers=1, qk_norm=True),
        sights=(Sight(),),
        taps=(1,),
        target_layers=2,
        block_size=4,
        mask_token_id=0,
        draft_vocab_size=26,
    )
    abstract = nnx.eval_shape(lambda: DFlashNetwork(config, rngs=nnx.Rngs(0)))
    network = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract)
    network.id_offsets.set_value(token_ids - np.arange(26))
    assert_shares_noise(without_opinion(tiny_model()), DFlash.create(network), token_ids)


def test_the_random_drafter_has_the_published_shape():
    network = nnx.eval_shape(lambda: random_dflash(preset_config("llama-3.1-8b"), "bfloat16"))
    config = network.config
    assert (config.taps, config.block_size, config.layers.intermediate_size) == ((2, 9, 16, 23, 30), 10, 12_288)
    with pytest.raises(DrafterError, match="at most 9, not 10"):
        DFlash(StaticTree.chain(10), network)


def test_default_layers_round_half_to_even():
    assert [default_layer_ids(*counts) for counts in [(32, 1), (7, 3), (9, 3)]] == [[16], [1, 2, 4], [1, 4, 6]]


def test_the_spelling_of_transformers_4_means_the_same():
    old = layout(
        "z-lab", rope_parameters=None, rope_theta=50, rope_scaling=None, layer_types=None, eos_token_id=151_645
    )
    assert old.abstract.config == layout("z-lab").abstract.config


@pytest.mark.parametrize(
    ("changes", "sights"),
    [
        ({"layer_types": None, "max_window_layers": 1}, (Sight(), Sight(causal=True, window=3))),
        ({"use_sliding_window": False}, (Sight(causal=True), Sight())),
        ({"is_causal": True}, (Sight(causal=True, window=3), Sight(causal=True))),
        ({"dflash_config": {"mask_token_id": 1, "causal": False}}, (Sight(window=3), Sight())),
        ({"dflash_config": {"mask_token_id": 1, "causal": True}, "is_causal": False}, (Sight(window=3), Sight())),
    ],
)
def test_what_z_lab_layers_see(changes, sights):
    assert layout("z-lab-variants", **changes).abstract.config.sights == sights


def test_the_last_layers_output_is_normed_for_z_lab_and_not_for_deepspec():
    taps = [layout(name, target_layer_ids=[0, 5]).abstract.config.taps for name in ("z-lab", "deepspec")]
    assert taps == [(1, FINAL_STATE), (1, 6)]


def test_a_speculators_window_can_see_its_whole_block():
    [sight, _] = layout("speculators-variants", sliding_window_non_causal=True).abstract.config.sights
    assert sight.visible(np.array([[0], [3]]), np.arange(-4, 4)).tolist() == [[False] + [True] * 7] * 2


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("z-lab", {"architectures": ["DFlash2DraftModel"]}, "conv_kernel_size"),
        ("z-lab", {"add": {"candidate_selector.successor_codebook": BAD_OFFSETS}}, "holds 'candidate_selector"),
        ("speculators", {"speculators_model_type": "dflash2"}, "lacks 'candidate_selector"),
        ("speculators", {"speculators_model_type": "dspark"}, "lacks 'markov_head"),
        ("speculators", {"speculators_model_type": "xpress"}, "'xpress' is not DFlash"),
        ("z-lab", {"dflash_config": {"projector_type": "domino"}}, "is a Domino drafter"),
        ("z-lab", {"architectures": ["LiLiCorrDraftModel"]}, "is a LiLiCorr drafter"),
        ("z-lab", {"dflash_config": {"mask_token_id": 1, "shift": True}}, "'shift' in dflash_config"),
        ("z-lab", {"dflash_config": {"projector_type": "other"}}, "projector_type 'other'"),
        ("deepspec", {"markov_rank": 256}, "lacks 'markov_head.markov_w1.weight'"),
        ("deepspec", {"add": {"confidence_head.proj.weight": BAD_OFFSETS}}, "holds 'confidence_head"),
        ("deepspec", {"add": {"markov_head.markov_w1.weight": BAD_OFFSETS}}, "holds 'markov_head"),
        ("z-lab", {"dflash_config": {"mask_token_id": 1, "use_swa": True}}, "no sliding_window"),
        ("z-lab", {"target_layer_ids": [-1, 2]}, "list of layer numbers"),
        ("z-lab", {"dflash_config": {}}, "mask_token_id"),
        ("z-lab", {"dflash_config": {"mask_token_id": 48}}, "from 0 to 47, not 48"),
        ("z-lab", {"block_size": 1}, "block_size"),
        ("z-lab", {"target_layer_ids": [1, 6]}, r"\[1, 6\] .* num_target_layers \(6\)"),
        ("z-lab", {"target_layer_ids": [1]}, r"fc.weight \[16, 32\]"),
        ("z-lab", {"target_layer_ids": "all"}, "list of layer numbers"),
        ("z-lab", {"layer_types": ["linear_attention"] * 2}, "linear_attention"),
        ("z-lab", {"model_type": "gemma3"}, "gemma3"),
        ("z-lab", {"num_hidden_layers": 9_999}, "too few tensors"),
        ("z-lab", {"drop": "layers.1.self_attn.k_norm"}, "lacks 'layers.1.self_attn.k_norm.weight'"),
        ("z-lab-variants", {"attention_bias": False}, "holds 'layers.0.self_attn.k_proj.bias'"),
        ("speculators", {"target_hidden_size": 64}, r"target_hidden_size \(64\)"),
        ("speculators", {"aux_hidden_state_layer_ids": None}, "aux_hidden_state_layer_ids"),
        ("speculators-variants", {"drop": "d2t"}, "lacks 'd2t'"),
        ("speculators-variants", {"add": {"d2t": BAD_OFFSETS}}, "ids from 0 to 47"),
    ],
)
def test_a_faulty_or_unknown_checkpoint_is_refused(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        layout(name, **changes).check()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("z-lab", {"hidden_size": 64}, "hidden size is 16, and this one's is 64"),
        ("z-lab", {"vocab_size": 50}, "vocabulary size is 48, and this one's is 50"),
        ("z-lab", {"num_layers": 8}, "layer count is 6, and this one's is 8"),
        ("speculators", {"num_layers": 3}, "after 4 layers, and the target has 3"),
    ],
)
def test_another_target_is_refused(target, name, changes, message):
    with pytest.raises(DrafterError, match=message):
        layout(name).abstract.check_fits(dataclasses.replace(target.config, **changes))


def test_only_dflash_is_taken_for_dflash():
    assert all(is_dflash(open_checkpoint(GOLDEN / "dflash" / name)) for name in LAYOUTS)
    assert not any(is_dflash(open_checkpoint(GOLDEN / name)) for name in ("dflash/target", "medusa/vllm"))
