"""Between the two ways in which checkpoints keep experts, a tensor for each or one for all, and stacked rows."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from specjax.checkpoint.quantized.tensor import QuantizedTensor
from specjax.checkpoint.tensor import Rows, Tensor
from specjax.model.layers.linear import LinearSpec, linears
from specjax.model.weight_map import Names


def expert_variables(module: Any) -> dict[str, LinearSpec]:
    """The paths of the experts' weights and biases."""
    return {
        f"{path}.{leaf}": linear.spec
        for path, linear in linears(module)
        if linear.spec.experts
        for leaf in (("weight",) if linear.bias is None else ("weight", "bias"))
    }


def for_each_expert(module: Any, names: Names) -> dict[str, tuple[str, ...]]:
    """With each `*` spelled out."""
    spelled = dict(names)
    for path, spec in expert_variables(module).items():
        if "*" in names[path][0]:
            each = range(spec.experts)
            spelled[path] = tuple(name.replace("*", str(expert)) for expert in each for name in names[path])
    return spelled


def has_expert_axis(path: str, spec: LinearSpec, shape: tuple[int, ...]) -> bool:
    """A tensor without one is stacked already, as in a converted folder, or is left for a check of shapes to refuse."""
    return len(shape) == (3 if path.endswith(".weight") else 2) and shape[0] == spec.experts and all(shape)


def with_stacked_experts(
    module: Any, names: Names, tensors: Mapping[str, Tensor], *, transposed: bool
) -> dict[str, Tensor]:
    """A tensor that has an axis of experts is read as their stacked rows instead."""
    stacked = dict(tensors)
    for path, spec in expert_variables(module).items():
        name = names[path][0]
        tensor = tensors.get(name)
        if tensor and not isinstance(tensor, QuantizedTensor) and has_expert_axis(path, spec, tensor.shape):
            stacked[name] = _stacked_tensor(tensor, transposed=transposed)
    return stacked


def stacked_rows[A: (np.ndarray, jax.Array)](array: A, *, transposed: bool) -> A:
    array = array.swapaxes(1, 2) if transposed and array.ndim == 3 else array
    return array.reshape(-1, *array.shape[2:])


def by_expert(rows: np.ndarray, experts: int, *, transposed: bool) -> np.ndarray:
    """The reverse of `stacked_rows`."""
    apart = rows.reshape(experts, -1, *rows.shape[1:])
    return apart.swapaxes(1, 2) if transposed and apart.ndim == 3 else apart


@dataclasses.dataclass(frozen=True)
class _StackedTensor(Tensor):
    height: int  # the rows of one expert

    def blocks(self) -> list[Rows]:
        """Less than a whole expert cannot be read."""
        return [slice(start, start + self.height) for start in range(0, self.shape[0], self.height)]


def _stacked_tensor(tensor: Tensor, *, transposed: bool) -> Tensor:
    experts, *sizes = tensor.shape
    height, *rest = reversed(sizes) if transposed else sizes

    def read(rows: Rows) -> np.ndarray:
        start, stop = (rows.start, rows.stop) if isinstance(rows, slice) else (0, experts * height)
        first = start // height
        whole = stacked_rows(tensor.read_rows(slice(first, -(-stop // height))), transposed=transposed)
        return whole[start - first * height : stop - first * height]

    return _StackedTensor((experts * height, *rest), tensor.dtype, read, height)
