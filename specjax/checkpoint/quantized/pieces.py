"""The tensors that a published checkpoint keeps for one quantized matrix, checked as they are taken."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from specjax.checkpoint.quantized.tensor import Codes, QuantizedTensor
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import Scheme

WORDS = (np.dtype(np.int32),)
INDICES = (np.dtype(np.int32), np.dtype(np.int64))
BYTES = (np.dtype(np.uint8),)
SIGNED_BYTES = (np.dtype(np.int8),)
FLOAT8 = (np.dtype(jnp.float8_e4m3fn),)


@dataclasses.dataclass(frozen=True)
class Pieces:
    """The tensors of one layer. Each leaves the checkpoint as it is taken."""

    source: str
    tensors: dict[str, Tensor]
    prefix: str
    dtype: np.dtype

    def has(self, leaf: str) -> bool:
        return f"{self.prefix}.{leaf}" in self.tensors

    def peek(self, leaf: str) -> Tensor:
        name = f"{self.prefix}.{leaf}"
        if name not in self.tensors:
            raise CheckpointError(f"{self.source} lacks {name!r}, which its quantization_config calls for")
        return self.tensors[name]

    def take(self, leaf: str, dtypes: tuple[np.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """With no `shapes`, any matrix will do."""
        tensor = self.peek(leaf)
        fits = tensor.shape in shapes if shapes else len(tensor.shape) == 2 and all(tensor.shape)
        if tensor.dtype not in dtypes or not fits:
            raise self.misfit(leaf)
        return self.tensors.pop(f"{self.prefix}.{leaf}")

    def act_order(self, leaf: str, inputs: int, size: int) -> Int[np.ndarray, " K"] | None:
        """The order of inputs that brings each group together, or None if they are together already."""
        if not self.has(leaf):
            return None
        found = self.take(leaf, INDICES, (inputs,)).read()
        together = np.arange(inputs) // size
        if np.array_equal(found, together) or np.all(found == -1):  # compressed-tensors starts it as -1
            return None
        order = np.argsort(found, kind="stable").astype(np.int32)
        if not np.array_equal(found[order], together):
            raise self.error(leaf, f"does not put the inputs in groups of {size}")
        if self.prefix == "lm_head":  # its rows are also read apart from any matmul
            raise self.error(leaf, "is in act-order, which is not supported for the output head")
        return order

    def matrix(self, shape: tuple[int, ...], scheme: Scheme, groups: int, read: Callable[[], Codes]) -> QuantizedTensor:
        return QuantizedTensor(shape, self.dtype, scheme=scheme, groups=groups, read_codes=read)

    def misfit(self, leaf: str) -> CheckpointError:
        tensor = self.peek(leaf)
        return self.error(leaf, f"is {tensor.dtype}{list(tensor.shape)}, which does not fit its quantization_config")

    def error(self, leaf: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {self.prefix}.{leaf} {fault}")
