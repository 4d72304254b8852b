"""Networks whose matrices are packed in 8 or 4 bits."""

from collections.abc import Iterable, Iterator
from typing import Any, cast

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.errors import ConfigError
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.quantized import QuantizedMatrix, Scheme
from specjax.kernels.matmul.rounding import SCHEMES, pack, scheme_named
from specjax.model.adapters.reduced_head import ReducedHead
from specjax.model.families.llama import Llama
from specjax.model.layers.block import Embedding, Linear, RMSNorm
from specjax.pytree import rebuilt

type Bias = Float[Array, " N"] | Float[np.ndarray, " N"] | None

_HEADS = {"head", "outputs"}  # what the networks call their output heads


class QuantizedLinear(Linear):
    """Its `weight` holds a `QuantizedMatrix`, and is no `Param`, so that no optimiser touches it."""

    def __init__(self, packed: QuantizedMatrix, bias: Bias = None) -> None:
        self.weight = nnx.Variable(packed)  # type: ignore[assignment]
        self.bias = None if bias is None else nnx.Param(cast(Array, bias))

    def matrix(self) -> QuantizedMatrix:
        return cast(QuantizedMatrix, self.weight.get_value())


class ReorderedLinear(QuantizedLinear):
    """Column k of its matrix belongs to the input `order[k]`: GPTQ's act-order groups inputs that lie apart."""

    def __init__(self, packed: QuantizedMatrix, bias: Bias, order: Int[Array, " K"]) -> None:
        super().__init__(packed, bias)
        self.order = nnx.Variable(order)

    def __call__(
        self, x: Float[Array, "... K"], backend: Backend, *, norm: RMSNorm | None = None, **options: Any
    ) -> Float[Array, "... M"]:
        normed = x if norm is None else norm(x)
        return super().__call__(normed.at[..., self.order[...]].get(mode="clip"), backend, **options)


def quantize[M: nnx.Module](module: M, scheme: str) -> M:
    """A module with packed matrices, which shares every other array with this one. It may be abstract.

    Output heads get int8, and embedding tables stay as they are. Matrices that are packed already are shared too,
    unless int4 is asked of 8-bit ones.
    """
    chosen = scheme_named(scheme)
    if (found := quantization_of(module)) not in (None, chosen) and chosen != "int4":
        raise ConfigError(f"These weights are {found} already, and {chosen} would not make them smaller")
    copy = rebuilt(module)
    if isinstance(copy, Llama) and copy.head is None:
        untie(copy)
    for path, linear in linears(copy):
        if not isinstance(linear, Embedding):
            replace_linear(copy, path, quantize_linear(linear, scheme_at(path, chosen)))
    return copy


def quantize_linear(linear: Linear, scheme: Scheme) -> Linear:
    matrix = linear.weight.get_value()
    if isinstance(matrix, QuantizedMatrix) and (scheme != "int4" or matrix.kind == "int4"):
        return linear
    if isinstance(jax.tree.leaves(matrix)[0], jax.ShapeDtypeStruct):
        packed = pack.eval_shape(matrix, scheme)
    else:
        packed = jax.block_until_ready(pack(matrix, scheme))  # or the workspace of many could be held at once
    if isinstance(linear, ReducedHead):
        return ReducedHead(packed, linear.rows.get_value())
    bias = None if linear.bias is None else linear.bias.get_value()
    if isinstance(linear, ReorderedLinear):
        return ReorderedLinear(packed, bias, linear.order.get_value())
    return QuantizedLinear(packed, bias)


def scheme_at(path: str, scheme: Scheme) -> Scheme:
    """An error in an output head goes straight into a logit."""
    return "int8" if is_head(path) else scheme


def is_head(path: str) -> bool:
    return not _HEADS.isdisjoint(path.split("."))


def quantization_of(module: nnx.Module) -> Scheme | None:
    leaves = jax.tree.leaves(module, is_leaf=is_quantized)
    return coarsest(leaf.kind for leaf in leaves if is_quantized(leaf))


def coarsest(schemes: Iterable[Scheme]) -> Scheme | None:
    """The scheme of a whole network, whose head may have a finer one."""
    return min(schemes, key=SCHEMES.index, default=None)


def is_quantized(leaf: object) -> bool:
    return isinstance(leaf, QuantizedMatrix)


def untie(model: Llama) -> None:
    """Give a tied model a head over its embedding table, which can then be packed while the table stays."""
    head = nnx.eval_shape(lambda: Linear(1, 1, model.dtype, nnx.Rngs(0)))
    head.weight = nnx.Param(model.embedding.weight.get_value())
    model.head = nnx.data(head)


def linears(module: nnx.Module) -> Iterator[tuple[str, Linear]]:
    """Each `Linear` with its dotted path. They may be replaced meanwhile."""
    for path, child in list(nnx.iter_modules(module)):
        if isinstance(child, Linear):
            yield ".".join(map(str, path)), child


def replace_linear(module: nnx.Module, path: str, linear: Linear) -> None:
    *parents, name = path.split(".")
    parent: Any = module
    for key in parents:
        parent = parent[int(key)] if key.isdigit() else getattr(parent, key)
    if name.isdigit():
        parent[int(name)] = linear
    else:
        setattr(parent, name, linear)
