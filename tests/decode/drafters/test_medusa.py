import collections
import dataclasses
import types

import jax
import numpy as np
import pytest
from flax import nnx

from specjax.checkpoint import hub
from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.tensor import Tensor
from specjax.decode import DynamicTree, StaticTree
from specjax.decode.drafters.medusa import MEDUSA_CHOICES, Medusa
from specjax.decode.generation import begin
from specjax.errors import CheckpointError, DrafterError
from specjax.model.draft.medusa import MedusaConfig, MedusaHeads, random_medusa
from specjax.model.draft.medusa_loader import MEDUSA_PREFIXES, is_medusa, medusa_layout
from specjax.model.loading.config import read_config
from specjax.model.loading.kinds import load_model
from specjax.model.loading.target import model_layout
from specjax.model.presets import preset_config
from tests.decode.drafters.parallel_rig import (
    GOLDEN,
    assert_matches_oracle,
    assert_shares_noise,
    edited,
    without_opinion,
)
from tests.tiny_models import TINY, tiny_model

WHOLE = GOLDEN / "medusa" / "whole-model"


@pytest.fixture(scope="module")
def target():
    return load_model(WHOLE)


def load(name):
    return medusa_layout(open_checkpoint(GOLDEN / "medusa" / name)).load()


def stored(values):
    return Tensor(values.shape, values.dtype, values.__getitem__)


def propose(target, drafter):
    """The tree that follows a final state of ones."""
    speculator, state = begin(target, np.array([[7]]), np.array([1]), max_tokens=1, drafter=drafter)
    return drafter.propose(state.context(speculator, state.rows.running), state.memory.replace(rows=np.ones((1, 16))))[
        0
    ]


@pytest.mark.parametrize("name", ["heads-only", "whole-model", "legacy", "vllm", "vllm-truncated", "vllm-shared"])
def test_logits_match_the_oracle(target, name):
    heads = load(name)
    heads.check_fits(target.config)
    assert_matches_oracle(target, Medusa(StaticTree.chain(3), heads), "medusa", name)


def test_each_node_has_its_rank_among_its_own_heads_logits(target):
    heads, shape = load("heads-only"), StaticTree([[0], [1], [2], [0, 0], [2, 0], [2, 1]])
    tree, logits = jax.device_get(
        jax.jit(lambda t, h: (propose(t, Medusa(shape, h)), h(np.ones(16, np.float32), t, 3)))(target, heads)
    )
    ranked = np.argsort(-logits)
    assert tree.tokens[0].tolist() == [7, *(ranked[len(path) - 1, path[-1]] for path in shape.choices)]
    assert tree.parents[0].tolist() == [0, 0, 0, 0, 1, 3, 3]
    np.testing.assert_allclose(tree.drawn_from[0, :4], logits[[0, 1, 1, 1]], atol=1e-5)


@pytest.mark.parametrize("shape", [StaticTree([[0], [2]]), DynamicTree(depth=2, top_k=2, size=4)])
def test_trees_that_are_not_true_draws_say_so(target, shape):
    assert jax.eval_shape(propose, target, Medusa(shape, load("legacy"))).drawn_from is None


def test_heads_past_the_depth_do_not_run(target):
    traced = jax.make_jaxpr(propose)(target, Medusa(StaticTree.chain(2), load("whole-model")))
    assert str(traced).count("specjax_matmul") == 4


def test_noise_is_the_targets_under_a_token_map():
    token_ids = np.random.default_rng(0).permutation(32)[:26]
    config = MedusaConfig(hidden_size=32, vocab_size=32, num_heads=3, output="shared", draft_vocab_size=26)
    abstract = nnx.eval_shape(lambda: MedusaHeads(config, rngs=nnx.Rngs(0)))
    heads = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), abstract)
    heads.token_map.set_value(token_ids)
    assert_shares_noise(without_opinion(tiny_model()), Medusa(StaticTree.chain(3), heads), token_ids)


def test_the_default_tree_is_the_published_one_cut_to_the_heads():
    assert collections.Counter(map(len, MEDUSA_CHOICES)) == {1: 10, 2: 28, 3: 23, 4: 2}
    five = Medusa.create(nnx.eval_shape(lambda: random_medusa(preset_config("vicuna-7b"), "bfloat16")))
    three = Medusa.create(load("legacy"))
    assert (five.size, five.depth, three.size, three.depth) == (64, 4, 62, 3)
    assert three.smaller().size < three.size
    with pytest.raises(DrafterError, match=r"depth 4 .* there are 3"):
        three.replace(shape=five.shape)


