"""Rotary position embeddings. Angles are computed from the positions, so there is no table to read past."""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.paged_attention.heads import rotate
from specjax.pytree import Struct, static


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
class LongRopeScaling:
    """Each frequency is slowed by a factor of its own, from one list within the original context and another past it.

    Cached keys cannot change lists on the way, so the longest context that is allowed decides for every position.
    """

    short_factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_max_positions: int
    max_positions: int  # that the long list reaches
    is_long: bool = False

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return frequencies / np.array(self.long_factors if self.is_long else self.short_factors)


@dataclasses.dataclass(frozen=True)
class ProportionalScaling:
    """Only the fastest `share` of the pairs turn. Unlike partial RoPE, they keep a whole head's speeds and places."""

    share: float
    factor: float = 1.0

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        half = len(frequencies)
        return np.where(np.arange(half) < int(self.share * half), frequencies / self.factor, 0)


@dataclasses.dataclass(frozen=True)
class TwoPositionScaling:
    """Each half of the pairs has the speeds of a head of half the size, which GLM was trained with in float16."""

    def __call__(self, frequencies: np.ndarray, theta: float) -> np.ndarray:
        return np.tile(frequencies[::2].astype(np.float16), 2)


type Scaling = LinearScaling | Llama3Scaling | YarnScaling | LongRopeScaling | ProportionalScaling | TwoPositionScaling


@dataclasses.dataclass(frozen=True)
class RopeConfig:
    theta: float = 10_000.0
    scaling: Scaling | None = None
    attention_factor: float = 1.0  # the rotating part of both queries and keys is lengthened by this
    fraction: float = 1.0  # of a head's elements, the first, that rotate; 0 is no RoPE at all
    interleaved: bool = False  # neighbours are pairs, and not elements half of those apart

    def rotary_dim(self, head_dim: int) -> int:
        return int(head_dim * self.fraction)

    def frequencies(self, head_dim: int) -> Float[np.ndarray, " half"]:
        dim = self.rotary_dim(head_dim)
        if not dim:
            return np.zeros(0, np.float32)
        plain = self.theta ** -(np.arange(0, dim, 2) / dim)
        return (self.scaling(plain, self.theta) if self.scaling else plain).astype(np.float32)


class Rotation(Struct):
    """The rotation for one forward pass, shared by its layers. It stays float32: bfloat16 cannot count past 256."""

    cos: Float[Array, "B Q 1 half"]
    sin: Float[Array, "B Q 1 half"]
    interleaved: bool = static(default=False)

    @classmethod
    def at(cls, positions: Int[Array, "B Q *pairs"], rope: RopeConfig, head_dim: int) -> Self:
        """For queries and keys that have not been rotated yet. Each pair may have a position of its own."""
        turn = cls.by(positions, rope, head_dim)
        return cls(rope.attention_factor * turn.cos, rope.attention_factor * turn.sin, rope.interleaved)

    @classmethod
    def by(cls, distances: Int[Array, "B Q *pairs"], rope: RopeConfig, head_dim: int) -> Self:
        """For moving keys to other positions. They have their attention factor already."""
        by_pair = distances[:, :, None] if distances.ndim == 3 else distances[..., None, None]
        angles = by_pair.astype(jnp.float32) * rope.frequencies(head_dim)
        return cls(jnp.cos(angles), jnp.sin(angles))

    def in_halves(self, x: Float[Array, "... D"]) -> Float[Array, "... D"]:
        """The order in which the cache rotates a head. Scores do not change, as queries and keys both take it."""
        if not self.interleaved:
            return x
        end = 2 * self.cos.shape[-1]
        return jnp.concatenate([x[..., 0:end:2], x[..., 1:end:2], x[..., end:]], axis=-1)

    def __call__(self, x: Float[Array, "B Q H D"]) -> Float[Array, "B Q H D"]:
        return rotate(x, self.cos, self.sin)
