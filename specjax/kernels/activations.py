"""The activations of an MLP, in forms that both XLA and Mosaic GPU lower."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

type Activation = Literal["silu", "gelu_tanh"]  # of a gate
type PlainActivation = Literal["gelu", "gelu_tanh", "relu"]


def activate(name: Activation | PlainActivation, x: Float[Array, "..."]) -> Float[Array, "..."]:
    if name == "silu":
        return jax.nn.silu(x)
    if name == "relu":
        return jnp.maximum(x, 0)
    if name == "gelu":
        return x * 0.5 * (1 + lax.erf(x * math.sqrt(0.5)))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its precision where a GPU's fast tanh is near -1.
    return x * jax.nn.sigmoid(x * math.sqrt(8 / math.pi) * (1 + 0.044715 * x * x))
