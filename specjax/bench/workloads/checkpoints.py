"""Folders with random weights, for the commands that take only checkpoints."""

import dataclasses
import json
import math
import shutil
from pathlib import Path
from typing import Any

import jax
import numpy as np
import tokenizers
from flax import nnx

from specjax.checkpoint import files
from specjax.checkpoint.settings import Json
from specjax.checkpoint.transformers_import import transformers_class
from specjax.errors import ConfigError
from specjax.model.config import ModelConfig
from specjax.model.draft.eagle import abstract_head, published_config
from specjax.model.draft.export import export_eagle3
from specjax.model.loading.config import config_from_json
from specjax.model.loading.tensors import WEIGHTS, named_tensors
from specjax.model.registry import abstract_model, family_of
from specjax.pytree import size_of

_SCALE = 0.02
_DISTINCT_VALUES = 1_000_003  # a prime, so that no two rows of a matrix are equal
_DTYPE_NAMES = {"float32": "F32", "bfloat16": "BF16", "float16": "F16"}


def write_random_model(settings: Json, dtype: np.dtype, folder: Path, processor: Json | None = None) -> None:
    """`settings` is its config.json. Its tokenizer has the words w0, w1 and so on.

    With `processor`, its preprocessor_config.json, it has its encoder too.
    """
    config = config_from_json(settings)
    family = family_of(config.model_type)
    weight_map = family.weight_map
    abstract = abstract_model(config, dtype)
    folder.mkdir()
    if (needed := size_of(abstract)) > shutil.disk_usage(folder).free:
        raise ConfigError(f"The random weights need {needed / 1e9:.1f} GB in {folder}; point TMPDIR at a larger disk")
    names = weight_map.names(config.num_layers, weight_map.roots[0])
    tensors = named_tensors(_filled(abstract), names, transposed_experts=weight_map.transposed_experts)
    if processor is not None:
        [kind] = family.media_encoders
        tensors |= _encoder_tensors(kind, settings, processor, dtype)
        (folder / files.PREPROCESSOR_CONFIG).write_text(json.dumps(processor))
    _write_tensors(tensors, folder / WEIGHTS)
    more = {"architectures": family.architectures[:1], "dtype": dtype.name, "eos_token_id": None}
    (folder / files.CONFIG).write_text(json.dumps({**settings, **more}))
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({f"w{index}": index for index in range(config.vocab_size)}, "w0")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.save(str(folder / "tokenizer.json"))


def write_random_eagle3(target: ModelConfig, dtype: np.dtype, folder: Path) -> None:
    config = published_config(target, 3)
    taps = tuple(sorted(set(config.taps or ())))  # those of a shallow target are out of order, which no file may be
    export_eagle3(_filled(abstract_head(dataclasses.replace(config, taps=taps), dtype)), folder)


def _encoder_tensors(kind: Any, settings: Json, processor: Json, dtype: np.dtype) -> dict[str, np.ndarray]:
    preparing = transformers_class(kind.processor_class).from_dict(dict(processor))
    abstract = nnx.eval_shape(lambda: kind(settings, preparing, dtype, nnx.Rngs(0)))
    return named_tensors(_filled(abstract), abstract.names(()))


def _filled[M](abstract: M) -> M:
    """Its matrices are views of one array, so a model takes the memory of its largest."""
    leaves = jax.tree.leaves(abstract)
    largest = max(leaves, key=lambda leaf: math.prod(leaf.shape))
    values = _SCALE * np.random.default_rng(0).standard_normal(_DISTINCT_VALUES)
    shared = np.resize(values.astype(largest.dtype), math.prod(largest.shape))

    def fill(leaf: Any) -> np.ndarray:
        if leaf.dtype.kind == "i":
            return np.zeros(leaf.shape, leaf.dtype)
        if leaf.ndim < 2:
            return np.ones(leaf.shape, leaf.dtype)
        return shared[: math.prod(leaf.shape)].reshape(leaf.shape).astype(leaf.dtype, copy=False)

    return jax.tree.map(fill, abstract)


def _write_tensors(tensors: dict[str, np.ndarray], path: Path) -> None:
    """As safetensors. `save_model` would also hash these gigabytes, and wait until they are on the disk."""
    entries = {}
    end = 0
    for name, tensor in tensors.items():
        offsets = [end, end + tensor.nbytes]
        entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype.name], "shape": tensor.shape, "data_offsets": offsets}
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            file.write(tensor.view(np.uint8).data)
