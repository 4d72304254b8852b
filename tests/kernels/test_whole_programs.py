"""A whole generation lowers for a Hopper card. The kernels' own tests cannot try every way of calling them."""

import dataclasses

import jax
import numpy as np
import pytest

from specjax import decode
from specjax.decode.drafters.suffix import Suffix
from specjax.decode.generation import begin
from specjax.decode.prefill import prefill_chunk
from specjax.model.encoders.encoder import Piece
from specjax.model.loading.config import config_from_json
from specjax.model.presets import all_presets
from specjax.model.quantize import quantize
from specjax.model.registry import abstract_model
from specjax.model.row_media import RowMedia
from tests.devices import pretend_device
from tests.parameters import named


@dataclasses.dataclass(frozen=True)
class Case:
    preset: str
    kernel: str  # that it must launch
    rows: int = 1
    nodes: int = 1
    quantization: str | None = None
    kv_dtype: str | None = None
    layers: int = 2


QUICK = {"a tree": Case("llama-3.1-8b", "matmul_chain_bfloat16", nodes=8)}
MORE = {
    "a plain step": Case("smollm2-135m", "matmul_chain_bfloat16"),
    "many trees": Case("llama-3.1-8b", "paged_attention_nodes", 64, 8),
    "many trees over 8-bit pages": Case("qwen3-8b", "paged_attention_nodes", 32, 16, kv_dtype="int8"),
    "int8": Case("qwen2.5-7b", "matmul_chain_int8", 1, 32, "int8"),
    "fp8": Case("llama-3.2-1b", "matmul_chain_fp8", 2, 8, "fp8"),
    "int4": Case("llama-3.1-70b", "matmul_chain_int4", 4, 1, "int4"),
    "heads of 256": Case("gemma-3-4b", "paged_attention_nodes", 32, 8),
    "experts": Case("qwen3-30b-a3b", "grouped_matmul", 1, 8),
    "experts for many rows": Case("gpt-oss-20b", "grouped_matmul", 32, 8, "mxfp4"),
    "delta nets": Case("qwen3.5-9b", "paged_attention_nodes", 1, 32, layers=4),
    "delta nets for many rows": Case("qwen3.5-35b-a3b", "grouped_matmul", 64, 4, layers=4),
}


@pytest.fixture
def hopper(monkeypatch):
    """What was traced for another device must not be used here, nor the other way round."""
    pretend_device(monkeypatch, platform="gpu", compute_capability=(9, 0))
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize("case", named(QUICK) + named(MORE, pytest.mark.slow))
def test_a_generation_lowers(case, hopper):
    config = config_from_json(all_presets()[case.preset] | {"num_hidden_layers": case.layers})
    model = abstract_model(config, "bfloat16")
    model = (quantize(model, case.quantization) if case.quantization else model).configured(kv_dtype=case.kv_dtype)
    drafter = Suffix(length=min(case.nodes - 1, 16), nodes=case.nodes) if case.nodes > 1 else None

    def run(model, prompts, lengths):
        return decode.generate(model, prompts, lengths, max_tokens=1024, drafter=drafter, backend="mosaic").tokens

    traced = jax.jit(run).trace(model, np.ones((case.rows, 128), np.int32), np.full(case.rows, 128, np.int32))
    assert case.kernel in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
def test_a_generation_with_cross_attention_lowers(hopper):
    sizes = {"layers": 1, "attention_heads": 20, "ffn_dim": 5120}
    stacks = {f"{stack}_{key}": size for stack in ("encoder", "decoder") for key, size in sizes.items()}
    model = abstract_model(config_from_json({"model_type": "whisper", "d_model": 1280, **stacks}), "bfloat16")

    def run(model, mel, prompts, lengths):
        model = model.with_source(Piece({"mel": mel}, 1500))
        return decode.generate(model, prompts, lengths, max_tokens=64, drafter=Suffix(), backend="mosaic").tokens

    inputs = np.zeros((80, 3000), np.float32), np.ones((2, 4), np.int32), np.full(2, 4, np.int32)
    assert "paged_attention" in jax.jit(run).trace(model, *inputs).lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["gemma-3-4b", "qwen3-8b"])
def test_a_prefill_with_images_lowers(preset, hopper):
    settings = {"both_ways": True} if "gemma" in preset else {"rope_sections": (24, 20, 20)}
    model = abstract_model(config_from_json(all_presets()[preset] | {"num_hidden_layers": 1}), "bfloat16")

    def run(model, prompts, lengths, blocks):
        media = RowMedia(blocks=blocks, **settings)
        speculator, state = begin(model.with_media(media), prompts, lengths, max_tokens=8, backend="mosaic")
        return prefill_chunk(speculator, state.replace(rows=state.rows.replace(media=media)), 512).pools

    inputs = np.ones((1, 2048), np.int32), np.full(1, 2048, np.int32), np.full((1, 4, 3), 16, np.int32)
    assert "paged_attention" in jax.jit(run).trace(model, *inputs).lower(lowering_platforms=("cuda",)).as_text()
