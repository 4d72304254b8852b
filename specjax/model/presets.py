"""The shapes of published models, with random weights, for benchmarks. They have no EOS, so a run never ends early."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Key

from specjax.checkpoint.settings import Json
from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.matmul.rounding import pack_like
from specjax.model.config import ModelConfig
from specjax.model.layers.norm import RMSNorm
from specjax.model.loading.config import config_from_json
from specjax.model.quantize import quantize
from specjax.model.registry import abstract_model, family_of, model_types
from specjax.model.transformer import Transformer

_SCALE = 0.02


def sizes(layers: int, hidden: int, intermediate: int, heads: int, kv_heads: int) -> dict[str, Any]:
    """Under their keys in config.json, for a family's `presets`."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


def all_presets() -> dict[str, Json]:
    """The config.json of each. A family has only those that it declares itself, and none of its base's."""
    return {
        name: {"model_type": model_type, **settings}
        for model_type in model_types()
        for name, settings in vars(family_of(model_type)).get("presets", {}).items()
    }


def preset_config(name: str) -> ModelConfig:
    presets = all_presets()
    if name.lower() not in presets:
        raise ConfigError(f"there is no preset {name!r}; choose from {', '.join(presets)}")
    return config_from_json(presets[name.lower()])


def random_model(
    preset: str | ModelConfig, dtype: DTypeLike, seed: int = 0, quantization: str | None = None
) -> Transformer:
    abstract = abstract_model(preset_config(preset) if isinstance(preset, str) else preset, dtype)
    return fill_random(abstract if quantization is None else quantize(abstract, quantization), seed)


def fill_random[M: nnx.Module](abstract: M, seed: int = 0, place: Callable[[str, Any], Any] | None = None) -> M:
    """A module like one from `nnx.eval_shape`, with neutral norms, random weights, and everything else zero.

    Each variable is made on the device by a small program that is compiled once per shape. `place` is given its
    dotted path and its value, and may move that before the next is made.
    """
    graph, state = nnx.split(nnx.clone(abstract))
    norms = {path: module for path, module in nnx.iter_modules(abstract) if isinstance(module, RMSNorm)}
    # XLA's own generator compiles much faster than the default one, which is spelled out in arithmetic.
    key = jax.random.key(seed, impl="rbg")
    for index, (path, variable) in enumerate(nnx.to_flat_state(state)):
        like, own_key = variable.get_value(), jax.random.fold_in(key, index)
        if isinstance(like, QuantizedMatrix):
            packed = pack_like(_normal(own_key, like.shape, jnp.bfloat16), like)
            variable.set_value(jax.block_until_ready(packed))  # or many could wait unpacked at once
        elif path[:-1] in norms:
            variable.set_value(jnp.full(like.shape, 0 if norms[path[:-1]].zero_centered else 1, like.dtype))
        elif jnp.issubdtype(like.dtype, jnp.floating):
            variable.set_value(_normal(own_key, like.shape, like.dtype))
        else:
            variable.set_value(jnp.zeros(like.shape, like.dtype))
        if place:
            variable.set_value(jax.block_until_ready(place(".".join(map(str, path)), variable.get_value())))
    return nnx.merge(graph, state)


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _normal(key: Key[Array, ""], shape: tuple[int, ...], dtype: DTypeLike) -> Float[Array, "..."]:
    # Drawn in bfloat16, normals take few values and have a mean below zero, which a wide matrix adds up.
    return (_SCALE * jax.random.normal(key, shape, jnp.float32)).astype(dtype)
