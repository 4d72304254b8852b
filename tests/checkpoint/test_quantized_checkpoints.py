import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.checkpoint.folder import open_checkpoint
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError, ConfigError
from specjax.model.draft.dflash_loader import dflash_layout
from specjax.model.draft.eagle_loader import eagle_layout
from specjax.model.draft.medusa_loader import medusa_layout
from specjax.model.layers.linear import linears
from specjax.model.loading.conversion import convert
from specjax.model.loading.kinds import load_model, loadable_tensors, target_layout
from specjax.model.quantize import QuantizedLinear, ReorderedLinear, quantization_of, quantize
from tests.conftest import GOLDEN
from tests.model.test_golden import assert_matches

PUBLISHED = {
    "awq": "int4",
    "gptq": "int4",
    "gptq-v2": "int4",
    "gptq-act-order": "int4",
    "gptq-8": "int8",
    "fp8-blocks": "fp8",
    "fp8-channel": "fp8",
    "fp8-tensor": "fp8",
    "ct-int4": "int4",
    "ct-int4-asymmetric": "int4",
    "ct-int4-float32": "int4-f32",
    "ct-act-order": "int4",
    "ct-int8": "int8",
    "ct-int8-asymmetric": "int8-asym",
    "ct-mxfp4": "mxfp4",
    "ct-nvfp4": "nvfp4",
    "modelopt-nvfp4": "nvfp4",
}
LAYER = "model.layers.0.self_attn"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_same(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), found, expected)


def edited(case, arrays=None, **settings):
    """A published checkpoint with other tensors, or other settings in its quantization_config. None drops a tensor."""
    checkpoint = open_checkpoint(GOLDEN / "quantized" / case)
    tensors = dict(checkpoint.tensors)
    for name, array in (arrays or {}).items():
        tensors[name] = None if array is None else Tensor(array.shape, array.dtype, array.__getitem__)
    config = checkpoint.config | {"quantization_config": checkpoint.config["quantization_config"] | settings}
    return dataclasses.replace(checkpoint, config=config, tensors={name: t for name, t in tensors.items() if t})


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_published_layout_gives_the_logits_of_its_own_library(case):
    model = load_model(GOLDEN / "quantized" / case, "float32")
    assert quantization_of(model) == PUBLISHED[case]
    kind = ReorderedLinear if case.endswith("act-order") else QuantizedLinear
    assert {type(linear) for _, linear in linears(model.layers)} == {kind}
    assert_matches(model, GOLDEN / "quantized" / case, atol=2e-5)


@pytest.mark.parametrize("settings", [{"quant_method": "fp8"}, {"quant_method": "modelopt", "quant_algo": "FP8"}])
def test_other_writers_name_one_scale_for_a_matrix_alike(settings):
    scale = open_checkpoint(GOLDEN / "quantized" / "fp8-tensor").tensors[f"{LAYER}.q_proj.weight_scale"].read()
    scalars = {f"{LAYER}.q_proj.weight_scale": scale.reshape(()), f"{LAYER}.k_proj.k_scale": scale.reshape(())}
    assert_same(load_model(edited("fp8-tensor", scalars, **settings)), load_model(edited("fp8-tensor")))


def nvidia_release(folder, beside=None, inside=None, case="quantized/fp8-tensor"):
    """A copy whose quantization is described in hf_quant_config.json, in config.json, or in both."""
    folder = shutil.copytree(GOLDEN / case, folder / "release")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": inside}))
    if beside:
        settings = {"producer": {"name": "modelopt", "version": "0.23.0"}, "quantization": beside}
        (folder / "hf_quant_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    "settings",
    [
        {"beside": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}},
        {"inside": {"quant_algo": "FP8", "ignore": ["lm_head"], "producer": {"name": "modelopt"}}},
        {"inside": {"quantization": {"quant_algo": "FP8"}}},
    ],
)
def test_nvidias_fp8_releases_load(settings, tmp_path):
    assert_same(load_model(nvidia_release(tmp_path, **settings)), load_model(edited("fp8-tensor")))


def test_nvidias_fp8_release_converts(tmp_path):
    out = convert(nvidia_release(tmp_path, beside={"quant_algo": "FP8"}), tmp_path / "out")
    assert_same(load_model(out), load_model(edited("fp8-tensor")))


@pytest.mark.parametrize("where", ["beside", "inside"])
@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "W4A8_AWQ", "FP8_PB_WO", "MXFP8", "MIXED_PRECISION"])
def test_nvidias_other_algorithms_are_refused_by_name(where, algorithm, tmp_path):
    with pytest.raises(CheckpointError, match=f"quant_algo '{algorithm}'"):
        load_model(nvidia_release(tmp_path, **{where: {"quant_algo": algorithm}}))


@pytest.mark.parametrize("case", ["eagle/modelopt-exported", "llama/plain"])
def test_nvidias_file_may_say_that_nothing_is_quantized(case, tmp_path):
    folder = nvidia_release(tmp_path, beside={"quant_algo": None, "kv_cache_quant_algo": None}, case=case)
    assert loadable_tensors(open_checkpoint(folder), None).keys() == open_checkpoint(GOLDEN / case).tensors.keys()


@pytest.mark.slow
@pytest.mark.parametrize("case", PUBLISHED)
def test_converting_a_published_layout_casts_none_of_its_scales(case, tmp_path):
    source = GOLDEN / "quantized" / case
    assert_same(load_model(convert(source, tmp_path / "out", "bfloat16")), load_model(source, "bfloat16"))


