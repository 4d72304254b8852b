"""The ways in which experts are stored, updated, adapted and split."""

import itertools
import json
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from specjax import LLM, CheckpointError, ConfigError, SamplingParams, load_model, token_logprobs
from specjax.engine.setup.kernel_plan import kernel_plan
from specjax.engine.setup.weights import with_values
from specjax.model.adapters.lora import Adapters, adaptable_layers
from specjax.model.adapters.lora_loader import read_lora
from specjax.model.families.mixtral import Mixtral
from specjax.model.layers.linear import linears
from specjax.model.layers.router import SigmoidRouter
from specjax.model.loading.conversion import convert
from specjax.model.parallel.mesh import REPLICATED, STACKED, is_stacked, make_mesh
from specjax.model.parallel.sharding import check_divides, shard
from specjax.model.presets import preset_config
from specjax.model.quantize import is_quantized, quantize
from specjax.model.registry import abstract_model
from tests.decode.reference import logits_of
from tests.devices import pretend_device
from tests.engine.test_parallel import on_cpus
from tests.model.test_families import FOLDERS
from tests.tiny_loras import write_lora

TOKENS = np.load(FOLDERS["mixtral"] / "expected.npz")["tokens"]
FAMILIES = ("gpt_oss", "granitemoe", "mixtral", "qwen3_moe")


def stored(name):
    return load_file(FOLDERS[name] / "model.safetensors")


