"""Rotary position embeddings. Angles are computed from the positions, so there is no table to read past."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.paged_attention.heads import rotate
from specjax.pytree import Struct


@dataclasses.dataclass(frozen=True)
class LinearScaling:
    """Every frequency is slowed by `factor`."""

    factor: float

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class Llama3Scaling:
    """Frequencies that turn rarely within the original context are slowed, fast ones kept, and the rest blended."""

    factor: float
    low_freq_factor: float
    high_freq_factor: float
    original_max_positions: int

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        turns = frequencies * self.original_max_positions / (2 * np.pi)
        kept = np.clip((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor), 0, 1)
        return kept * frequencies + (1 - kept) * frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class YarnScaling:
    """Pairs that turn under `beta_slow` times within the original context are slowed, and over `beta_fast` kept.

    Between the two, the blend is linear in the pair's index.
    """

    factor: float
    original_max_positions: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    truncate: bool = True  # the blend starts and ends at whole indices

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        half = len(frequencies)
        low, high = (
            half * math.log(self.original_max_positions / (2 * math.pi * turns), theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        # The upper limit lies past the last pair, as it did when published models were trained.
        low, high = max(low, 0), min(high, 2 * half - 1)
        slowed = np.clip((np.arange(half) - low) / (high - low or 0.001), 0, 1)
        return (1 - slowed) * frequencies + slowed * frequencies / self.factor


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    theta: float = 10_000.0
    scaling: LinearScaling | Llama3Scaling | YarnScaling | None = None
    attention_factor: float = 1.0  # YaRN lengthens both queries and keys by this

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " half"]:
        plain = self.theta ** -(np.arange(0, head_dim, 2) / head_dim)
        return (self.scaling(plain, self.theta) if self.scaling else plain).astype(np.float32)


class Rotation(Struct):
    """The rotation for one forward pass, shared by its layers. It stays float32: bfloat16 cannot count past 256."""

    cos: Float[Array, "B Q 1 half"]
    sin: Float[Array, "B Q 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "B Q"], rope: RopeConfig, head_dim: int) -> Self:
        """For queries and keys that have not been rotated yet."""
        turn = cls.by(positions, rope, head_dim)
        return cls(rope.attention_factor * turn.cos, rope.attention_factor * turn.sin)

    @classmethod
    def by(cls, distances: Int[Array, "B Q"], rope: RopeConfig, head_dim: int) -> Self:
        """For moving keys to other positions. They have their attention factor already."""
        angles = distances[..., None, None].astype(jnp.float32) * rope.frequencies(head_dim)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def __call__(self, x: Float[Array, "B Q H D"]) -> Float[Array, "B Q H D"]:
        return rotate(x, self.cos, self.sin)
