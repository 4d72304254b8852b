"""Filling any NNX module from a checkpoint's tensors."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from flax import nnx

from specjax.errors import CheckpointError
from specjax.model.checkpoint.folder import Checkpoint
from specjax.model.checkpoint.progress import byte_progress
from specjax.model.checkpoint.tensor import FLOATS, Tensor

type Names = Mapping[str, tuple[str, ...]]

# Older releases of transformers saved these tables, which follow from the configuration.
_INERT = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_ALIGNMENT = 64


@dataclasses.dataclass(frozen=True)
class Layout[M: nnx.Module]:
    """Which tensors of a checkpoint make up each variable of a module.

    `abstract` comes from `nnx.eval_shape`, and decides shapes and dtypes. `names` maps a variable's dotted path to the
    tensors that are joined along their first axis to make it; paths that the module lacks are passed over. Every
    variable must be filled, and every tensor used unless its name starts with one of `ignore`.
    """

    checkpoint: Checkpoint
    abstract: M
    names: Names
    ignore: tuple[str, ...] = ()

    def check(self) -> None:
        """Raise if `load` would refuse the checkpoint. Only headers are read."""
        source, tensors = self.checkpoint.name, self.checkpoint.tensors
        variables = self._variables(nnx.state(self.abstract))
        needed = {name for path in variables for name in self.names[path]}
        if missing := needed - tensors.keys():
            raise CheckpointError(f"{source} lacks {_some(missing)}, which its config.json calls for")
        spare = {
            name for name in tensors.keys() - needed if not (name.startswith(self.ignore) or name.endswith(_INERT))
        }
        if spare:
            raise CheckpointError(f"{source} holds {_some(spare)}, for which its config.json has no place")
        for path, variable in variables.items():
            self._check_variable(self.names[path], variable.get_value())

    def load(self, *, progress: bool = False) -> M:
        """A new module on the default device. The host holds one variable at a time."""
        self.check()
        graph, state = nnx.split(nnx.clone(self.abstract))
        variables = self._variables(state)
        sizes = {path: sum(self.checkpoint.tensors[name].nbytes for name in self.names[path]) for path in variables}
        with byte_progress("Loading", sum(sizes.values()), show=progress) as advance:
            for path, variable in variables.items():
                variable.set_value(self._read(self.names[path], variable.shape, variable.dtype))
                advance(sizes[path])
        return nnx.merge(graph, state)

    @staticmethod
    def _variables(state: nnx.State) -> dict[str, nnx.Variable]:
        return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}

    def _check_variable(self, names: Sequence[str], wanted: jax.ShapeDtypeStruct) -> None:
        parts = [self.checkpoint.tensors[name] for name in names]
        if _joined_shape(parts) != wanted.shape:
            found = " + ".join(f"{name} {list(part.shape)}" for name, part in zip(names, parts, strict=True))
            raise CheckpointError(
                f"{self.checkpoint.name} has {found} where config.json calls for {list(wanted.shape)}"
            )
        for name, part in zip(names, parts, strict=True):
            if _kind(part.dtype) != _kind(wanted.dtype):
                raise CheckpointError(
                    f"{self.checkpoint.name} stores {name} as {part.dtype}, which cannot be loaded as {wanted.dtype}"
                )

    def _read(self, names: Sequence[str], shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
        joined = _aligned_empty(shape, dtype)
        ends = np.cumsum([self.checkpoint.tensors[name].shape[0] for name in names[:-1]])
        for name, part in zip(names, np.split(joined, ends) if ends.size else [joined], strict=True):
            tensor = self.checkpoint.tensors[name]
            for rows in tensor.blocks():
                part[rows] = stored = tensor.read_rows(rows)
                if _kind(dtype) == "integer" and not np.array_equal(part[rows], stored):
                    raise CheckpointError(f"{self.checkpoint.name} has values in {name} that do not fit {dtype}")
        return jax.device_put(joined, may_alias=True).block_until_ready()


def _aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """On a CPU, XLA adopts a buffer that is aligned, and copies one that is not."""
    buffer = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, buffer.data, offset=-buffer.ctypes.data % _ALIGNMENT)


def _joined_shape(parts: Sequence[Tensor]) -> tuple[int, ...] | None:
    if len(parts) == 1:
        return parts[0].shape
    if not all(part.shape and part.shape[1:] == parts[0].shape[1:] for part in parts):
        return None
    return (sum(part.shape[0] for part in parts), *parts[0].shape[1:])


def _kind(dtype: np.dtype) -> str:
    """A cast keeps a tensor's meaning only within a kind: 8-bit weights, for one, mean nothing without their scales."""
    return "float" if dtype in FLOATS else "integer" if dtype.kind in "iu" else dtype.name


def _some(names: set[str]) -> str:
    shown = ", ".join(map(repr, sorted(names)[:3]))
    return shown if len(names) <= 3 else f"{shown} and {len(names) - 3} more tensors"
