"""Which rows and columns of each matrix a device gets (Shoeybi et al., "Megatron-LM", 2019)."""

import dataclasses
import functools
import itertools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.adapters.reduced_head import ReducedHead
from specjax.model.layers.linear import Linear, LinearSpec, Part, linears, replace_linear
from specjax.model.parallel.mesh import AXIS, is_stacked, replicate, stack
from specjax.model.quantize import ReorderedLinear
from specjax.model.target import Target
from specjax.pytree import rebuilt

_ALL = slice(None)


def check_divides(model: Target, size: int, *, expert_parallel: bool = False) -> None:
    """The model may be abstract. With `expert_parallel` a device has some whole experts, and not a slice of each."""
    specs = [_as_split(linear.spec, expert_parallel) for _, linear in linears(model)]
    if expert_parallel and not any(spec.experts for spec in specs):
        raise ConfigError("enable_expert_parallel is for a mixture of experts, and this model has none")
    parts = _parts(specs)
    if not _divide(parts, size):
        counts = ", ".join(f"{part.count} {part.name}" for part in parts)
        sizes = ", ".join(str(each) for each in range(1, model.config.num_heads + 1) if _divide(parts, each))
        raise ConfigError(f"{counts} do not divide among {size} devices; tensor_parallel_size can be {sizes}")


def can_split(network: Any, size: int) -> bool:
    return _divide(_parts([linear.spec for _, linear in linears(network)]), size)


def devices_per_layer(network: Any) -> int:
    """How many devices share the heads of each of its layers."""
    return max((linear.spec.devices for _, linear in linears(network) if linear.spec.split == "column"), default=1)


def _parts(specs: list[LinearSpec]) -> list[Part]:
    columns = [part for spec in specs if spec.split == "column" for part in spec.parts]
    experts = [Part("experts", spec.experts) for spec in specs if spec.split == "expert"]
    return list(dict.fromkeys(columns + experts))


def _divide(parts: list[Part], size: int) -> bool:
    return all(part.count % size == 0 or (part.shareable and size % part.count == 0) for part in parts)


def device_share(spec: LinearSpec, size: int, index: int) -> tuple[Int[np.ndarray, " N"] | slice, slice]:
    """The rows and the columns of the matrix that device `index` has."""
    local = _local_spec(spec, size)
    match spec.split:
        case "column":
            starts = itertools.accumulate((part.size for part in spec.parts), initial=0)
            runs = [
                start + index * whole.count // size * whole.unit + np.arange(own.size)
                for start, whole, own in zip(starts, spec.parts, local.parts, strict=False)
            ]
            return (np.arange(0, spec.rows, spec.outputs)[:, None] + np.concatenate(runs)).ravel(), _ALL
        case "expert":
            return slice(index * local.rows, (index + 1) * local.rows), _ALL
        case "row":
            return _ALL, slice(index * local.inputs, (index + 1) * local.inputs)
        case "vocabulary":
            return np.minimum(index * local.outputs + np.arange(local.outputs), spec.outputs - 1), _ALL
        case "replicated":
            return _ALL, _ALL


def shard_linear(mesh: Mesh, linear: Linear, *, expert_parallel: bool = False) -> Linear:
    """Its arrays may be on the host, or abstract. A vocabulary is split over all stages, and the rest within each."""
    linear = rebuilt(linear)
    linear.spec = _as_split(linear.spec, expert_parallel)
    size = mesh.size if linear.spec.split == "vocabulary" else mesh.shape[AXIS]
    if size == 1:
        return stack(mesh, lambda _: linear)
    if isinstance(jax.tree.leaves(linear)[0], jax.ShapeDtypeStruct) or not mesh.local_devices:
        return stack(mesh, lambda index: jax.eval_shape(functools.partial(_cut, size, index % size), linear))
    return stack(mesh, lambda index: _cut(size, index % size, linear))


def shard[M](mesh: Mesh, model: M, *, expert_parallel: bool = False, vocabulary: bool = True) -> M:
    """A network of which every stage has all the layers, for running under `shard_map`."""
    model = rebuilt(model)
    for path, linear in linears(model):
        if not is_stacked(jax.tree.leaves(linear)[0]) and (vocabulary or linear.spec.split != "vocabulary"):
            replace_linear(model, path, shard_linear(mesh, linear, expert_parallel=expert_parallel))
    return replicate(mesh, model)


def _as_split(spec: LinearSpec, expert_parallel: bool) -> LinearSpec:
    return dataclasses.replace(spec, split="expert") if expert_parallel and spec.experts else spec


def _local_spec(spec: LinearSpec, size: int) -> LinearSpec:
    split = dataclasses.replace(spec, devices=size)
    match spec.split:
        case "column" | "vocabulary":
            return dataclasses.replace(split, parts=tuple(_local_part(part, size) for part in spec.parts))
        case "row":
            return dataclasses.replace(split, inputs=spec.inputs // size)
        case "expert" if spec.experts:
            return dataclasses.replace(split, experts=spec.experts // size)
        case "replicated":
            return split
    raise ConfigError(f"A Linear is split by column, by row, by vocabulary or is replicated, not {spec.split!r}")


def _local_part(part: Part, size: int) -> Part:
    return dataclasses.replace(part, count=-(-part.count // size))


def _cut(size: int, index: int, linear: Linear) -> Linear:
    rows, columns = device_share(linear.spec, size, index)
    share = rebuilt(linear)
    share.spec = _local_spec(linear.spec, size)
    matrix: Any = linear.matrix()
    quantized = isinstance(matrix, QuantizedMatrix)
    share.weight.set_value(_cut_quantized(matrix, rows, columns) if quantized else matrix[rows, columns])
    if share.bias is not None:
        bias = share.bias.get_value()[rows]
        share.bias.set_value(bias if columns == _ALL or index == 0 else 0 * bias)  # the sum takes it once
    if isinstance(share, ReorderedLinear):
        share.order.set_value(share.order.get_value()[columns])
    if isinstance(share, ReducedHead):
        share.keep_tokens_of(index, linear.spec.outputs)
    return share


def _cut_quantized(matrix: QuantizedMatrix, rows: Any, columns: slice) -> Any:
    """Groups are cut finer where a device's inputs begin inside one."""
    codes, scales, zeros = matrix.unpack()
    start, stop, _ = columns.indices(codes.shape[1])
    group = codes.shape[1] // scales.shape[1]
    groups = np.arange(start, stop, np.gcd(group, stop - start)) // group
    return QuantizedMatrix.of(
        codes[rows, columns], scales[rows][:, groups], None if zeros is None else zeros[rows][:, groups]
    )
