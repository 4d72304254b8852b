"""A token map: the ids that a reduced head keeps."""

import reprlib
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np

from specjax.checkpoint import files
from specjax.checkpoint.formats.safetensors_file import open_safetensors
from specjax.checkpoint.formats.torch_file import read_torch_value
from specjax.errors import ConfigError
from specjax.paths import expand

type TokenMap = str | Path | Sequence[int] | np.ndarray | jax.Array


def read_token_map(source: TokenMap) -> list[int]:
    """The distinct ids, in rising order. A file holds one list or one tensor, as FR-Spec's and SGLang's do."""
    if isinstance(source, str | Path):
        name, ids = f"The token map {source}", _read(expand(source))
    else:
        name, ids = "The token map", source
    ids = ids.tolist() if isinstance(ids, np.ndarray | jax.Array) else ids
    if not isinstance(ids, list | tuple | range) or not ids:
        raise ConfigError(f"{name} must be a list of one or more token ids, not {reprlib.repr(ids)}")
    for token in ids:
        if isinstance(token, bool) or not isinstance(token, int | np.integer) or token < 0:
            raise ConfigError(f"{name} holds {reprlib.repr(token)}, and a token id is an integer of at least 0")
    # FR-Spec appends the EOS to a list that may hold it already.
    return sorted({int(token) for token in ids})


def _read(path: Path) -> object:
    suffix = path.suffix.lower()
    if suffix not in (".json", ".pt", ".safetensors") or not path.is_file():
        raise ConfigError(f"A token map is a .json, .pt or .safetensors file, and there is no such file at {path}")
    files.refuse_impostor(path)
    if suffix == ".pt":
        return read_torch_value(path)
    if suffix == ".json":
        return files.read_json_value(path)
    tensors = list(open_safetensors(path).values())
    if len(tensors) != 1:
        raise ConfigError(f"The token map {path} must hold one tensor, not {len(tensors)}")
    return tensors[0].read()
