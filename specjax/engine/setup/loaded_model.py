"""The target as the user named it, and what came with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax.cache.spec import attention_specs
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.tensor import float_dtype
from specjax.checkpoint.token_map import read_token_map
from specjax.engine.setup.weights import NewWeights, cast, snapshot, with_values
from specjax.errors import ConfigError
from specjax.kernels.device import device_profile
from specjax.kernels.matmul.rounding import scheme_named
from specjax.model.adapters.reduced_head import reduce_vocabulary
from specjax.model.config import ModelConfig, cache_settings
from specjax.model.layers.linear import Linear, replace_linear
from specjax.model.loading.kinds import find_target, target_config, target_layout
from specjax.model.loading.layout import Layout
from specjax.model.loading.memory import check_fits_in_memory
from specjax.model.parallel.mesh import make_mesh
from specjax.model.parallel.sharding import check_divides, shard, shard_linear
from specjax.model.quantize import quantize, with_quantized_embeddings
from specjax.model.registry import abstract_model
from specjax.model.target import Target
from specjax.text.end_of_turn import end_of_turn_ids
from specjax.text.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class LoadConfig:
    """How the target is to be held and run. These are `LLM`'s arguments."""

    dtype: DTypeLike = "auto"
    quantization: str | None = None
    kv_cache_dtype: str = "auto"
    tensor_parallel_size: int = 1
    sliding_window: int | Sequence[int | None] | None = None
    attention_sinks: int = 0
    token_map: str | Path | Sequence[int] | None = None
    max_model_len: int | None = None
    enable_expert_parallel: bool = False
    quantize_embeddings: bool = False

    @property
    def mesh(self) -> Mesh | None:
        return None if self.tensor_parallel_size == 1 else make_mesh(self.tensor_parallel_size)

    @property
    def chosen_dtype(self) -> np.dtype | None:
        return None if isinstance(self.dtype, str) and self.dtype == "auto" else float_dtype(self.dtype)

    def settings(self, config: ModelConfig) -> dict[str, Any]:
        changes = cache_settings(config, self.kv_cache_dtype, self.sliding_window, self.attention_sinks)
        return changes | config.for_context(self.max_model_len or 0)

    def check(self, config: ModelConfig) -> None:
        """Raise if the settings do not fit each other, or a model of this shape."""
        dataclasses.replace(config, **self.settings(config))
        if self.quantization is not None:
            scheme_named(self.quantization)
        pages_are_set = self.kv_cache_dtype != "auto" or self.sliding_window is not None
        if pages_are_set and not attention_specs(abstract_model(config, np.float32).cache_specs()):
            raise ConfigError("kv_cache_dtype and sliding_window are for attention layers, and this model has none")
        if self.enable_expert_parallel and self.mesh is None:
            raise ConfigError("enable_expert_parallel needs a tensor_parallel_size above 1")
        if (mesh := self.mesh) is None:
            return
        if self.token_map is not None:
            raise ConfigError("token_map shrinks the head for one small device, and cannot go with several")
        check_divides(abstract_model(config, np.float32), mesh.size, expert_parallel=self.enable_expert_parallel)


@dataclasses.dataclass(frozen=True)
class FoundTarget:
    """What is known of the target before any weights are fetched or read, to refuse a mistake by."""

    model: Checkpoint | Target
    config: ModelConfig
    tokenizer: Tokenizer | None
    generation_config: Mapping[str, Any]

    @classmethod
    def of(cls, model: str | Path | Target, revision: str | None, tokenizer: Any) -> Self:
        tokenizer = None if tokenizer is None else Tokenizer.of(tokenizer)
        if isinstance(model, Target):
            if revision is not None:
                raise ConfigError("A revision is for a hub id, and this model is in memory; leave the revision out")
            return cls(model, model.config, tokenizer, {})
        if not isinstance(model, str | Path):
            raise ConfigError(f"A model is a hub id, a folder or a model in memory, not {type(model).__name__}")
        checkpoint = find_target(model, revision)
        tokenizer = tokenizer or Tokenizer.from_folder(checkpoint.folder)
        return cls(checkpoint, target_config(checkpoint), tokenizer, checkpoint.generation_config)


@dataclasses.dataclass(frozen=True)
class LoadedModel:
    abstract: Target  # the whole model's shapes
    tokenizer: Tokenizer | None
    eos: tuple[int, ...]
    token_map: list[int] | None
    mesh: Mesh | None
    expert_parallel: bool

    @classmethod
    def load(cls, found: FoundTarget, load_config: LoadConfig, *, progress: bool) -> tuple[Self, Target]:
        dtype: DTypeLike | None = load_config.chosen_dtype
        mesh = load_config.mesh
        tokenizer = found.tokenizer
        kept = None if load_config.token_map is None else read_token_map(load_config.token_map)
        if isinstance(found.model, Target):
            target = cast(found.model, dtype)
            target = with_quantized_embeddings(target) if load_config.quantize_embeddings else target
            target = target if load_config.quantization is None else quantize(target, load_config.quantization)
            abstract = _shapes(target)
        else:
            dtype = device_profile().fastest_dtype if dtype is None else dtype
            layout = target_layout(
                found.model.with_weights(), dtype, load_config.quantization, embeddings=load_config.quantize_embeddings
            )
            if mesh:
                target, abstract = _load_split(layout, mesh, load_config.enable_expert_parallel, progress)
            else:
                abstract = _shapes(target := layout.load(progress=progress))

        eos = end_of_turn_ids(target.config, tokenizer)
        abstract = abstract.configured(**load_config.settings(abstract.config))
        token_map = None if kept is None else [*kept, *eos]
        source = cls(abstract, tokenizer, eos, token_map, mesh, load_config.enable_expert_parallel)
        return source, source._ready(target.configured(**load_config.settings(target.config)))

    def with_values(self, weights: NewWeights) -> Target:
        return self._ready(with_values(self.abstract, weights, self.abstract.dtype))

    def _ready(self, model: Target) -> Target:
        if self.mesh:
            return shard(self.mesh, model, expert_parallel=self.expert_parallel)
        return snapshot(model if self.token_map is None else reduce_vocabulary(model, self.token_map))


def _load_split(layout: Layout[Any], mesh: Mesh, expert_parallel: bool, progress: bool) -> tuple[Target, Target]:
    """Each matrix goes to its devices as soon as it has been read. The second model has the shapes before that."""
    devices = mesh.local_devices
    layout.check()
    check_fits_in_memory(layout.checkpoint.name, layout.loaded_bytes() * len(devices) // mesh.size, devices)
    whole: dict[str, Linear] = {}

    def place(path: str, linear: Linear) -> Linear:
        whole[path] = _shapes(linear)
        return shard_linear(mesh, linear, expert_parallel=expert_parallel)

    target = layout.load(place=place, progress=progress)
    abstract = _shapes(target)
    for path, linear in whole.items():
        replace_linear(abstract, path, linear)
    return target, abstract


def _shapes[M](module: M) -> M:
    return jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), module)
