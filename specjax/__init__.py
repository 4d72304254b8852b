"""Speculative decoding in JAX.

Names are imported on first use, so that `specjax --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from specjax.decode.scoring import token_logprobs as token_logprobs
    from specjax.engine.check_model import check_model as check_model
    from specjax.engine.llm import LLM as LLM
    from specjax.engine.params.beam import Beam as Beam
    from specjax.engine.params.beam import BeamSearchParams as BeamSearchParams
    from specjax.engine.params.drafter_config import DrafterConfig as DrafterConfig
    from specjax.engine.params.sampling import SamplingParams as SamplingParams
    from specjax.engine.requests.job import Job as Job
    from specjax.engine.requests.results import Delta as Delta
    from specjax.engine.requests.results import Metrics as Metrics
    from specjax.engine.requests.results import Result as Result
    from specjax.engine.requests.results import Stats as Stats
    from specjax.engine.requests.results import TokenLogprob as TokenLogprob
    from specjax.engine.setup.drafters import load_drafter as load_drafter
    from specjax.engine.tensor_dump import TensorDump as TensorDump
    from specjax.errors import CheckpointError as CheckpointError
    from specjax.errors import ConfigError as ConfigError
    from specjax.errors import DrafterError as DrafterError
    from specjax.errors import GenerationError as GenerationError
    from specjax.errors import ModelError as ModelError
    from specjax.errors import RequestError as RequestError
    from specjax.errors import SpecjaxError as SpecjaxError
    from specjax.media.transcription import Segment as Segment
    from specjax.media.transcription import Transcription as Transcription
    from specjax.model.families.llama import Llama as Llama
    from specjax.model.families.llama import LlamaConfig as LlamaConfig
    from specjax.model.loading.kinds import load_model as load_model
    from specjax.model.presets import random_model as random_model
    from specjax.model.registry import register_model as register_model
    from specjax.model.saving import save_model as save_model

__version__ = "0.1.0"

_HOMES = {
    "Beam": "engine.params.beam",
    "BeamSearchParams": "engine.params.beam",
    "CheckpointError": "errors",
    "ConfigError": "errors",
    "Delta": "engine.requests.results",
    "DrafterConfig": "engine.params.drafter_config",
    "DrafterError": "errors",
    "GenerationError": "errors",
    "Job": "engine.requests.job",
    "LLM": "engine.llm",
    "Llama": "model.families.llama",
    "LlamaConfig": "model.families.llama",
    "Metrics": "engine.requests.results",
    "ModelError": "errors",
    "RequestError": "errors",
    "Result": "engine.requests.results",
    "SamplingParams": "engine.params.sampling",
    "Segment": "media.transcription",
    "SpecjaxError": "errors",
    "Stats": "engine.requests.results",
    "TensorDump": "engine.tensor_dump",
    "TokenLogprob": "engine.requests.results",
    "Transcription": "media.transcription",
    "check_model": "engine.check_model",
    "load_drafter": "engine.setup.drafters",
    "load_model": "model.loading.kinds",
    "random_model": "model.presets",
    "register_model": "model.registry",
    "save_model": "model.saving",
    "token_logprobs": "decode.scoring",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("decode", "model"):
        return importlib.import_module(f"specjax.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'specjax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"specjax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "decode", "model"]
