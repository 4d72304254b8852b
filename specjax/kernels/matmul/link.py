"""One matmul of a chain, as data."""

from jaxtyping import Array, Float, Shaped

from specjax.kernels.activations import Activation
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.norm import Norm
from specjax.pytree import Struct, static


class Link(Struct):
    """It takes the result of the link before it. The steps around the sum are those of `matmul`."""

    weight: Weight
    norm: Norm | None = None
    bias: Float[Array, " N"] | None = None
    gate: Activation | None = static(default=None)
    residual: bool = static(default=False)  # it adds the residual stream, and its result is the stream from then on

    @property
    def stored(self) -> Shaped[Array, "N _"]:
        """Nearly all of the weight's bytes."""
        return self.weight.codes if isinstance(self.weight, QuantizedMatrix) else self.weight

    @property
    def halves(self) -> int:
        return 1 if self.gate is None else 2

    @property
    def inputs(self) -> int:
        return self.weight.shape[1]

    @property
    def outputs(self) -> int:
        return self.weight.shape[0] // self.halves