def rewritten(folder, name, tensors, **settings):
    folder = shutil.copytree(FOLDERS[name], folder / name)
    save_file({key: np.ascontiguousarray(value) for key, value in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    return folder


def fused_mixtral():
    """As the state_dict of transformers' model has it."""
    tensors = stored("mixtral")
    for layer in range(2):
        old, new = (f"model.layers.{layer}.{name}" for name in ("block_sparse_moe", "mlp"))
        w1, w2, w3 = (np.stack([tensors.pop(f"{old}.experts.{e}.w{n}.weight") for e in range(4)]) for n in "123")
        tensors[f"{new}.experts.gate_up_proj"] = np.concatenate([w1, w3], axis=1)
        tensors[f"{new}.experts.down_proj"] = w2
        tensors[f"{new}.gate.weight"] = tensors.pop(f"{old}.gate.weight")
    return tensors


def assert_same(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_array_equal(a, b)


@pytest.mark.parametrize("scheme", [None, "int8"])
def test_a_tensor_for_all_experts_loads_like_one_for_each(scheme, tmp_path):
    fused = load_model(rewritten(tmp_path, "mixtral", fused_mixtral()), quantization=scheme)
    assert_same(fused, load_model(FOLDERS["mixtral"], quantization=scheme))


@pytest.mark.parametrize("name", [*FAMILIES, "fused"])
def test_new_weights_come_under_a_checkpoint_s_names(name):
    model = load_model(FOLDERS["mixtral" if name == "fused" else name])
    tensors = fused_mixtral() if name == "fused" else stored(name)
    assert_same(with_values(jax.tree.map(np.zeros_like, model), tensors, model.dtype), model)


def test_a_missing_or_misshapen_expert_is_named(tmp_path):
    name = "model.layers.1.block_sparse_moe.experts.3.w3.weight"
    tensors = stored("mixtral")
    with pytest.raises(CheckpointError, match=rf"{name} \[8, 32\] \+ 3 more"):
        load_model(rewritten(tmp_path / "short", "mixtral", tensors | {name: tensors[name][:8]}))
    del tensors[name]
    with pytest.raises(CheckpointError, match=f"lacks '{name}'"):
        load_model(rewritten(tmp_path / "missing", "mixtral", tensors))


def test_a_router_s_correction_keeps_its_bits_through_loading_and_converting(tmp_path, monkeypatch):
    def create_block(config, index, dtype, rngs, create=Mixtral.create_block):
        block = create(config, index, dtype, rngs)
        block.mlp.router = SigmoidRouter(config.hidden_size, config.experts, dtype, rngs)
        return block

    monkeypatch.setattr(Mixtral, "create_block", staticmethod(create_block))
    monkeypatch.setattr(Mixtral, "weight_map", Mixtral.weight_map.with_block({"mlp.router.correction": ("extra",)}))
    correction = np.float32(5 + np.arange(4) / 1000)
    tensors = stored("mixtral") | {f"model.layers.{layer}.extra": correction for layer in range(2)}
    folder = rewritten(tmp_path, "mixtral", tensors)
    for each in (folder, convert(folder, tmp_path / "converted", "bfloat16")):
        np.testing.assert_array_equal(load_model(each, "bfloat16").layers[1].mlp.router.correction[...], correction)


def gptq(tensor, random):
    """Random codes for a matrix of this shape, and the matrix that they stand for."""
    rows, inputs = tensor.shape
    codes = random.integers(16, size=(inputs, rows), dtype=np.uint32)
    scales = random.uniform(0.02, 0.1, (inputs // 8, rows)).astype(np.float16)
    words = (codes.reshape(-1, 8, rows) << 4 * np.arange(8, dtype=np.uint32)[:, None]).sum(axis=1, dtype=np.uint32)
    zeros = np.full((inputs // 8, rows // 8), 0x77777777, np.int32)
    pieces = {"qweight": words.view(np.int32), "qzeros": zeros, "scales": scales}
    return pieces, ((codes.astype(np.float32) - 8) * np.repeat(scales, 8, axis=0)).T


def fp8(tensor, random):
    codes = tensor.astype(jnp.float8_e4m3fn)
    scale = random.uniform(0.5, 2, 1).astype(np.float32)
    return {"weight": codes, "weight_scale": scale}, codes.astype(np.float32) * scale


def published(form):
    random, packed, floats = np.random.default_rng(0), stored("mixtral"), stored("mixtral")
    for name in [name for name in floats if ".experts." in name]:
        pieces, floats[name] = form(packed.pop(name), random)
        packed |= {name.removesuffix("weight") + leaf: piece for leaf, piece in pieces.items()}
    return packed, floats


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 8}


@pytest.mark.parametrize(("form", "config", "kind"), [(gptq, GPTQ, "int4"), (fp8, {"quant_method": "fp8"}, "fp8")])
def test_published_quantized_experts_stay_packed(form, config, kind, tmp_path):
    packed, floats = published(form)
    found = load_model(rewritten(tmp_path / "packed", "mixtral", packed, quantization_config=config), "float32")
    expected = load_model(rewritten(tmp_path / "floats", "mixtral", floats), "float32")
    for name in ("up", "down"):
        matrix, exact = (getattr(model.layers[1].mlp.experts, name).matrix() for model in (found, expected))
        assert matrix.kind == kind
        np.testing.assert_allclose(jax.jit(lambda matrix: matrix.dense(jnp.float32))(matrix), exact, rtol=1e-6)


def test_gpt_oss_in_mxfp4_equals_its_unpacked_weights(tmp_path):
    random, packed, floats = np.random.default_rng(0), stored("gpt_oss"), stored("gpt_oss")
    values = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
    for layer, (name, rows) in itertools.product(range(2), (("gate_up_proj", 64), ("down_proj", 32))):
        key = f"model.layers.{layer}.mlp.experts.{name}"
        codes = random.integers(16, size=(6, rows, 1, 32), dtype=np.uint8)
        exponents = random.integers(122, 125, size=(6, rows, 1), dtype=np.uint8)
        del packed[key]
        packed |= {f"{key}_blocks": codes[..., 0::2] | codes[..., 1::2] << 4, f"{key}_scales": exponents}
        floats[key] = (values[codes[:, :, 0]] * np.exp2(exponents - np.float32(127))).swapaxes(1, 2)
        packed[f"{key}_bias"] = floats[f"{key}_bias"] = random.standard_normal((6, rows), np.float32)
    settings = {"intermediate_size": 32, "quantization_config": {"quant_method": "mxfp4"}}
    found = load_model(rewritten(tmp_path / "packed", "gpt_oss", packed, **settings), "float32")
    expected = load_model(rewritten(tmp_path / "floats", "gpt_oss", floats, intermediate_size=32), "float32")
    assert found.layers[0].mlp.experts.up.matrix().kind == "mxfp4"
    np.testing.assert_allclose(logits_of(found, TOKENS), logits_of(expected, TOKENS), atol=1e-4)


def test_experts_in_act_order_are_refused(tmp_path):
    packed, _ = published(gptq)
    for name in [name for name in packed if name.endswith("w2.qweight")]:
        packed[name.replace("qweight", "g_idx")] = np.arange(16, dtype=np.int32) % 2
    with pytest.raises(CheckpointError, match=r"experts of layers.0.mlp.experts.down in act-order"):
        load_model(rewritten(tmp_path, "mixtral", packed, quantization_config=GPTQ))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_moe"])
def test_lora_on_attention_equals_the_merged_model(name, tmp_path):
    model = load_model(FOLDERS[name], "float32")
    merged = write_lora(tmp_path / "lora", model, seed=0)
    adapters = Adapters.of(read_lora(tmp_path / "lora", model, 2), adaptable_layers(model), 2, jnp.float32)
    adapted = adapters.apply(model, jnp.zeros(1, int))
    np.testing.assert_allclose(logits_of(adapted, TOKENS), logits_of(merged, TOKENS), atol=2e-4)


@pytest.mark.parametrize("module", ["gate", "experts.0.w1", "experts"])
def test_lora_on_experts_or_the_router_is_refused_by_name(module, tmp_path):
    name = f"base_model.model.model.layers.0.block_sparse_moe.{module}"
    halves = {"A": np.ones((2, 32), np.float32), "B": np.ones((4, 2), np.float32)}
    save_file({f"{name}.lora_{half}.weight": x for half, x in halves.items()}, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2}))
    with pytest.raises(CheckpointError, match=f"{name}.*none on its experts or their routers"):
        read_lora(tmp_path, load_model(FOLDERS["mixtral"]), 2)


def test_what_cannot_be_split_by_expert_is_refused():
    with pytest.raises(
        ConfigError, match=r"6 experts do not divide among 4 devices; tensor_parallel_size can be 1, 2$"
    ):
        check_divides(load_model(FOLDERS["gpt_oss"]), 4, expert_parallel=True)
    with pytest.raises(ConfigError, match="this model has none"):
        check_divides(load_model(FOLDERS["llama"]), 2, expert_parallel=True)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() > 1, reason="they run in this process")
def test_splitting_in_a_process_with_more_devices():
    command = [sys.executable, "-m", "pytest", __file__, "-k", "test_two_devices", "-m", "slow"]
    subprocess.run(command, check=True, **on_cpus(2))


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices; on a CPU, set JAX_NUM_CPU_DEVICES=2")
@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize(("name", "scheme"), [("gpt_oss", None), ("granitemoe", "int4")])
def test_two_devices_give_the_logits_of_one(name, scheme, expert_parallel):
    model = load_model(FOLDERS[name], "float32")
    model = quantize(model, scheme) if scheme else model
    mesh = make_mesh(2)
    split = shard(mesh, model, expert_parallel=expert_parallel)
    assert split.layers[0].mlp.experts.up.spec.experts == (3 if expert_parallel else 6)
    specs = jax.tree.map(lambda array: STACKED if is_stacked(array) else REPLICATED, split)
    run = jax.shard_map(logits_of, mesh=mesh, in_specs=(specs, REPLICATED), out_specs=REPLICATED, check_vma=False)
    np.testing.assert_allclose(jax.jit(run)(split, TOKENS), logits_of(model, TOKENS), atol=1e-4)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices; on a CPU, set JAX_NUM_CPU_DEVICES=2")
def test_two_devices_with_whole_experts_generate_the_greedy_ids():
    sizes = {"tensor_parallel_size": 2, "max_model_len": 64, "max_num_seqs": 1}
    llm = LLM(FOLDERS["gpt_oss"], "self", adaptive=False, enable_expert_parallel=True, **sizes)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True)
    prompt = TOKENS[0].tolist()
    [result] = llm.generate([prompt], params)
    logits = logits_of(load_model(FOLDERS["gpt_oss"], "float32"), np.array([prompt + result.token_ids]))
    assert result.token_ids == logits[0, len(prompt) - 1 : -1].argmax(axis=-1).tolist()
    llm.update_weights(stored("gpt_oss"))
    assert llm.generate([prompt], params)[0].token_ids == result.token_ids


def test_whole_experts_need_several_devices():
    with pytest.raises(ConfigError, match="enable_expert_parallel needs a tensor_parallel_size"):
        LLM(FOLDERS["mixtral"], enable_expert_parallel=True)


def test_on_a_hopper_the_plan_shows_what_runs_in_xla(monkeypatch):
    pretend_device(monkeypatch, platform="gpu", compute_capability=(9, 0))
    plan = kernel_plan(abstract_model(preset_config("gpt-oss-20b"), "bfloat16"))
    assert plan["attention, heads of 64"].backend == "mosaic"
    assert plan["routing mlp.router.linear, 4 of 32 x 2880"].backend == "mosaic"
    assert plan["grouped matmul mlp.experts.up, 32 x 5760 x 2880"].backend == "mosaic"
    plan = kernel_plan(quantize(abstract_model(preset_config("gpt-oss-20b"), "bfloat16"), "nvfp4"))
    assert "not nvfp4" in plan["grouped matmul mlp.experts.down, 32 x 2880 x 2880"].reason


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt_oss", "granitemoe"])
def test_the_gradient_of_token_logprobs_matches_a_difference(name):
    model = load_model(FOLDERS[name], "float32")

    def loss(model):
        return token_logprobs(model, TOKENS).mean()

    gradient = jax.jit(jax.grad(loss))(model)
    assert all(np.any(leaf) for leaf in jax.tree.leaves(gradient))
    size = np.sqrt(sum(np.square(leaf).sum() for leaf in jax.tree.leaves(gradient)))
    step = 3e-4
    above, below = (loss(jax.tree.map(lambda w, g, s=s: w + s * g / size, model, gradient)) for s in (step, -step))
    assert (above - below) / (2 * step) == pytest.approx(size, rel=1e-2)


@pytest.mark.parametrize("tied", [False, True])
def test_mxfp4_packs_only_a_mixtures_experts(tied, tmp_path):
    tensors = {name: tensor for name, tensor in stored("gpt_oss").items() if not (tied and "lm_head" in name)}
    for layer, (name, rows) in itertools.product(range(2), (("gate_up_proj", 64), ("down_proj", 32))):
        key = f"model.layers.{layer}.mlp.experts.{name}"
        tensors |= {key: np.ones((6, 32, rows), np.float32), f"{key}_bias": np.ones((6, rows), np.float32)}
    folder = rewritten(tmp_path, "gpt_oss", tensors, intermediate_size=32, tie_word_embeddings=tied)
    for model in (load_model(folder, "float32", quantization="mxfp4"), quantize(load_model(folder), "mxfp4")):
        packed = {path.split(".", 2)[-1] for path, linear in linears(model) if is_quantized(linear.matrix())}
        assert packed == {"mlp.experts.up", "mlp.experts.down"}
        assert (model.head is None) == tied
