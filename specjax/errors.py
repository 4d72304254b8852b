"""Every mistake a user can make raises one of these, with the cause and what to change in its message."""

from collections.abc import Sequence
from typing import Any


class SpecjaxError(Exception):
    """Base of all the errors that specjax raises on purpose."""


class CheckpointError(SpecjaxError):
    """A checkpoint cannot be found, read, understood or written."""


class ConfigError(SpecjaxError, ValueError):
    """A setting is out of range, or does not fit the model or the device."""


class DrafterError(ConfigError):
    """A drafter does not fit its target, or cannot honour a setting."""


class RequestError(SpecjaxError, ValueError):
    """A prompt or its sampling parameters cannot be served."""


class GenerationError(SpecjaxError):
    """A request failed while it was running. `results` has those of the same call, with None for each that failed."""

    results: Sequence[Any] = ()


class TrainingError(SpecjaxError):
    """A training run cannot start, resume or go on."""
