"""The gates of an MLP, in forms that both XLA and Mosaic GPU lower."""

import math
from typing import Literal

import jax
from jaxtyping import Array, Float

type Activation = Literal["silu", "gelu_tanh"]


def activate(name: Activation, x: Float[Array, "..."]) -> Float[Array, "..."]:
    if name == "silu":
        return jax.nn.silu(x)
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision where a GPU's fast tanh is near -1.
    return x * jax.nn.sigmoid(x * math.sqrt(8 / math.pi) * (1 + 0.044715 * x * x))
