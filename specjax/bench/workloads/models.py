"""The target and the drafters that a benchmark names. Presets and random heads are built once for a whole run."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from specjax.checkpoint.folder import stored_dtype
from specjax.checkpoint.tensor import float_dtype
from specjax.decode.drafting.drafter import Drafter, Plain
from specjax.decode.sampling.accept import SharedNoise
from specjax.engine.params.drafter_config import DrafterConfig
from specjax.engine.setup.auto_drafter import choose_drafter
from specjax.engine.setup.drafters import build_drafter
from specjax.engine.setup.streamed_weights import check_budget, load_within
from specjax.engine.setup.weights import snapshot
from specjax.errors import ConfigError
from specjax.kernels.choice import fastest_dtype
from specjax.model.config import ModelConfig, cache_settings
from specjax.model.draft.dflash import random_dflash, random_dflash2, random_dspark
from specjax.model.draft.eagle import random_eagle, random_peagle
from specjax.model.draft.medusa import random_medusa
from specjax.model.draft.mtp import random_mtp
from specjax.model.layers.linear import linears
from specjax.model.loading.kinds import find_target, load_model, open_target, target_config, target_layout
from specjax.model.presets import all_presets, fill_random, preset_config, random_model
from specjax.model.quantize import quantize
from specjax.model.registry import abstract_model
from specjax.model.streaming import Budget
from specjax.model.target import Target
from specjax.text.tokenizer import Tokenizer

PLAIN = "plain"

_EAGLE_2_TOP_K = 10
_RANDOM_HEADS: dict[str, Callable[..., Any]] = {
    "eagle1": functools.partial(random_eagle, version=1),
    "eagle2": functools.partial(random_eagle, version=1),
    "eagle3": functools.partial(random_eagle, version=3),
    "medusa": random_medusa,
    "dflash": random_dflash,
    "dflash2": random_dflash2,
    "dspark": random_dspark,
    "peagle": random_peagle,
}


def is_preset(source: object) -> bool:
    return isinstance(source, str) and source.lower() in all_presets()


def is_random(source: object) -> bool:
    return is_preset(source) or (isinstance(source, str) and source in _RANDOM_HEADS)


def at_revision(model: str, revision: str) -> str:
    """The folder that holds this revision. Its name is the commit, so a report says which was measured."""
    if is_preset(model):
        raise ConfigError(f"{model} is a preset, and a revision is for a hub id; leave the revision out")
    return str(open_target(model, revision=revision).folder)


def config_of(model: str) -> ModelConfig:
    return preset_config(model) if is_preset(model) else target_config(find_target(model))


def dtype_of(model: str, dtype: str) -> jnp.dtype:
    if dtype != "auto":
        return float_dtype(dtype)
    if fastest := fastest_dtype():
        return jnp.dtype(fastest)
    return jnp.dtype(jnp.bfloat16 if is_preset(model) else stored_dtype(open_target(model)))


def tokenizer_of(model: str) -> Tokenizer | None:
    return None if is_preset(model) else Tokenizer.from_folder(find_target(model).folder)


def load_target(
    model: str,
    dtype: str,
    quantization: str | None = None,
    kv_cache_dtype: str = "auto",
    gpu_weights_percent: float = 1,
) -> Target:
    settings, chosen = cache_settings(config_of(model), kv_cache_dtype), dtype_of(model, dtype)
    if gpu_weights_percent < 1:
        return _streamed(model, chosen, quantization, gpu_weights_percent).configured(**settings)
    if is_preset(model):
        return snapshot(random_model(model, chosen, quantization=quantization)).configured(**settings)
    return snapshot(load_model(model, chosen, quantization=quantization, progress=True)).configured(**settings)


def _streamed(model: str, dtype: jnp.dtype, quantization: str | None, share: float) -> Target:
    if not is_preset(model):
        target, budget = load_within(target_layout(open_target(model), dtype, quantization), share, progress=True)
        return budget.placed(target)
    abstract = abstract_model(preset_config(model), dtype)
    abstract = abstract if quantization is None else quantize(abstract, quantization)
    budget = Budget.of_model(abstract, share)
    check_budget(model, budget)
    matrices = {f"{path}.weight" for path, _ in linears(abstract)}
    return budget.placed(fill_random(abstract, place=lambda path, x: budget.place(path, x) if path in matrices else x))


@dataclasses.dataclass(frozen=True)
class Entrant:
    name: str  # as the user wrote it
    drafter: Drafter

    @property
    def columns(self) -> dict[str, Any]:
        return {"drafter": self.name, "nodes": self.drafter.size}


def build_entrants(
    model: str,
    configs: Mapping[str, DrafterConfig],
    tree_sizes: Sequence[int],
    target: Target,
    tokenizer: Tokenizer | None,
) -> list[Entrant]:
    """Plain decoding first, then each drafter at each tree size."""

    @functools.cache
    def network(source: str) -> Any:
        if is_preset(source):
            return random_model(source, target.dtype, seed=1)
        return _RANDOM_HEADS[source](target.config, target.dtype)

    entrants = [Entrant(PLAIN, Plain())]
    for name, config in configs.items():
        if config == DrafterConfig("auto"):
            checkpoint = None if is_preset(model) else open_target(model)
            entrants.append(Entrant(name, choose_drafter(target, checkpoint, SharedNoise())[0]))
            continue
        if config.source == "eagle2" and config.top_k is None:
            config = dataclasses.replace(config, top_k=_EAGLE_2_TOP_K)
        if config.source == "mtp" and config.checkpoint is None:
            own: dict[str, Any] = {"checkpoint": model}
            if is_preset(model):
                own = {"source": random_mtp(target.config, target.dtype)}
            config = dataclasses.replace(config, **own)
        if is_random(config.source):
            config = dataclasses.replace(config, source=network(config.source))
        sized = [dataclasses.replace(config, tree_size=size) for size in tree_sizes] or [config]
        first, *others = (build_drafter(each, target, tokenizer) for each in sized)
        # A checkpoint is read again for each size, but only the first copy of its weights is kept.
        shared = [jax.tree.unflatten(jax.tree.structure(other), jax.tree.leaves(first)) for other in others]
        entrants += [Entrant(name, drafter) for drafter in (first, *shared)]
    return entrants
