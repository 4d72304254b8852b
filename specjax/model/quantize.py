"""Networks whose matrices are quantized to 8 or 4 bits."""

import dataclasses
from collections.abc import Iterable
from typing import Any, cast

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.errors import ConfigError
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import stored
from specjax.kernels.matmul.quantized import QuantizedMatrix, Scheme
from specjax.kernels.matmul.rounding import SCHEMES, group_count, pack, scheme_named
from specjax.model.adapters.reduced_head import ReducedHead
from specjax.model.layers.linear import Embedding, Linear, LinearSpec, linears, output_head, replace_linear
from specjax.model.layers.norm import RMSNorm
from specjax.model.parallel.mesh import AXIS
from specjax.model.target import Target
from specjax.pytree import rebuilt

type Bias = Float[Array, " N"] | Float[np.ndarray, " N"] | None


class QuantizedLinear(Linear):
    """Its `weight` holds a `QuantizedMatrix`, and is no `Param`, so that no optimiser touches it."""

    def __init__(self, spec: LinearSpec, matrix: QuantizedMatrix, bias: Bias = None) -> None:
        self.spec = spec
        self.weight = nnx.Variable(matrix)  # type: ignore[assignment]
        self.bias = None if bias is None else nnx.Param(cast(Array, bias))


class ReorderedLinear(QuantizedLinear):
    """Column k of its matrix belongs to the input `order[k]`: GPTQ's act-order groups inputs that lie apart.

    Split by row, a device has whole groups, and so needs inputs that other devices have computed.
    """

    def __init__(
        self, spec: LinearSpec, matrix: QuantizedMatrix, bias: Bias, order: Int[Array | np.ndarray, " K"]
    ) -> None:
        super().__init__(spec, matrix, bias)
        self.order = nnx.Variable(order)

    def __call__(
        self, x: Float[Array, "... K"], backend: Backend, *, norm: RMSNorm | None = None, **options: Any
    ) -> Float[Array, "... M"]:
        normed = x if norm is None else norm(x)
        if self.spec.split == "row" and self.spec.devices > 1:
            normed = jax.lax.all_gather(normed, AXIS, axis=normed.ndim - 1, tiled=True)
        return super().__call__(normed.at[..., self.order[...]].get(mode="clip"), backend, **options)


class QuantizedEmbedding(QuantizedLinear, Embedding):
    """Only the rows that are looked up are unpacked, into `dtype`."""

    def __init__(self, spec: LinearSpec, matrix: Any, dtype: DTypeLike) -> None:
        super().__init__(spec, matrix)
        self.dtype = np.dtype(dtype)

    def _rows(self, indices: Int[Array, "..."]) -> Float[Array, "... H"]:
        table = cast(QuantizedMatrix, self.matrix())
        return stored(table.take(indices.ravel()).dense(self.dtype)).reshape(*indices.shape, -1)


def with_quantized_embeddings[M](module: M) -> M:
    """A module whose embedding tables are int8, unless they are quantized already. A tied head stays tied."""
    copy = rebuilt(module)
    for path, table in linears(copy):
        if isinstance(table, Embedding) and not isinstance(table, QuantizedEmbedding):
            matrix = quantize_linear(table, "int8").matrix()
            replace_linear(copy, path, QuantizedEmbedding(table.spec, matrix, table.weight.dtype))
    return copy


def quantize[M](module: M, scheme: str) -> M:
    """A module with quantized matrices, which shares every other array with this one. It may be abstract.

    Each `Linear` says what it may become. Matrices that are quantized already are shared too, unless int4 is asked of
    8-bit ones.
    """
    chosen = scheme_named(scheme)
    found = quantization_of([linear for _, linear in linears(module) if not isinstance(linear, Embedding)])
    if found not in (None, chosen) and chosen != "int4":
        raise ConfigError(f"These weights are {found} already, and can only be made int4, not {chosen}")
    copy = rebuilt(module)
    is_tied = isinstance(copy, Target) and copy.head is None and not isinstance(copy.embedding, QuantizedEmbedding)
    if is_tied and not is_for_experts_only(copy, chosen):
        untie(cast(Target, copy))
    schemes = schemes_for(copy, chosen)
    for path, linear in linears(copy):
        if path in schemes:
            replace_linear(copy, path, quantize_linear(linear, schemes[path]))
    return copy


def quantize_linear(linear: Linear, scheme: Scheme) -> Linear:
    matrix = linear.matrix()
    if isinstance(matrix, QuantizedMatrix) and (scheme != "int4" or matrix.kind == "int4"):
        return linear
    groups = group_count(matrix.shape[1], scheme, by_token=linear.spec.split == "vocabulary")
    if isinstance(jax.tree.leaves(matrix)[0], jax.ShapeDtypeStruct):
        quantized = pack.eval_shape(matrix, scheme, groups)
    else:
        quantized = jax.block_until_ready(pack(matrix, scheme, groups))  # or many workspaces could be held at once
    if isinstance(linear, ReducedHead):
        return ReducedHead(linear.spec, quantized, linear.rows.get_value())
    bias = None if linear.bias is None else linear.bias.get_value()
    if isinstance(linear, ReorderedLinear):
        return ReorderedLinear(linear.spec, quantized, bias, linear.order.get_value())
    return QuantizedLinear(linear.spec, quantized, bias)


def schemes_for(module: object, scheme: Scheme) -> dict[str, Scheme]:
    """What the layers that are quantized in a model of that scheme become, by their paths."""
    specs = {path: linear.spec for path, linear in linears(module) if linear.spec.quantization != "never"}
    if is_for_experts_only(module, scheme):
        return {path: scheme for path, spec in specs.items() if spec.experts}
    return {path: scheme if spec.quantization == "any" else "int8" for path, spec in specs.items()}


def is_for_experts_only(module: object, scheme: Scheme) -> bool:
    """A mixture is published in MXFP4 with only its experts packed, and only their kernel reads it."""
    return scheme == "mxfp4" and any(linear.spec.experts for _, linear in linears(module))


def quantization_of(module: object) -> Scheme | None:
    leaves = jax.tree.leaves(module, is_leaf=is_quantized)
    return coarsest(leaf.kind for leaf in leaves if is_quantized(leaf))


def coarsest(schemes: Iterable[Scheme]) -> Scheme | None:
    """The scheme of a whole network, whose head may have a finer one."""
    return min(schemes, key=SCHEMES.index, default=None)


def is_quantized(leaf: object) -> bool:
    return isinstance(leaf, QuantizedMatrix)


def untie(model: Target) -> None:
    """Give a tied model a head over its embedding table, which can then be quantized while the table stays."""
    head = nnx.eval_shape(lambda: output_head(1, 1, model.dtype, nnx.Rngs(0)))
    head.spec = dataclasses.replace(model.embedding.spec, quantization=head.spec.quantization)
    head.weight = nnx.Param(model.embedding.weight.get_value())
    model.head = nnx.data(head)
