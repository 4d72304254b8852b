"""Rotary position embeddings. Angles are computed from the positions, so there is no table to read past."""

import dataclasses
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.pytree import Struct


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Every frequency is slowed by `factor`."""

    factor: float

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        return frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Frequencies that turn rarely within the original context are slowed, fast ones kept, and the rest blended."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int

    def __call__(self, frequencies: np.ndarray) -> np.ndarray:
        turns = frequencies * self.original_max_positions / (2 * np.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    theta: float = 10_000.0
    scaling: LinearScaling | Llama3Scaling | None = None

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " half"]:
        plain = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        return (self.scaling(plain) if self.scaling else plain).astype(np.float32)


class Rotation(Struct):
    """The rotation for one forward pass, shared by its layers. It stays float32: bfloat16 cannot count past 256."""

    cos: Float[Array, "B Q 1 half"]
    sin: Float[Array, "B Q 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "B Q"], rope: RopeConfig, head_dim: int) -> Self:
        angles = positions[..., None, None].astype(jnp.float32) * rope.frequencies(head_dim)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: Float[Array, "B Q H D"]) -> Float[Array, "B Q H D"]:
        """Element i pairs with element i + D/2, as in Hugging Face checkpoints."""
        a, b = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin], axis=-1).astype(x.dtype)
