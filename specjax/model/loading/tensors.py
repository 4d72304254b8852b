"""Between a network and its tensors under Hugging Face's names."""

import json
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from safetensors.numpy import save_file

from specjax.atomic import scratch_folder, write_atomically
from specjax.checkpoint import files
from specjax.checkpoint.integrity import TENSORS_KEY, tensors_checksum
from specjax.checkpoint.tensor import Tensor
from specjax.errors import ConfigError
from specjax.model.layers.linear import linears
from specjax.model.loading.experts import by_expert, expert_variables, for_each_expert, has_expert_axis, stacked_rows
from specjax.model.weight_map import Names

WEIGHTS = "model.safetensors"


def named_tensors(module: Any, names: Names, *, transposed_experts: bool = False) -> dict[str, np.ndarray]:
    """The reverse of `Layout.load`."""
    specs = {path: linear.spec for path, linear in linears(module)}
    experts = expert_variables(module)
    spelled = for_each_expert(module, names)
    tensors: dict[str, np.ndarray] = {}
    for path, variable in _variables(module).items():
        pieces = [np.asarray(variable.get_value())]
        if "*" in names[path][0]:
            pieces = np.split(pieces[0], experts[path].experts)
        elif path in experts:
            pieces = [by_expert(pieces[0], experts[path].experts, transposed=transposed_experts)]
        if len(names[path]) > 1:
            sizes = [part.size for part in specs[path.rpartition(".")[0]].parts]
            pieces = [part for piece in pieces for part in np.split(piece, np.cumsum(sizes[:-1]))]
        tensors |= dict(zip(spelled[path], map(np.ascontiguousarray, pieces), strict=True))
    return tensors


def joined_tensors(
    module: Any, names: Names, tensors: Mapping[str, Any], spare: Collection[str], *, transposed_experts: bool = False
) -> dict[str, jax.Array]:
    """The value of each of a module's variables, by its path. Only the `spare` tensors may be left over."""
    names = for_each_expert(module, names)
    needed = {path: names[path] for path in _variables(module)}
    used = {name for parts in needed.values() for name in parts}
    for problem, found in (("lack", used - tensors.keys()), ("have no place for", tensors.keys() - used - {*spare})):
        if found:
            raise ConfigError(
                f"The new weights {problem} {min(found, key=str)!r:.80}, and {len(found) - 1} more like it"
            )
    experts = expert_variables(module)
    joined = {}
    for path, parts in needed.items():
        arrays = [_array(tensors[name]) for name in parts]
        if path in experts and has_expert_axis(path, experts[path], arrays[0].shape):
            arrays = [stacked_rows(array, transposed=transposed_experts) for array in arrays]
        if len({array.shape[1:] for array in arrays}) > 1:
            raise ConfigError(f"The new weights do not fit the model: {', '.join(parts):.300} differ in their inputs")
        joined[path] = arrays[0] if len(arrays) == 1 else jnp.concatenate(arrays)
    return joined


def write_folder(folder: Path, settings: Mapping[str, Any], tensors: dict[str, np.ndarray]) -> None:
    """The settings go last, so a folder that has them is whole."""
    stored = {name: Tensor(array.shape, array.dtype, array.__getitem__) for name, array in tensors.items()}
    with scratch_folder(folder) as scratch:
        save_file(tensors, scratch / WEIGHTS, metadata={"format": "pt", TENSORS_KEY: tensors_checksum(stored)})
        with (scratch / WEIGHTS).open("rb") as file:
            os.fsync(file.fileno())
        (scratch / WEIGHTS).replace(folder / WEIGHTS)
    write_atomically(folder / files.CONFIG, json.dumps({**settings, files.FORMAT_KEY: files.FORMAT}, indent=2).encode())


def _variables(module: Any) -> dict[str, Any]:
    return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(nnx.state(module))}


def _array(tensor: Any) -> jax.Array:
    """A trainer goes on writing to its own memory, so that is copied. NumPy has no bfloat16 for torch to give."""
    if isinstance(tensor, jax.Array):
        return tensor
    return jnp.array(jnp.from_dlpack(tensor.detach().contiguous()) if hasattr(tensor, "detach") else tensor)
