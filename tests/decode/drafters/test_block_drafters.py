"""DSpark, DFlash2 and P-EAGLE."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

from specjax import LLM, DrafterConfig, SamplingParams, load_drafter
from specjax.checkpoint.tensor import Tensor
from specjax.decode import DynamicTree, StaticTree, check_drafter
from specjax.decode.drafters.dflash import DFlash
from specjax.errors import CheckpointError, DrafterError
from specjax.model.draft.dflash import DFlashConfig, DFlashNetwork, Sight
from specjax.model.draft.dflash_loader import dflash_layout
from specjax.model.draft.eagle_loader import eagle_layout
from specjax.model.draft.successors import SuccessorConfig
from specjax.model.loading.conversion import convert
from specjax.model.loading.kinds import load_model
from specjax.model.quantize import quantization_of
from tests.decode.drafters.parallel_rig import (
    GOLDEN,
    assert_matches_oracle,
    assert_shares_noise,
    edited,
    without_opinion,
)
from tests.tiny_models import TINY, tiny_model

FOLDER = GOLDEN / "block"
ONE_OF_EACH = ["dspark-speculators", "dflash2-z-lab", "peagle-variants"]
OTHERS = ["dspark-vanilla", "dspark-gated", "dspark-rnn", "dflash2-speculators", "peagle"]


@pytest.fixture(scope="module")
def target():
    return load_model(FOLDER / "target")


def layout(name, **changes):
    return (eagle_layout if "eagle" in name else dflash_layout)(edited(f"block/{name}", **changes))


def chain(folder, target):
    return load_drafter(DrafterConfig(folder, depth=3 if "dflash2" in folder.name else 4, top_k=1), target)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHERS)])
def test_logits_match_the_oracle_along_its_chain(target, name):
    assert_matches_oracle(target, chain(FOLDER / name, target), "block", name)


@pytest.mark.slow
def test_p_eagle_runs_no_masks_for_one_draft(target):
    assert_matches_oracle(target, chain(FOLDER / "peagle", target).replace(shape=StaticTree([[0]])), "block", "peagle")


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_converted_drafter_is_the_same_and_a_quantized_one_keeps_the_rules(target, name, tmp_path):
    convert(FOLDER / name, tmp_path / name)
    assert_matches_oracle(target, chain(tmp_path / name, target), "block", name)

    convert(FOLDER / name, tmp_path / "small", quantization="int8")
    stored = load_drafter(tmp_path / "small", target)
    rounded = load_drafter(DrafterConfig(FOLDER / name, quantization="int8"), target)
    assert quantization_of(stored) == quantization_of(rounded) == "int8"
    check_drafter(stored, target, max_tokens=16)


@pytest.mark.slow
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_it_serves_in_bfloat16_under_rejection_sampling_and_controls(name):
    drafter = DrafterConfig(FOLDER / name, choices=[[0], [1], [0, 0], [0, 1], [1, 0]])
    llm = LLM(FOLDER / "target", drafter, dtype="bfloat16", acceptance="rejection", max_model_len=64)
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True, top_k=8, logit_bias={5: -100.0})
    [result] = llm.generate([[1, 2, 3]], params)
    assert len(result.token_ids) == 40 and 5 not in result.token_ids


@pytest.mark.slow
def test_dsparks_noise_is_the_targets_under_a_reduced_vocabulary():
    token_ids = np.sort(np.random.default_rng(0).permutation(32)[:26])
    config = DFlashConfig(
        layers=dataclasses.replace(TINY, num_layers=1, qk_norm=True),
        sights=(Sight(),),
        taps=(1,),
        target_layers=2,
        block_size=4,
        mask_token_id=0,
        draft_vocab_size=26,
        successors=SuccessorConfig("vanilla", rank=4),
    )
    abstract = nnx.eval_shape(lambda: DFlashNetwork(config, rngs=nnx.Rngs(0)))
    network = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract)
    network.id_offsets.set_value(token_ids - np.arange(26))
    assert_shares_noise(without_opinion(tiny_model()), DFlash(StaticTree.chain(3), network), token_ids)


def test_the_default_is_a_tree_that_the_candidates_can_fill():
    assert DFlash.create(layout("dspark-vanilla").abstract).shape == DynamicTree(depth=4, top_k=8, size=32)
    network = layout("dflash2-z-lab").abstract
    assert DFlash.create(network).shape == DynamicTree(depth=3, top_k=6, size=19)
    with pytest.raises(DrafterError, match="DFlash2 drafter chooses among 6 tokens"):
        DFlash(DynamicTree.create(3, 7), network)


def test_specforges_dspark_keeps_its_settings_in_dflash_config():
    nested = {"projector_type": "dspark", "markov_rank": 12, "enable_confidence_head": True}
    moved = layout("dspark-vanilla", architectures=["DFlashDraftModel"], dflash_config=nested, **dict.fromkeys(nested))
    moved.check()
    assert moved.abstract.config == layout("dspark-vanilla").abstract.config


def test_dflash2s_codebooks_have_two_spellings():
    books = [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]
    zeros = Tensor((48, 12), np.dtype(np.float32), np.zeros((48, 12), np.float32).__getitem__)
    for suffix in ("", ".weight"):
        layout("dflash2-z-lab", drop=tuple(books), add={book + suffix: zeros for book in books}).check()


def test_p_eagle_has_a_flat_layout_too():
    checkpoint = edited("block/peagle")
    kept = {key: checkpoint.config[key] for key in ("draft_vocab_size", "eagle_aux_hidden_state_layer_ids")}
    settings = checkpoint.config["transformer_layer_config"] | kept | {"ptd_token_id": 45}
    flat = eagle_layout(dataclasses.replace(checkpoint, config=settings))
    flat.check()
    assert flat.abstract.config == layout("peagle").abstract.config


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("dspark-vanilla", {"markov_head_type": "lstm"}, "markov_head_type must be"),
        ("dspark-vanilla", {"markov_head_type": "gated"}, "lacks 'markov_head.gate_proj"),
        ("dspark-vanilla", {"markov_rank": -1}, "markov_rank"),
        ("dspark-vanilla", {"markov_rank": 8}, r"calls for \[48, 8\]"),
        ("dspark-rnn", {"markov_head_type": "vanilla"}, "holds 'markov_head.joint_proj"),
        ("dflash2-speculators", {"conv_group_size": 5}, "must divide hidden_size"),
        ("dflash2-speculators", {"conv_kernel_size": 5}, "conv_kernel_size .* from 1 to 4"),
        ("dflash2-speculators", {"selector_top_k": 49}, "selector_top_k"),
        ("dflash2-speculators", {"draft_vocab_size": 20}, "needs the whole vocabulary"),
        ("dflash2-speculators", {"markov_rank": 4}, "beside DFlash2's selector"),
        ("peagle", {"mask_token_id": 48}, "from 0 to 47, not 48"),
        ("peagle", {"drop": "mask_hidden"}, "lacks 'mask_hidden'"),
    ],
)
def test_a_faulty_checkpoint_is_refused(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        layout(name, **changes).check()
