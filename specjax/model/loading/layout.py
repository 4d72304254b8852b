"""Filling any NNX module from a checkpoint's tensors."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import numpy as np
from flax import nnx

from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.progress import byte_progress
from specjax.checkpoint.quantized.tensor import QuantizedTensor, describe, read_joined, rounded
from specjax.checkpoint.tensor import FLOATS, Rows, Tensor
from specjax.errors import CheckpointError, ConfigError
from specjax.kernels.device import host_cores
from specjax.kernels.matmul.quantized import Scheme
from specjax.model.layers.linear import Embedding, Float32Param, Linear, linears, replace_linear
from specjax.model.loading.memory import check_fits_in_memory
from specjax.model.quantize import QuantizedEmbedding, QuantizedLinear, ReorderedLinear, coarsest, schemes_for
from specjax.model.weight_map import Names

# Given a layer's dotted path and the layer, with NumPy arrays unless they are quantized, it returns the layer to use.
type Place = Callable[[str, Linear], Linear]

# Older releases of transformers saved these tables, which follow from the configuration.
_INERT = ("rotary_emb.inv_freq", "rotary_emb.cos_cached", "rotary_emb.sin_cached")
_ALIGNMENT = 64
_MOST_READERS = 8


@dataclasses.dataclass(frozen=True)
class Layout[M: nnx.Module]:
    """Which tensors of a checkpoint make up each variable of a module.

    `abstract` comes from `nnx.eval_shape`, and decides shapes and dtypes. `names` maps a variable's dotted path to the
    tensors that are joined along their first axis to make it; paths that the module lacks are passed over. Every
    variable must be filled, and every tensor used unless its name starts with one of `ignore`. A `Linear` whose tensors
    are quantized is loaded as a `QuantizedLinear`.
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
        if spare := {name for name in tensors.keys() - needed if not self._is_inert(name)}:
            raise CheckpointError(f"{source} holds {_some(spare)}, for which its config.json has no place")
        matrices = {
            f"{path}.weight"
            for path, linear in linears(self.abstract)
            if linear.spec.quantization != "never" or isinstance(linear, Embedding)
        }
        for path, variable in variables.items():
            self._check_variable(self.names[path], variable.get_value())
            self._check_quantization(self.names[path], allowed=path in matrices)

    def quantized(self, scheme: Scheme) -> Self:
        """The layout with every matmul's tensors rounded as they are read, unless they are quantized already."""
        self.check()
        tensors = dict(self.checkpoint.tensors)
        schemes = schemes_for(self.abstract, scheme)
        names = {name: own for path, own in schemes.items() for name in self.names[f"{path}.weight"]}
        stored = coarsest(tensor.scheme for name in names if isinstance(tensor := tensors[name], QuantizedTensor))
        if stored not in (None, scheme):
            raise ConfigError(f"{self.checkpoint.name} is quantized as {stored} already, and cannot be made {scheme}")
        heads = [path for path, linear in linears(self.abstract) if linear.spec.split == "vocabulary"]
        by_token = {name for path in heads for name in self.names[f"{path}.weight"]}
        tensors |= {name: rounded(tensors[name], own, by_token=name in by_token) for name, own in names.items()}
        return dataclasses.replace(self, checkpoint=dataclasses.replace(self.checkpoint, tensors=tensors))

    def load(self, *, place: Place | None = None, progress: bool = False) -> M:
        """A new module on the default device, or where `place` puts its layers. The host holds one at a time."""
        self.check()
        if place is None:
            check_fits_in_memory(self.checkpoint.name, self.loaded_bytes())
        module = nnx.clone(self.abstract)
        variables = self._variables(nnx.state(module))
        sizes = {path: sum(self.checkpoint.tensors[name].nbytes for name in self.names[path]) for path in variables}
        with byte_progress("Loading", sum(sizes.values()), show=progress) as advance:
            for path, linear in linears(module):
                placed = jax.block_until_ready((place or on_default_device)(path, self._read_linear(path, linear)))
                replace_linear(module, path, placed)
                advance(sizes.pop(f"{path}.weight") + sizes.pop(f"{path}.bias", 0))
            for path, size in sizes.items():
                variables[path].set_value(jax.device_put(self._read(path, variables[path]), may_alias=True))
                advance(size)
        return module

    def loaded_bytes(self) -> int:
        """Of a layout that has passed `check`."""
        return sum(self._loaded_sizes.values())

    def matrix_bytes(self) -> dict[str, int]:
        """Of each `Linear` as it is loaded, by its path."""
        sizes = self._loaded_sizes
        return {path: sizes[f"{path}.weight"] + sizes.get(f"{path}.bias", 0) for path, _ in linears(self.abstract)}

    @functools.cached_property
    def _loaded_sizes(self) -> dict[str, int]:
        def size(tensor: Tensor, itemsize: int) -> int:
            return tensor.nbytes if isinstance(tensor, QuantizedTensor) else math.prod(tensor.shape) * itemsize

        return {
            path: sum(size(self.checkpoint.tensors[name], variable.dtype.itemsize) for name in self.names[path])
            for path, variable in self._variables(nnx.state(self.abstract)).items()
        }

    def float32_tensors(self) -> set[str]:
        """Those that are loaded in float32 whatever the module's dtype is."""
        paths = self._variables(nnx.state(self.abstract, Float32Param))
        return {name for path in paths for name in self.names[path]}

    def _is_inert(self, name: str) -> bool:
        tensors = self.checkpoint.tensors
        if name.endswith(".bias") and isinstance(tensors.get(name.removesuffix("bias") + "weight"), QuantizedTensor):
            return name.startswith(self.ignore) or not tensors[name].read().any()  # AutoGPTQ gave every layer one
        return name.startswith(self.ignore) or name.endswith(_INERT)

    @staticmethod
    def _variables(state: nnx.State) -> dict[str, nnx.Variable]:
        return {".".join(map(str, path)): variable for path, variable in nnx.to_flat_state(state)}

    def _check_variable(self, names: Sequence[str], wanted: jax.ShapeDtypeStruct) -> None:
        parts = [self.checkpoint.tensors[name] for name in names]
        if _joined_shape(parts) != wanted.shape:
            found = _listed({name: str(list(part.shape)) for name, part in zip(names, parts, strict=True)}, " + ")
            raise CheckpointError(
                f"{self.checkpoint.name} has {found} where config.json calls for {list(wanted.shape)}"
            )
        for name, part in zip(names, parts, strict=True):
            if _kind(part.dtype) != _kind(wanted.dtype):
                raise CheckpointError(
                    f"{self.checkpoint.name} stores {name} as {part.dtype}, which cannot be loaded as {wanted.dtype}"
                )

    def _check_quantization(self, names: Sequence[str], *, allowed: bool) -> None:
        source, parts = self.checkpoint.name, {name: self.checkpoint.tensors[name] for name in names}
        if not allowed and any(isinstance(part, QuantizedTensor) for part in parts.values()):
            raise CheckpointError(
                f"{source} has {names[0]} quantized, which only the matrix of a matmul or an embedding may be"
            )
        if len(set(map(describe, parts.values()))) > 1:
            found = _listed({name: describe(part) for name, part in parts.items()}, ", ")
            raise CheckpointError(f"{source} has {found}; they are one matmul here, and must be alike")

    def _read_linear(self, path: str, abstract: Linear) -> Linear:
        names = self.names[f"{path}.weight"]
        bias = None if abstract.bias is None else self._read(f"{path}.bias", abstract.bias)
        if parts := [part for name in names if isinstance(part := self.checkpoint.tensors[name], QuantizedTensor)]:
            label = f"the experts of {path}" if abstract.spec.experts else " and ".join(names)
            matrix, order = read_joined(parts, f"{label} in {self.checkpoint.name}")
            if order is None and isinstance(abstract, Embedding):
                return QuantizedEmbedding(abstract.spec, matrix, abstract.weight.dtype)
            if order is None:
                return QuantizedLinear(abstract.spec, matrix, bias)
            if abstract.spec.experts or isinstance(abstract, Embedding):
                raise CheckpointError(f"{self.checkpoint.name} has {label} in act-order (g_idx), which is unsupported")
            return ReorderedLinear(abstract.spec, matrix, bias, order)
        linear = nnx.clone(abstract)
        arrays = {"weight": self._read(f"{path}.weight", abstract.weight), "bias": bias}
        for name, variable in self._variables(nnx.state(linear)).items():
            variable.set_value(arrays[name])
        return linear

    def _read(self, path: str, like: nnx.Variable) -> np.ndarray:
        names, dtype = self.names[path], like.dtype
        joined = _aligned_empty(like.shape, dtype)
        ends = np.cumsum([self.checkpoint.tensors[name].shape[0] for name in names[:-1]])

        def fill(name: str, part: np.ndarray, rows: Rows) -> None:
            part[rows] = stored = self.checkpoint.tensors[name].read_rows(rows)
            if _kind(dtype) == "integer" and not np.array_equal(part[rows], stored):
                raise CheckpointError(f"{self.checkpoint.name} has values in {name} that do not fit {dtype}")

        parts = zip(names, np.split(joined, ends) if ends.size else [joined], strict=True)
        blocks = [(name, part, rows) for name, part in parts for rows in self.checkpoint.tensors[name].blocks()]
        with ThreadPoolExecutor(min(host_cores(), _MOST_READERS)) as readers:
            list(readers.map(lambda block: fill(*block), blocks))
        return joined


def on_default_device(path: str, linear: Linear) -> Linear:
    return jax.device_put(linear, may_alias=True)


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


def _listed(facts: dict[str, str], separator: str) -> str:
    """Of the hundreds of tensors that experts may have, the first few, and the first with each other fact."""
    firsts = {fact: name for name, fact in reversed(facts.items())}
    shown = [f"{name} {fact}" for nth, (name, fact) in enumerate(facts.items()) if nth < 4 or firsts[fact] == name]
    more = [f"{len(facts) - len(shown)} more"] if len(shown) < len(facts) else []
    return separator.join(shown + more)
