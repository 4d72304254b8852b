"""The target's states at unit size. Their channels differ in size a thousandfold."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States


class Scales(nnx.Variable):
    """Not a `Param`, so that no optimiser touches it."""


def unit_scales(batch: Batch, states: States) -> Float[Array, "taps H"]:
    """For every tap but the final state."""
    # The first slot is left out: models park their attention there, with states far larger than any other.
    squares = jnp.square(states[:, 1:, :-1].astype(jnp.float32))
    mean = squares.mean(axis=(0, 1), where=batch.taught[:, 1:, None, None])
    return jax.lax.rsqrt(mean + 0.01 * mean.mean(axis=-1, keepdims=True))
