"""Loading a target for one device, within the share of its weights that may stay there."""

import logging
import os
from typing import Any

import jax

from specjax.engine.params.fields import is_number
from specjax.errors import ConfigError
from specjax.model.config import ModelConfig
from specjax.model.encoder_decoder import EncoderDecoderConfig
from specjax.model.loading.layout import Layout, on_default_device
from specjax.model.loading.memory import check_fits_in_memory, free_device_bytes, free_host_bytes
from specjax.model.streaming import Budget
from specjax.model.target import Target

_SHARE_FOR_WEIGHTS = 0.75  # of the free memory, in a suggestion. The rest is for the cache and the drafter
_PINNED_LIMIT, _PINNED_GIB = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", 64
_PINNED_SLACK = 1.1  # for the gaps that its allocator leaves

_log = logging.getLogger("specjax")


def check_share(share: float, config: ModelConfig, *, on_mesh: bool) -> None:
    if not is_number(share, 0, 1):
        raise ConfigError(f"gpu_weights_percent is a share from 0 to 1, not {share!r}")
    if share < 1 and on_mesh:
        raise ConfigError("gpu_weights_percent is for one device, and cannot go with tensor or pipeline parallelism")
    if share < 1 and isinstance(config, EncoderDecoderConfig):
        raise ConfigError("gpu_weights_percent cannot go with an encoder-decoder model")


def load_within(layout: Layout[Any], share: float, *, progress: bool) -> tuple[Target, Budget]:
    """No matrix that is to be streamed stays on the device, even while the others load."""
    layout.check()
    budget = Budget.of(layout.matrix_bytes(), layout.loaded_bytes(), share)
    check_budget(layout.checkpoint.name, budget)
    return layout.load(place=on_default_device if share == 1 else budget.place, progress=progress), budget


def check_budget(name: str, budget: Budget) -> None:
    free = free_device_bytes(jax.local_devices()[:1])
    if free is None:  # the device's memory is the host's
        check_fits_in_memory(name, budget.full)
        return
    share = budget.share_within(int(free * _SHARE_FOR_WEIGHTS))
    share = 0 if share is None and budget.least <= free else share
    advice = "" if share is None else f"stream some from the host with --gpu-weights-percent {share:g}, "
    check_fits_in_memory(name, budget.limit, advice=advice)
    if budget.on_host and budget.on_host > (room := free_host_bytes()):
        raise ConfigError(
            f"{name} needs {_gb(budget.on_host)} of the host's memory for its weights, and {_gb(room)} is free"
        )
    if budget.on_host > _PINNED_GIB * 2**30 and _PINNED_LIMIT not in os.environ:
        raise ConfigError(
            f"{name} streams {_gb(budget.on_host)}, and JAX pins at most {_PINNED_GIB} GiB of the host's memory. "
            f"Start again with {_PINNED_LIMIT}={round(_PINNED_SLACK * budget.on_host / 2**30)}."
        )


def log_budget(budget: Budget) -> None:
    _log.warning(
        "The device's budget for weights is %s, in a range of %s to %s. Each pass fetches %d of %d layers, or %s.",
        *map(_gb, (budget.limit, budget.least, budget.full)),
        len(budget.layers) - budget.resident,
        len(budget.layers),
        _gb(budget.on_host),
    )


def _gb(size: int) -> str:
    return f"{size / 1e9:.1f} GB"
