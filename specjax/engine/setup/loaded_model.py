"""The target as the user named it, and what came with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from specjax.cache.spec import attention_specs
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.tensor import float_dtype
from specjax.checkpoint.token_map import read_token_map
from specjax.engine.setup.streamed_weights import check_share, load_within, log_budget
from specjax.engine.setup.weights import NewWeights, cast, snapshot, with_values
from specjax.errors import ConfigError
from specjax.kernels.choice import fastest_dtype
from specjax.kernels.matmul.rounding import scheme_named
from specjax.model.adapters.reduced_head import reduce_head, reduce_vocabulary
from specjax.model.config import ModelConfig, cache_settings
from specjax.model.layers.linear import Linear, replace_linear
from specjax.model.loading.kinds import find_target, target_config, target_layout
from specjax.model.loading.layout import Layout
from specjax.model.loading.memory import check_fits_in_memory
from specjax.model.parallel.mesh import AXIS, make_mesh
from specjax.model.parallel.placement import Placement, plan_stages
from specjax.model.parallel.sharding import check_divides
from specjax.model.quantize import quantize, with_quantized_embeddings
from specjax.model.registry import abstract_model
from specjax.model.streaming import Budget
from specjax.model.target import Target
from specjax.pytree import shapes_of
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
    pipeline_parallel_size: int = 1
    gpu_weights_percent: float = 1

    @property
    def mesh(self) -> Mesh | None:
        sizes = self.tensor_parallel_size, self.pipeline_parallel_size
        return None if sizes == (1, 1) else make_mesh(*sizes)

    def placement(self, model: Target) -> Placement | None:
        """None on one device. The model may be abstract."""
        if (mesh := self.mesh) is None:
            return None
        return Placement(mesh, plan_stages(model, self.pipeline_parallel_size), self.enable_expert_parallel)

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
        if self.enable_expert_parallel and self.tensor_parallel_size == 1:
            raise ConfigError("enable_expert_parallel needs a tensor_parallel_size above 1")
        on_mesh = (self.tensor_parallel_size, self.pipeline_parallel_size) != (1, 1)
        check_share(self.gpu_weights_percent, config, on_mesh=on_mesh)
        if (mesh := self.mesh) is None:
            return
        abstract = abstract_model(config, np.float32)
        check_divides(abstract, mesh.shape[AXIS], expert_parallel=self.enable_expert_parallel)
        plan_stages(abstract, self.pipeline_parallel_size)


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
    placement: Placement | None
    budget: Budget | None  # if some weights are streamed

    @classmethod
    def load(cls, found: FoundTarget, load_config: LoadConfig, *, progress: bool) -> tuple[Self, Target]:
        dtype: DTypeLike | None = load_config.chosen_dtype
        tokenizer = found.tokenizer
        kept = None if load_config.token_map is None else read_token_map(load_config.token_map)
        eos = end_of_turn_ids(found.config, tokenizer)
        token_map = None if kept is None else [*kept, *eos]
        share = load_config.gpu_weights_percent
        budget = None
        if isinstance(found.model, Target):
            target = cast(found.model, dtype)
            target = with_quantized_embeddings(target) if load_config.quantize_embeddings else target
            target = target if load_config.quantization is None else quantize(target, load_config.quantization)
            abstract = shapes_of(target)
            placement = load_config.placement(abstract)
            budget = Budget.of_model(abstract, share) if share < 1 else None
        else:
            dtype = fastest_dtype() if dtype is None else dtype
            layout = target_layout(
                found.model.with_weights(), dtype, load_config.quantization, embeddings=load_config.quantize_embeddings
            )
            if placement := load_config.placement(layout.abstract):
                target, abstract = _load_split(layout, placement, token_map, progress)
            else:
                target, planned = load_within(layout, share, progress=progress)
                budget = planned if share < 1 else None
                abstract = shapes_of(target)

        abstract = abstract.configured(**load_config.settings(abstract.config))
        if budget:
            log_budget(budget)
        source = cls(abstract, tokenizer, eos, token_map, placement, budget)
        target = target.configured(**load_config.settings(target.config))
        is_reduced = placement is not None and not isinstance(found.model, Target)
        return source, source.placed(target if is_reduced else source.reduced(target))

    def with_values(self, weights: NewWeights) -> Target:
        """It has yet to be placed."""
        return self.reduced(with_values(self.abstract, weights, self.abstract.dtype))

    def reduced(self, model: Target) -> Target:
        return model if self.token_map is None else reduce_vocabulary(model, self.token_map)

    def placed(self, model: Target) -> Target:
        if self.placement:
            return self.placement.model(model)
        return self.budget.placed(model) if self.budget else snapshot(model)


def _load_split(
    layout: Layout[Any], placement: Placement, token_map: Sequence[int] | None, progress: bool
) -> tuple[Target, Target]:
    """Each matrix goes to its devices as soon as it has been read. The second model has the shapes before that."""
    devices = placement.mesh.local_devices
    layout.check()
    check_fits_in_memory(layout.checkpoint.name, layout.loaded_bytes() * len(devices) // placement.mesh.size, devices)
    head = "embedding" if layout.abstract.head is None else "head"
    whole: dict[str, Linear] = {}
    reduced: list[Linear] = []

    def place(path: str, linear: Linear) -> Linear:
        whole[path] = shapes_of(linear)
        if path == head and token_map is not None:
            reduced.append(placement.linear("head", reduce_head(linear, layout.abstract.config, token_map)))
        return reduced[0] if reduced and path == "head" else placement.linear(path, linear)

    target = layout.load(place=place, progress=progress)
    abstract = shapes_of(target)
    for path, linear in whole.items():
        replace_linear(abstract, path, linear)
    if reduced:
        target.head = nnx.data(reduced[0])
    return target, abstract
