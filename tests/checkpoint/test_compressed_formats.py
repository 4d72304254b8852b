"""compressed-tensors, MXFP4 and NVFP4. Their logits are checked with the other published layouts'."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.formats.converted import open_converted, write_converted
from specjax.checkpoint.hub import Snapshot
from specjax.checkpoint.quantized.published import stored_scheme, with_quantized_tensors
from specjax.checkpoint.quantized.tensor import QuantizedTensor, fields_of, read_joined
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.layers.linear import linears
from specjax.model.loading.kinds import load_model, target_config
from specjax.pytree import size_of
from tests.checkpoint.test_quantized_checkpoints import LAYER, PUBLISHED, assert_same, edited, nvidia_release
from tests.conftest import GOLDEN
from tests.model.test_golden import assert_matches

QUANTIZED = GOLDEN / "quantized"
QUERY = f"{LAYER}.q_proj"
EXPERTS = "model.layers.0.mlp.experts"


def stored(case, name):
    return open_checkpoint(QUANTIZED / case).tensors[name].read()


def matrix_of(checkpoint, name=f"{QUERY}.weight"):
    return read_joined([with_quantized_tensors(checkpoint).tensors[name]], name)[0]


def on_the_hub(checkpoint):
    return dataclasses.replace(checkpoint, tensors={}, on_hub=Snapshot("owner/name", checkpoint.folder, frozenset()))


def with_weights(case, **settings):
    """The setting of config_groups that changes the weights of a case's first group."""
    group = open_checkpoint(QUANTIZED / case).config["quantization_config"]["config_groups"]["group_0"]
    return {"config_groups": {"group_0": group | {"weights": group["weights"] | settings}}}


def test_each_layer_has_the_scheme_of_its_config_group_or_is_ignored():
    model = load_model(QUANTIZED / "ct-mixed", "float32")
    matrices = {path.removeprefix("layers.0."): linear.matrix() for path, linear in linears(model)}
    assert {path: matrix.kind for path, matrix in matrices.items() if isinstance(matrix, QuantizedMatrix)} == {
        "attention.qkv": "fp8",
        "mlp.gate_up": "nvfp4",
        "mlp.down": "int4",
        "head": "int8",
    }
    assert_matches(model, QUANTIZED / "ct-mixed", atol=2e-5)


@pytest.mark.parametrize("case", ["ct-nvfp4", "modelopt-nvfp4"])
def test_joined_matrices_keep_their_own_global_scales(case):
    matrix = load_model(QUANTIZED / case).layers[0].attention.qkv.matrix()
    assert len(np.unique(matrix.unpack()[2])) == 3


@pytest.mark.parametrize(("case", "bits"), [("ct-mxfp4", 4.25), ("ct-nvfp4", 5.5), ("ct-int4-float32", 5.25)])
def test_a_matrix_takes_the_bytes_that_its_tensor_says(case, bits):
    tensor = with_quantized_tensors(edited(case)).tensors[f"{QUERY}.weight"]
    assert size_of(matrix_of(edited(case))) == tensor.nbytes == 32 * 32 * bits / 8


@pytest.mark.parametrize("name", ["gate_up_proj", "down_proj"])
def test_gpt_oss_experts_are_the_rows_of_one_matrix(name):
    checkpoint = edited("gpt-oss-experts")
    assert {key.removeprefix(f"{EXPERTS}.") for key in with_quantized_tensors(checkpoint).tensors} == {
        "gate_up_proj",
        "gate_up_proj_bias",
        "down_proj",
        "down_proj_bias",
    }
    matrix = matrix_of(checkpoint, f"{EXPERTS}.{name}")
    expected = np.load(QUANTIZED / "gpt-oss-experts" / "expected.npz")[f"{EXPERTS}.{name}"].swapaxes(1, 2)
    experts, outputs, inputs = expected.shape
    assert (matrix.kind, matrix.shape) == ("mxfp4", (experts * outputs, inputs))
    found = jax.lax.map(lambda expert: matrix.band(expert * outputs, outputs).dense(jnp.float32), jnp.arange(experts))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"beside": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}},
        {"inside": {"quant_algo": "W4A16_NVFP4", "quant_method": "modelopt"}},
    ],
)
def test_nvidias_nvfp4_releases_load(settings, tmp_path):
    folder = nvidia_release(tmp_path, case="quantized/modelopt-nvfp4", **settings)
    assert_same(matrix_of(open_checkpoint(folder)), matrix_of(edited("modelopt-nvfp4")))


