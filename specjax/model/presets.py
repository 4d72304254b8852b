"""The shapes of published models, with random weights, for benchmarks. They have no EOS, so a run never ends early."""

import functools

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key

from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.rounding import pack
from specjax.model.config import LlamaConfig
from specjax.model.families.llama import Llama
from specjax.model.layers.block import RMSNorm
from specjax.model.layers.rope import Llama3Scaling, RopeConfig
from specjax.model.quantize import quantize

_SCALE = 0.02

_LLAMA = {"vocab_size": 32_000, "max_positions": 2048, "norm_eps": 1e-6}
_TINYLLAMA = _LLAMA | {"norm_eps": 1e-5}
_LLAMA_2 = _LLAMA | {"max_positions": 4096, "norm_eps": 1e-5}
_LLAMA_3 = {"vocab_size": 128_256, "max_positions": 8192, "norm_eps": 1e-5, "rope": RopeConfig(500_000.0)}
_LLAMA_3_1 = _LLAMA_3 | {"max_positions": 131_072, "rope": RopeConfig(500_000.0, Llama3Scaling(8.0, 1.0, 4.0, 8192))}
_LLAMA_3_2 = _LLAMA_3_1 | {"rope": RopeConfig(500_000.0, Llama3Scaling(32.0, 1.0, 4.0, 8192)), "tie_embeddings": True}
_SMOLLM_2 = {
    "vocab_size": 49_152,
    "max_positions": 8192,
    "norm_eps": 1e-5,
    "rope": RopeConfig(100_000.0),
    "tie_embeddings": True,
}
_MISTRAL = {"vocab_size": 32_768, "max_positions": 32_768, "norm_eps": 1e-5, "rope": RopeConfig(1e6)}
_QWEN_2_5 = {"vocab_size": 152_064, "max_positions": 32_768, "rope": RopeConfig(1e6), "qkv_bias": True}
_QWEN_3 = {"vocab_size": 151_936, "max_positions": 40_960, "rope": RopeConfig(1e6), "qk_norm": True}


def _preset(family: dict, layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int) -> LlamaConfig:
    return LlamaConfig(
        num_layers=layers,
        hidden_size=hidden,
        intermediate_size=intermediate,
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=hidden // heads,
        **family,
    )


PRESETS: dict[str, LlamaConfig] = {
    "llama-68m": _preset(_LLAMA, 2, 768, 3072, 12, 12),
    "llama-160m": _preset(_LLAMA, 12, 768, 3072, 12, 12),
    "smollm2-135m": _preset(_SMOLLM_2, 30, 576, 1536, 9, 3),
    "smollm2-360m": _preset(_SMOLLM_2, 32, 960, 2560, 15, 5),
    "smollm2-1.7b": _preset(_SMOLLM_2 | {"rope": RopeConfig(130_000.0)}, 24, 2048, 8192, 32, 32),
    "tinyllama-1.1b": _preset(_TINYLLAMA, 22, 2048, 5632, 32, 4),
    "vicuna-7b": _preset(_LLAMA, 32, 4096, 11_008, 32, 32),
    "vicuna-13b": _preset(_LLAMA, 40, 5120, 13_824, 40, 40),
    "vicuna-33b": _preset(_LLAMA, 60, 6656, 17_920, 52, 52),
    "llama-2-7b": _preset(_LLAMA_2, 32, 4096, 11_008, 32, 32),
    "llama-2-13b": _preset(_LLAMA_2, 40, 5120, 13_824, 40, 40),
    "llama-2-70b": _preset(_LLAMA_2, 80, 8192, 28_672, 64, 8),
    "llama-3-8b": _preset(_LLAMA_3, 32, 4096, 14_336, 32, 8),
    "llama-3-70b": _preset(_LLAMA_3, 80, 8192, 28_672, 64, 8),
    "llama-3.2-1b": _preset(_LLAMA_3_2, 16, 2048, 8192, 32, 8),
    "llama-3.2-3b": _preset(_LLAMA_3_2, 28, 3072, 8192, 24, 8),
    "llama-3.1-8b": _preset(_LLAMA_3_1, 32, 4096, 14_336, 32, 8),
    "llama-3.1-70b": _preset(_LLAMA_3_1, 80, 8192, 28_672, 64, 8),
    "mistral-7b": _preset(_MISTRAL, 32, 4096, 14_336, 32, 8),
    "qwen2.5-7b": _preset(_QWEN_2_5, 28, 3584, 18_944, 28, 4),
    "qwen3-8b": _preset(_QWEN_3, 36, 4096, 12_288, 32, 8),
}


def random_model(preset: str | LlamaConfig, dtype: DTypeLike, seed: int = 0, quantization: str | None = None) -> Llama:
    config = PRESETS.get(preset.lower()) if isinstance(preset, str) else preset
    if config is None:
        raise ConfigError(f"there is no preset {preset!r}; choose from {', '.join(PRESETS)}")
    abstract = nnx.eval_shape(lambda: Llama(config, dtype=dtype, rngs=nnx.Rngs(0)))
    return fill_random(abstract if quantization is None else quantize(abstract, quantization), seed)


def fill_random[M: nnx.Module](abstract: M, seed: int = 0) -> M:
    """A module like one from `nnx.eval_shape`, with norms of one, other weights random, and everything else zero.

    Each variable is made on the device by a small program that is compiled once per shape.
    """
    graph, state = nnx.split(nnx.clone(abstract))
    norms = {path for path, module in nnx.iter_modules(abstract) if isinstance(module, RMSNorm)}
    # XLA's own generator compiles much faster than the default one, which is spelled out in arithmetic.
    key = jax.random.key(seed, impl="rbg")
    for index, (path, variable) in enumerate(nnx.to_flat_state(state)):
        like, own_key = variable.get_value(), jax.random.fold_in(key, index)
        if isinstance(like, QuantizedMatrix):
            packed = pack(_normal(own_key, like.shape, jnp.bfloat16), like.kind)
            variable.set_value(jax.block_until_ready(packed))  # or many could wait unpacked at once
        elif path[:-1] in norms:
            variable.set_value(jnp.ones(like.shape, like.dtype))
        elif jnp.issubdtype(like.dtype, jnp.floating):
            variable.set_value(_normal(own_key, like.shape, like.dtype))
        else:
            variable.set_value(jnp.zeros(like.shape, like.dtype))
    return nnx.merge(graph, state)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(key: Key[Array, ""], shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "..."]:
    # Drawn in bfloat16, normals take few values and have a mean below zero, which a wide matrix adds up.
    return (_SCALE * jax.random.normal(key, shape, jnp.float32)).astype(dtype)
