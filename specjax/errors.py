"""Every mistake a user can make raises one of these, with the cause and what to change in its message."""

from collections.abc import Sequence
from typing import Any


class SpecjaxError(Exception):
    """Base of all the errors that specjax raises on purpose."""


class CheckpointError(SpecjaxError):
    """A checkpoint cannot be found, read, understood or written."""


class ConfigError(SpecjaxError, ValueError):
    """A setting is out of range, or does not fit the model or the device."""


class ModelError(SpecjaxError):
    """A model that failed `check_model`."""


class DrafterError(ConfigError):
    """A drafter does not fit its target, or cannot honour a setting."""


class RequestError(SpecjaxError, ValueError):
    """A prompt or its sampling parameters cannot be served."""


class GenerationError(SpecjaxError):
    """A request failed while it was running. `results` has those of the same call, with None for each that failed."""

    results: Sequence[Any] = ()


class TrainingError(SpecjaxError):
    """A training run cannot start, resume or go on."""


def brief(error: object, most: int = 160) -> str:
    """Enough of a library's message to fit inside one line of ours."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= most else f"{text[: most - 3]}..."


def out_of_memory(error: BaseException) -> str | None:
    """What to tell the user, if this is XLA or Python failing to allocate."""
    if not (isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)):
        return None
    return (
        f"Out of memory ({brief(error, 100)}). Lower --max-model-len or --kv-cache-tokens, "
        "use --quantization or --tensor-parallel-size, or stop what else uses the device."
    )