def test_nvidias_mixed_precision_has_layers_of_each_algorithm():
    arrays = {f"{QUERY}.{leaf}": stored("fp8-tensor", f"{QUERY}.{leaf}") for leaf in ("weight", "weight_scale")}
    layers = {QUERY: {"quant_algo": "FP8"}, f"{LAYER}.o_proj": {"quant_algo": "NVFP4", "group_size": 16}}
    arrays[f"{QUERY}.weight_scale_2"] = None
    mixed = edited("modelopt-nvfp4", arrays, quant_algo="MIXED_PRECISION", quantized_layers=layers)
    assert_same(matrix_of(mixed), matrix_of(edited("fp8-tensor")))
    assert matrix_of(mixed, f"{LAYER}.o_proj.weight").kind == "nvfp4"


def test_what_early_releases_of_compressed_tensors_saved_is_read():
    spare = {f"{QUERY}.weight_zero_point": np.zeros((32, 2), np.int8), f"{QUERY}.weight_g_idx": np.full(32, -1)}
    assert_same(matrix_of(edited("ct-int4", spare)), matrix_of(edited("ct-int4")))
    words = stored("ct-int4-asymmetric", f"{QUERY}.weight_zero_point")
    unpacked = {f"{QUERY}.weight_zero_point": np.asarray(fields_of(words.T, 4)).T.astype(np.int8) - 8}
    assert_same(matrix_of(edited("ct-int4-asymmetric", unpacked)), matrix_of(edited("ct-int4-asymmetric")))


def test_the_early_key_of_its_settings_is_read():
    checkpoint = edited("ct-int4")
    config = dict(checkpoint.config)
    config["compression_config"] = config.pop("quantization_config")
    assert_same(load_model(dataclasses.replace(checkpoint, config=config)), load_model(checkpoint))
    config["compression_config"] = {"sparsity_config": {"format": "sparse-bitmask"}}
    with pytest.raises(CheckpointError, match="'sparse-bitmask'"):
        target_config(on_the_hub(dataclasses.replace(checkpoint, config=config)))


@pytest.mark.parametrize("case", PUBLISHED)
def test_the_scheme_is_known_before_any_matrix_is_read(case):
    assert stored_scheme(edited(case)) == PUBLISHED[case]
    assert stored_scheme(on_the_hub(edited(case))) == PUBLISHED[case].removesuffix("-f32")


@pytest.mark.parametrize(
    ("case", "version"),
    [("ct-int4", 2), ("ct-int4-float32", 3), ("ct-int8-asymmetric", 3), ("ct-mxfp4", 3), ("ct-nvfp4", 3)],
)
def test_a_converted_folder_has_the_lowest_version_that_holds_it(case, version, tmp_path):
    tensor = with_quantized_tensors(edited(case)).tensors[f"{QUERY}.weight"]
    write_converted(tmp_path, {"weight": tensor}, lambda _: None)
    assert json.loads((tmp_path / "specjax.json").read_text())["format_version"] == version
    [found] = open_converted(tmp_path).values()
    assert isinstance(found, QuantizedTensor) and found.nbytes == tensor.nbytes
    assert_same(read_joined([found], "")[0], matrix_of(edited(case)))


def test_a_folder_of_format_version_3_still_loads():
    """It has one matrix of each scheme that the version added. Never write it again."""
    tensors = open_converted(GOLDEN / "converted-v3")
    assert tensors.keys() == {"ct-int4-float32", "ct-int8-asymmetric", "ct-mxfp4", "ct-nvfp4"}
    for case, tensor in tensors.items():
        assert_same(read_joined([tensor], case)[0], matrix_of(edited(case)))


