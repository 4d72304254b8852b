"""One matmul of a chain, as data."""

from jaxtyping import Array, Float, Shaped

from specjax.kernels.activations import Activation, PlainActivation
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.norm import CenteredNorm, Norm
from specjax.pytree import Struct, static

COUNTER_WORDS = 16_384  # of a chain's counters, and of the mailbox that can take their place


class Link(Struct):
    """It takes the result of the link before it. The steps around the sum are those of `matmul`."""

    weight: Weight
    norm: Norm | None = None
    bias: Float[Array, " N"] | None = None
    gate: Activation | None = static(default=None)
    residual: bool = static(default=False)  # it adds the residual stream, and its result is the stream from then on
    layer_norm: CenteredNorm | None = None  # first of all, and rounded to 16 bits
    activation: PlainActivation | None = static(default=None)  # last of all, of the rounded result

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
