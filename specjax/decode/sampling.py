"""From logits to a token: temperature, top-k and top-p, then the argmax with the shared noise."""

from collections.abc import Callable
from typing import Self

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.decode import noise
from specjax.decode.select import floor_for
from specjax.pytree import Struct

_COLDEST = 1e-5  # below this a temperature means greedy, and dividing by it could overflow

type Logits = Float[Array, "B N V"]


class Sampling(Struct):
    """Each row's settings. They are arrays, so changing them never compiles."""

    temperature: Float[Array, " B"]
    top_k: Int[Array, " B"]  # off below 1
    top_p: Float[Array, " B"]  # off at 1
    seed: UInt32[Array, "B 2"]  # low word, high word
    sample: Int[Array, " B"]  # tells apart the samples of one seed

    @classmethod
    def create(
        cls,
        batch: int,
        *,
        temperature: ArrayLike = 0.0,
        top_k: ArrayLike = 0,
        top_p: ArrayLike = 1.0,
        seed: ArrayLike = 0,
        sample: ArrayLike = 0,
    ) -> Self:
        """Each setting is one value or one per row, and may be traced. Rows with the same seed draw the same noise."""

        def per_row(value: ArrayLike, dtype: DTypeLike) -> Array:
            return jnp.broadcast_to(jnp.asarray(value, dtype), (batch,))

        words = (seed, 0) if isinstance(seed, Array) else seed_words(seed)
        return cls(
            per_row(temperature, jnp.float32),
            per_row(top_k, jnp.int32),
            per_row(top_p, jnp.float32),
            jnp.stack([per_row(word, jnp.uint32) for word in words], axis=1),
            per_row(sample, jnp.int32),
        )

    @property
    def greedy(self) -> Bool[Array, " B"]:
        return self.temperature < _COLDEST

    def tempered(self, logits: Logits) -> Logits:
        return logits / jnp.where(self.greedy, 1, self.temperature)[:, None, None]

    def shaped(self, logits: Logits, wanted: Bool[Array, " B"]) -> Logits:
        """The distribution that the `wanted` rows sample from, with -inf for the tokens that are ruled out."""
        by_count, by_mass = (wanted & ~self.greedy & on for on in (self.top_k > 0, self.top_p < 1))

        def find_floor(logits: Logits) -> Float[Array, "B N"]:
            floor = _floor(by_count, self._top_k_floor, logits)
            return jnp.fmax(floor, _floor(by_mass, self._top_p_floor, _cut(logits, floor)))

        # Floors are raw logits, so comparing with them is exact however the division by the temperature is compiled.
        return self.tempered(_cut(logits, _floor(by_count | by_mass, find_floor, logits)))

    def noisy(self, logits: Logits, positions: Int[Array, "B N"], token_ids: Int[Array, " V"] | None = None) -> Logits:
        """Add the noise of the tokens at `positions`. `token_ids` are the target's ids, for a reduced vocabulary."""
        token_ids = jnp.arange(logits.shape[-1]) if token_ids is None else token_ids
        bits = noise.random_bits(self.seed, self.sample, positions, token_ids)
        return jnp.where(self.greedy[:, None, None], logits, logits + noise.gumbel(bits))

    def uniform(self, positions: Int[Array, "B N"], indices: Int[Array, " K"]) -> Float[Array, "B N K"]:
        return noise.uniform(noise.random_bits(self.seed, self.sample, positions, indices))

    def stream(self, number: int) -> Self:
        """The same settings with independent noise. Sample numbers stay far below these bits."""
        return self.replace(sample=self.sample ^ (number << 28))

    def _top_k_floor(self, logits: Logits) -> Float[Array, "B N"]:
        return floor_for(logits, jnp.ones_like(logits), self.top_k[:, None].astype(jnp.float32))

    def _top_p_floor(self, logits: Logits) -> Float[Array, "B N"]:
        odds = jnp.exp(self.tempered(logits - logits.max(axis=-1, keepdims=True)))
        return floor_for(logits, odds, self.top_p[:, None] * odds.sum(axis=-1))


def seed_words(seed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Split host integers into two words, since JAX would cut them to 32 bits."""
    wide = np.asarray(seed).astype(np.uint64)
    return wide.astype(np.uint32), (wide >> 32).astype(np.uint32)


def _floor(rows: Bool[Array, " B"], find: Callable[[Logits], Float[Array, "B N"]], logits: Logits) -> Array:
    """What `find` gives for the chosen rows, and -inf for the others. A batch with none skips the search."""

    def search(logits: Logits) -> Float[Array, "B N"]:
        # Without the barrier XLA:GPU takes a branch made only of sums for a cheap one, and runs it in every round.
        return lax.optimization_barrier(find(logits))

    floor = lax.cond(rows.any(), search, lambda x: jnp.full(x.shape[:2], -jnp.inf, x.dtype), logits)
    return jnp.where(rows[:, None], floor, -jnp.inf)


def _cut(logits: Logits, floor: Float[Array, "B N"]) -> Logits:
    return jnp.where(logits < floor[..., None], -jnp.inf, logits)