@pytest.mark.parametrize(
    ("case", "settings", "named"),
    [
        ("ct-int4", {"format": "marlin-24"}, "'marlin-24'"),
        ("ct-int4", {"format": "mxfp8-quantized"}, "'mxfp8-quantized'"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-bitmask"}}, "'sparse-bitmask'"),
        ("ct-int4", {"moe_sparsity_config": {"method": "prune"}}, "moe_sparsity_config"),
        ("ct-nvfp4", {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}}, "transform_config"),
        ("ct-int4", {"config_groups": {"a": {"weights": None}}}, "has no weights"),
        ("ct-int4", {"config_groups": {"a": {"weights": {}, "format": "lut-b"}}}, "'lut-b'"),
        ("ct-mixed", {"config_groups": {"a": {"weights": {}}}}, "'mixed-precision'"),
        ("ct-int4", with_weights("ct-int4", num_bits=3), "num_bits 3"),
        ("ct-int4", with_weights("ct-int4", type="codebook"), "'codebook'"),
        ("ct-int4", with_weights("ct-int4", strategy="block"), "'block'"),
        ("ct-int4", with_weights("ct-int4", dynamic=True), "dynamic"),
        ("ct-int4", with_weights("ct-int4", group_size=0), "group_size"),
        ("ct-mxfp4", with_weights("ct-mxfp4", group_size=16), "group_size 16"),
        ("ct-nvfp4", with_weights("ct-nvfp4", symmetric=False), "symmetric False"),
        ("ct-nvfp4", with_weights("ct-nvfp4", scale_dtype="torch.bfloat16"), "scale_dtype"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size 32"),
        ("modelopt-nvfp4", {"pre_quant_scale": True}, "pre_quant_scale"),
        (
            "modelopt-nvfp4",
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {QUERY: {"quant_algo": "W4A8_AWQ"}}},
            "'W4A8_AWQ'",
        ),
    ],
)
def test_what_is_not_computed_is_refused_by_name_before_the_download(case, settings, named):
    with pytest.raises(CheckpointError, match=named):
        target_config(on_the_hub(edited(case, **settings)))


@pytest.mark.parametrize(
    ("case", "leaf", "array", "named"),
    [
        ("ct-int4", "weight_shape", None, "lacks .*weight_shape"),
        ("ct-int4", "weight_shape", np.array([32, 16]), "fits no num_bits"),
        ("ct-int4", "weight_scale", np.ones((32, 4), np.float16), r"weight_scale is float16\[32, 4\]"),
        ("ct-int4", "weight_scale", np.full((32, 2), 1e6, jnp.bfloat16), "too large"),
        ("ct-int4", "weight_zero_point", np.ones((32, 2), np.int8), "says symmetric"),
        ("ct-int4", "weight", np.ones((32, 32), np.float16), "holds both"),
        ("ct-int4-asymmetric", "weight_zero_point", None, "lacks .*weight_zero_point"),
        ("ct-int4-asymmetric", "weight_zero_point", np.full((32, 1), 8, np.int8), "do not fit 4 bits"),
        ("ct-mxfp4", "weight_scale", np.full((32, 1), 255, np.uint8), "holds NaN"),
        ("ct-mxfp4", "weight_packed", np.zeros((32, 8), np.uint8), "not whole groups of 32"),
        ("ct-nvfp4", "weight_global_scale", None, "lacks .*weight_global_scale"),
        ("ct-nvfp4", "weight_global_scale", np.zeros(1, np.float32), "no finite weights"),
        ("modelopt-nvfp4", "weight_scale", np.zeros((32, 2), np.uint8), "weight_scale is uint8"),
        ("modelopt-nvfp4", "pre_quant_scale", np.ones(32, np.float16), "holds .*pre_quant_scale"),
    ],
)
def test_pieces_that_do_not_fit_are_refused(case, leaf, array, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(edited(case, {f"{QUERY}.{leaf}": array}))


@pytest.mark.parametrize(
    ("leaf", "shape"), [("blocks", (3, 8, 48)), ("blocks", (3, 8, 6, 8)), ("scales", (3, 3, 8)), ("scales", (24, 3))]
)
def test_experts_of_another_shape_are_refused(leaf, shape):
    arrays = {f"{EXPERTS}.down_proj_{leaf}": np.zeros(shape, np.uint8)}
    with pytest.raises(CheckpointError, match=f"down_proj_{leaf} is uint8.*does not fit"):
        with_quantized_tensors(edited("gpt-oss-experts", arrays))
