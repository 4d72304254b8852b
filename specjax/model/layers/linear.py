"""Linear layers that describe themselves. Sharding, LoRA, export and quantization walk these descriptions."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.activations import Activation
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import stored
from specjax.kernels.matmul.fused import matmul, side_by_side
from specjax.kernels.matmul.link import Link
from specjax.kernels.matmul.quantized import Weight
from specjax.model.layers.norm import RMSNorm
from specjax.model.parallel.mesh import AXIS, EVERY_AXIS, sum_over_devices

# How devices share a layer: by its outputs, by its inputs, by its tokens, by whole experts, or not at all.
type Split = Literal["column", "row", "vocabulary", "expert", "replicated"]
# What it becomes in a quantized model: whatever was asked for, always int8, or nothing else.
type Quantization = Literal["any", "int8", "never"]

_INITIAL_SCALE = 0.02


@dataclasses.dataclass(frozen=True)
class Part:
    """Some neighbouring outputs of a fused layer, which are `count` units that must each stay on one device."""

    name: str  # of the units, in the plural, for messages
    count: int
    unit: int = 1
    shareable: bool = False  # whether several devices may hold the same unit, if they outnumber them

    @property
    def size(self) -> int:
        return self.count * self.unit


@dataclasses.dataclass(frozen=True)
class LinearSpec:
    inputs: int
    parts: tuple[Part, ...]
    split: Split
    quantization: Quantization
    gate: Activation | None  # the result is then `gate(first half) * second half`
    devices: int = 1  # above one, the sizes are those of one device's share
    experts: int = 0  # if any, the other sizes are one expert's, and the matrix has the rows of each in turn

    @property
    def outputs(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def rows(self) -> int:
        return self.outputs * (self.experts or 1)


class Float32Param(nnx.Param):
    """It stays in float32 whatever the model's dtype is."""


class Linear(nnx.Module):
    """The weight is `[out, in]`, as checkpoints store it and as a decode step reads it fastest."""

    def __init__(
        self,
        inputs: int,
        outputs: int | Sequence[Part],
        dtype: DTypeLike,
        rngs: nnx.Rngs,
        *,
        split: Split,
        bias: bool = False,
        gate: Activation | None = None,
        quantization: Quantization = "any",
        experts: int = 0,
    ) -> None:
        """One with `experts` is not called, but multiplied by `Experts`."""
        parts = (Part("outputs", outputs),) if isinstance(outputs, int) else tuple(outputs)
        self.spec = LinearSpec(inputs, parts, split, quantization, gate, experts=experts)
        self.weight = nnx.Param(_INITIAL_SCALE * jax.random.normal(rngs.params(), (self.spec.rows, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros(self.spec.rows, dtype)) if bias else None

    def matrix(self) -> Weight:
        return self.weight.get_value()

    def link(self, norm: RMSNorm | None = None, *, residual: bool = False) -> Link | None:
        """A call as data. None if a call does more than one matmul."""
        if type(self).__call__ is not Linear.__call__ or self.spec.devices > 1:
            return None
        bias = None if self.bias is None else self.bias[...]
        return Link(self.matrix(), None if norm is None else norm.for_kernel(), bias, self.spec.gate, residual)

    def __call__(
        self,
        x: Float[Array, "... K"],
        backend: Backend,
        *,
        norm: RMSNorm | None = None,
        residual: Float[Array, "... M"] | None = None,
        dtype: DTypeLike | None = None,
        shift: Float[Array, "... N"] | None = None,
    ) -> Float[Array, "... M"]:
        """`shift` is a further bias, for each token."""
        if self.bias is not None:
            shift = self.bias[...] if shift is None else shift + self.bias[...]
        summed = self.spec.split == "row" and self.spec.devices > 1
        if summed and residual is not None:
            residual = jnp.where(lax.axis_index(AXIS) == 0, residual, 0)  # the sum takes it once
        y = matmul(
            x,
            self.matrix(),
            backend,
            norm=None if norm is None else norm.for_kernel(),
            bias=shift,
            gate=self.spec.gate,
            residual=residual,
            dtype=dtype,
        )
        return sum_over_devices(y) if summed else y


def apply_each(
    layers: Sequence[Linear], x: Float[Array, "... K"], backend: Backend, norm: RMSNorm
) -> list[Float[Array, "... _"]]:
    """Layers that take the same input. Those that are no more than a matmul can share a launch."""

    def is_bare(layer: Linear) -> bool:
        return type(layer) is Linear and layer.bias is None and layer.spec.gate is None and layer.spec.split != "row"

    if not all(map(is_bare, layers)):
        return [layer(x, backend, norm=norm) for layer in layers]
    return side_by_side(x, [layer.matrix() for layer in layers], backend, norm.for_kernel())


def output_head(width: int, vocab_size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Linear:
    """An error in it goes straight into a logit, so it never has fewer than 8 bits."""
    return Linear(width, vocab_size, dtype, rngs, split="vocabulary", quantization="int8")


class Embedding(Linear):
    """One row per token. Called, it is an output head, which is all that tying the two takes."""

    def __init__(self, width: int, vocab_size: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(width, vocab_size, dtype, rngs, split="vocabulary", quantization="never")

    def lookup(self, tokens: Int[Array, "..."], scale: float = 1.0) -> Float[Array, "... H"]:
        if self.spec.devices == 1:
            rows = self._rows(tokens)
        else:
            own = tokens - self.spec.outputs * lax.axis_index(EVERY_AXIS)
            held = (own >= 0) & (own < self.spec.outputs)
            rows = lax.psum(jnp.where(held[..., None], self._rows(own), 0), EVERY_AXIS)
        return rows if scale == 1 else stored(rows * scale)

    def _rows(self, indices: Int[Array, "..."]) -> Float[Array, "... H"]:
        return self.weight[...].at[indices].get(mode="clip")


def linears(module: Any) -> Iterator[tuple[str, Linear]]:
    """Each `Linear` with its dotted path. They may be replaced meanwhile."""
    for path, child in list(nnx.iter_modules(module)):
        if isinstance(child, Linear):
            yield ".".join(map(str, path)), child


def replace_linear(module: Any, path: str, linear: Linear) -> None:
    *parents, name = path.split(".")
    parent = module
    for key in parents:
        parent = parent[int(key)] if key.isdigit() else getattr(parent, key)
    if name.isdigit():
        parent[int(name)] = linear
    else:
        setattr(parent, name, linear)