def test_a_quantized_checkpoint_takes_only_its_own_scheme_which_packs_its_head(tmp_path):
    source = GOLDEN / "quantized" / "awq"
    assert not isinstance(load_model(source).head, QuantizedLinear)
    model = load_model(source, quantization="int4")
    assert model.head.matrix().kind == "int8"
    assert_same(model.layers, load_model(source).layers)
    for attempt in (load_model, lambda source, quantization: convert(source, tmp_path, quantization=quantization)):
        with pytest.raises(ConfigError, match="quantized as int4 already, and cannot be made int8"):
            attempt(source, quantization="int8")
        with pytest.raises(
            ConfigError, match="must be int8, fp8, int4, mxfp4, nvfp4, int4-f32 or int8-asym, not 'nf4'"
        ):
            attempt(source, quantization="nf4")


@pytest.mark.parametrize(
    ("case", "scheme"), [("tied-llama3", "int4"), slow("sharded-biases", "fp8"), slow("bin-tied", "int8")]
)
def test_quantizing_at_load_in_memory_and_by_converting_agree(case, scheme, tmp_path):
    source = GOLDEN / "llama" / case
    expected = quantize(load_model(source), scheme)
    assert_same(load_model(source, quantization=scheme), expected)
    out = convert(source, tmp_path / "out", quantization=scheme)
    assert json.loads((out / "specjax.json").read_text())["format_version"] == 2
    assert_same(load_model(out), expected)
    assert_same(load_model(out, quantization=scheme), expected)


def test_a_folder_of_format_version_2_still_loads():
    model = load_model(GOLDEN / "converted-v2", "float32")
    assert_matches(model, GOLDEN / "quantized" / "gptq-act-order", atol=2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("eagle/specforge", eagle_layout),
        ("eagle/modelopt", eagle_layout),
        ("dflash/speculators", dflash_layout),
        ("medusa/vllm-truncated", medusa_layout),
        ("medusa/whole-model", medusa_layout),
    ],
)
def test_a_drafter_converts_to_packed_matrices(case, layout, tmp_path):
    out = convert(GOLDEN / case, tmp_path / "out", quantization="int4")
    assert_same(layout(open_checkpoint(out)).load(), quantize(layout(open_checkpoint(GOLDEN / case)).load(), "int4"))


@pytest.mark.parametrize("scheme", [None, "int4"])
def test_each_layer_is_placed_once_and_what_comes_back_is_kept(scheme):
    placed = {}

    def place(path, linear):
        assert path not in placed
        if scheme is None or path == "embedding":
            assert {type(leaf) for leaf in jax.tree.leaves(linear)} == {np.ndarray}
        else:
            assert isinstance(linear, QuantizedLinear)
        placed[path] = jax.device_put(linear)
        return placed[path]

    source = GOLDEN / "llama" / "tied-llama3"
    model = target_layout(open_checkpoint(source), None, scheme).load(place=place)
    assert "layers.1.attention.qkv" in placed and ("head" in placed) == bool(scheme)
    assert dict(linears(model)) == placed
    assert_same(model, load_model(source, quantization=scheme))


@pytest.mark.parametrize(
    ("case", "settings", "named"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes'"),
        ("awq", {"quant_method": ["awq"]}, "quant_method"),
        ("awq", {"version": "GEMV"}, "'GEMV'"),
        ("awq", {"version": "marlin"}, "'marlin'"),
        ("awq", {"backend": "llm-awq"}, "'llm-awq'"),
        ("awq", {"group_size": 32}, r"qzeros is int32\[4, 4\], which does not fit"),
        ("awq", {"group_size": 0}, "group_size"),
        ("awq", {"quant_method": "gptq"}, "does not fit its quantization_config"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "'marlin'"),
        ("gptq", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        ("gptq-8", {"sym": False}, "8-bit GPTQ with sym false"),
        ("gptq-8", {"checkpoint_format": "gptq_v2"}, "qzeros is not symmetric"),
        ("fp8-blocks", {"weight_block_size": [16, 16]}, "weight_scale_inv is float32"),
        ("fp8-blocks", {"weight_block_size": 128}, "weight_block_size"),
        ("fp8-blocks", {"quant_method": "modelopt", "quant_algo": "NVFP4_SVD"}, "'NVFP4_SVD'"),
        ("fp8-tensor", {"format": "pack-quantized"}, "'pack-quantized'"),
        ("fp8-tensor", {"config_groups": {"a": {"weights": {"type": "int"}}}}, "type 'int'"),
        ("fp8-tensor", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
        ("fp8-tensor", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
    ],
)
def test_other_schemes_are_refused_by_name(case, settings, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(edited(case, **settings))


@pytest.mark.parametrize(
    ("arrays", "named"),
    [
        ({f"{LAYER}.q_proj.scales": None}, "lacks '.*q_proj.scales'"),
        ({f"{LAYER}.q_proj.bias": np.ones(32, np.float16)}, "holds '.*q_proj.bias'"),
        ({f"{LAYER}.q_proj.g_idx": np.zeros(32, np.int32)}, "g_idx does not put the inputs in groups of 16"),
        ({f"{LAYER}.q_proj.g_idx": np.arange(32, dtype=np.int32) % 2}, "differ in their g_idx"),
        (
            {f"{LAYER}.k_proj.{leaf}": None for leaf in ("qweight", "qzeros", "scales", "g_idx", "bias")}
            | {f"{LAYER}.k_proj.weight": np.ones((32, 32), jnp.bfloat16)},
            "q_proj.weight int4 in 2 groups, .*k_proj.weight unquantized",
        ),
    ],
)
def test_pieces_that_do_not_fit_are_refused(arrays, named):
    with pytest.raises(CheckpointError, match=named):
        load_model(edited("gptq", arrays))
