"""A short name for a target, from what its checkpoint stores. How specjax holds it in memory plays no part."""

import json
from collections.abc import Iterator

import numpy as np

from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.quantized.tensor import QuantizedTensor
from specjax.checkpoint.tensor import Tensor
from specjax.checksums import digest

_OF_THE_SAVING = ("_", "specjax", "transformers_version")  # how these keys of config.json start


def fingerprint(checkpoint: Checkpoint, dtype: str = "") -> str:
    """A row of every tensor tells a model from its fine-tunes."""
    parts: list[object] = [dtype, settings_of(checkpoint), checkpoint.generation_config.get("eos_token_id")]
    for name, tensor in sorted(checkpoint.tensors.items()):
        parts += [name, [int(size) for size in tensor.shape], *_last_rows(tensor)]
    return digest(parts)


def settings_of(checkpoint: Checkpoint) -> str:
    config = {key: value for key, value in checkpoint.config.items() if not key.startswith(_OF_THE_SAVING)}
    return json.dumps(config, sort_keys=True)


def last_row(tensor: Tensor) -> np.ndarray:
    """All of a vector."""
    if len(tensor.shape) < 2:
        return np.asarray(tensor.read())
    return tensor.read_rows(slice(tensor.shape[0] - 1, tensor.shape[0]))


def _last_rows(tensor: Tensor) -> Iterator[np.ndarray]:
    if isinstance(tensor, QuantizedTensor):
        yield from (np.asarray(array)[-1].copy() for array in tensor.read_codes().unpacked if array is not None)
    else:
        yield last_row(tensor)
