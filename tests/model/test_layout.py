import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from specjax.checkpoint.folder import open_checkpoint
from specjax.errors import CheckpointError, ConfigError
from specjax.model.families.llama import llama_block
from specjax.model.loading.config import read_config
from specjax.model.loading.kinds import load_model
from specjax.model.loading.layout import Layout
from specjax.model.weight_map import STANDARD_WEIGHTS

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ({UP: None}, {}, f"lacks '{UP}'"),
        ({"lm_head.weight": None}, {}, "lacks 'lm_head.weight'"),
        ({"model.layers.0.mlp.up_proj.bias": np.ones(24, np.float32)}, {}, r"holds 'model.layers.0.mlp.up_proj.bias'"),
        ({UP: np.ones((23, 16), np.float32)}, {}, r"\[23, 16\] where config.json calls for \[48, 16\]"),
        ({UP: np.ones((24, 15), np.float32)}, {}, r"\[24, 15\]"),
        ({UP: np.ones((24, 16), np.int8)}, {}, "int8"),
        ({}, {"num_hidden_layers": 1}, "holds 'model.layers.1"),
        ({}, {"num_hidden_layers": 9_999}, "too few tensors"),
        ({}, {"num_hidden_layers": 10**9}, "the most is 10000"),
        ({}, {"vocab_size": 50}, r"calls for \[50, 16\]"),
        ({}, {"tie_word_embeddings": True}, "yet they differ"),
    ],
)
def test_tensors_must_match_the_config_exactly(copy_of, tensors, settings, cause):
    with pytest.raises(CheckpointError, match=cause):
        load_model(copy_of("plain", tensors, **settings))


def test_a_tied_matrix_may_be_stored_as_the_head(copy_of):
    checkpoint = open_checkpoint(copy_of("plain", {"model.embed_tokens.weight": None}, tie_word_embeddings=True))
    model = load_model(checkpoint)
    np.testing.assert_array_equal(model.embedding.weight[...], checkpoint.tensors["lm_head.weight"].read())


def test_bundled_tensors_are_left_only_if_they_are_a_known_drafters(copy_of):
    head = {"medusa_head.0.0.linear.weight": np.ones((16, 16), np.float32)}
    with pytest.raises(CheckpointError, match=r"holds 'value_head.weight', for which"):
        load_model(copy_of("plain", head | {"value_head.weight": np.ones((1, 16), np.float32)}))


@pytest.mark.parametrize("dtype", ["int8", "float64", "bf16", jnp.int32])
def test_an_unusable_dtype_is_refused(golden, dtype):
    with pytest.raises(ConfigError, match="float32, bfloat16 or float16"):
        load_model(golden / "llama" / "plain", dtype)


class Head(nnx.Module):
    def __init__(self, config):
        self.layer = llama_block(config, jnp.bfloat16, nnx.Rngs(0))
        self.offsets = nnx.Variable(jnp.zeros(2, jnp.int32))
        self.kept = nnx.Variable(jnp.zeros(2, bool))


def head_layout(folder):
    checkpoint = open_checkpoint(folder)
    names = STANDARD_WEIGHTS.block_names("layer.", "model.layers.1.") | {"offsets": ("d2t",), "kept": ("t2d",)}
    abstract = nnx.eval_shape(lambda: Head(read_config(checkpoint)))
    return Layout(checkpoint, abstract, names, ignore=("model.", "lm_head."))


def test_any_module_can_be_filled(copy_of):
    layout = head_layout(copy_of("plain", {"d2t": np.array([-3, 100_001]), "t2d": np.array([False, True])}))
    head = layout.load()
    assert head.offsets[...].tolist() == [-3, 100_001]
    assert head.kept[...].tolist() == [False, True]
    up = layout.checkpoint.tensors[UP].read().astype(jnp.bfloat16)
    np.testing.assert_array_equal(head.layer.mlp.gate_up.weight[24:], up)
    assert not isinstance(layout.abstract.kept.get_value(), jnp.ndarray)


def test_integers_are_never_wrapped(copy_of):
    with pytest.raises(CheckpointError, match="d2t"):
        head_layout(copy_of("plain", {"d2t": np.array([0, 2**40]), "t2d": np.array([False, True])})).load()
