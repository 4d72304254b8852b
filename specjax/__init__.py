"""Speculative decoding for Llama-family models in JAX.

Names are imported on first use, so that `specjax --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax.engine.beam_params import Beam as Beam
    from specjax.engine.beam_params import BeamSearchParams as BeamSearchParams
    from specjax.engine.drafter_config import DrafterConfig as DrafterConfig
    from specjax.engine.drafters import load_drafter as load_drafter
    from specjax.engine.job import Job as Job
    from specjax.engine.llm import LLM as LLM
    from specjax.engine.params import SamplingParams as SamplingParams
    from specjax.engine.results import Delta as Delta
    from specjax.engine.results import Metrics as Metrics
    from specjax.engine.results import Result as Result
    from specjax.engine.results import Stats as Stats
    from specjax.engine.results import TokenLogprob as TokenLogprob
    from specjax.errors import CheckpointError as CheckpointError
    from specjax.errors import ConfigError as ConfigError
    from specjax.errors import DrafterError as DrafterError
    from specjax.errors import GenerationError as GenerationError
    from specjax.errors import RequestError as RequestError
    from specjax.errors import SpecjaxError as SpecjaxError
    from specjax.model.checkpoint import load_model as load_model
    from specjax.model.config import LlamaConfig as LlamaConfig
    from specjax.model.llama import Llama as Llama
    from specjax.model.presets import random_model as random_model

__version__ = "0.1.0"

_HOMES = {
    "Beam": "engine.beam_params",
    "BeamSearchParams": "engine.beam_params",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "Delta": "engine.results",
    "DrafterConfig": "engine.drafter_config",
    "DrafterError": "errors",
    "GenerationError": "errors",
    "Job": "engine.job",
    "LLM": "engine.llm",
    "Llama": "model.llama",
    "LlamaConfig": "model.config",
    "Metrics": "engine.results",
    "RequestError": "errors",
    "Result": "engine.results",
    "SamplingParams": "engine.params",
    "SpecjaxError": "errors",
    "Stats": "engine.results",
    "TokenLogprob": "engine.results",
    "load_drafter": "engine.drafters",
    "load_model": "model.checkpoint",
    "random_model": "model.presets",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name == "decode":
        return importlib.import_module("specjax.decode")
    if name not in _HOMES:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"specjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "decode"]