@pytest.mark.parametrize("count", [None, 2, 7])
def test_heads_are_counted_from_the_tensors(count):
    layout = medusa_layout(edited("medusa/heads-only", medusa_num_heads=count, medusa_num_layers=None))
    layout.check()
    assert (layout.abstract.config.num_heads, layout.abstract.config.num_layers) == (3, 2)


def test_vllm_biases_need_no_setting_and_a_shared_output_has_two_names():
    name = "medusa_heads.lm_heads.0.weight"
    renamed = {"medusa_heads.lm_head.weight": edited("medusa/vllm-shared").tensors[name]}
    layout = medusa_layout(edited("medusa/vllm-shared", drop=name, add=renamed, medusa_fc_bias=None))
    layout.check()
    assert layout.abstract.config == load("vllm-shared").config


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("heads-only", {"drop": "1."}, "holds '2.0.linear.bias'"),
        ("heads-only", {"drop": "2.2."}, "lacks '2.2.weight'"),
        ("heads-only", {"drop": "0.2."}, "holds '1.2.weight'"),
        ("heads-only", {"medusa_num_layers": 1}, "medusa_num_layers in config.json is 1, .* heads of 2"),
        ("legacy", {"drop": "0.0.linear.bias"}, "lacks '0.0.linear.bias'"),
        ("legacy", {"drop": "0."}, "no Medusa heads"),
        ("vllm", {"medusa_fc_bias": True}, "lacks 'blocks.0.layers.0.bias'"),
        ("vllm", {"original_lm_head": True}, "holds 'lm_heads.1.weight'"),
        ("vllm", {"vocab_size": 50}, r"\[48, 16\] where config.json calls for \[50, 16\]"),
        ("vllm-truncated", {"medusa_fc_bias": False}, "holds 'blocks.0.layers.0.bias'"),
        ("vllm-truncated", {"drop": "token_map"}, "lacks 'token_map'"),
        ("vllm-truncated", {"add": {"token_map": stored(np.arange(40, 56))}}, "ids from 0 to 47"),
        ("vllm-truncated", {"add": {"token_map": stored(np.zeros(16, int))}}, "distinct token ids"),
    ],
)
def test_a_faulty_checkpoint_is_refused(name, changes, message):
    with pytest.raises(CheckpointError, match=message):
        medusa_layout(edited(f"medusa/{name}", **changes)).check()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"hidden_size": 64}, "hidden size is 16, and this one's is 64"), ({"hidden_size": 16}, "is 48, .* is 32")],
)
def test_another_target_is_refused(changes, message):
    with pytest.raises(DrafterError, match=message):
        load("heads-only").check_fits(dataclasses.replace(TINY, **changes))


def test_only_medusa_is_taken_for_medusa():
    assert all(is_medusa(open_checkpoint(path.parent)) for path in (GOLDEN / "medusa").glob("*/config.json"))
    assert not any(is_medusa(open_checkpoint(GOLDEN / name)) for name in ("llama/plain", "dflash/z-lab"))


def test_a_whole_model_loads_under_each_of_its_configs(target, monkeypatch):
    model_layout(edited(WHOLE, architectures=["MedusaModelLlama"]), None, MEDUSA_PREFIXES).check()
    listing = types.SimpleNamespace(siblings=[types.SimpleNamespace(rfilename="config.json")])
    monkeypatch.setattr(hub.hub, "model_info", lambda repo, **_: {"owner/base": listing}[repo])
    monkeypatch.setattr(hub.hub, "hf_hub_download", lambda repo, name, **_: {"owner/base": WHOLE / name}[repo])

    def naming(base):
        return dataclasses.replace(edited(WHOLE), config={"base_model_name_or_path": base, "medusa_num_heads": 2})

    assert read_config(naming("owner/base")) == target.config
    medusa_layout(naming("owner/base")).check()
    with pytest.raises(CheckpointError, match="only names the folder"):
        read_config(naming(str(WHOLE)))
