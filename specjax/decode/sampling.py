"""From logits to a token: the temperature and the cut-offs, then the argmax with the shared noise."""

from typing import Self

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.decode import noise
from specjax.decode.cutoffs import Cutoffs, Logits
from specjax.decode.tree import take
from specjax.pytree import Struct

_COLDEST = 1e-5  # below this a temperature means greedy, and dividing by it could overflow


class Sampling(Struct):
    """Each row's settings. They are arrays, so changing them never compiles."""

    temperature: Float[Array, " B"]
    cutoffs: Cutoffs | None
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
        min_p: ArrayLike = 0.0,
        seed: ArrayLike = 0,
        sample: ArrayLike = 0,
    ) -> Self:
        """Each setting is one value or one per row, and may be traced. Rows with the same seed draw the same noise."""

        def per_row(value: ArrayLike, dtype: DTypeLike) -> Array:
            return jnp.broadcast_to(jnp.asarray(value, dtype), (batch,))

        words = (seed, 0) if isinstance(seed, Array) else seed_words(seed)
        return cls(
            per_row(temperature, jnp.float32),
            Cutoffs(per_row(top_k, jnp.int32), per_row(top_p, jnp.float32)[:, None], per_row(min_p, jnp.float32)),
            jnp.stack([per_row(word, jnp.uint32) for word in words], axis=1),
            per_row(sample, jnp.int32),
        )

    @property
    def greedy(self) -> Bool[Array, " B"]:
        return self.temperature < _COLDEST

    @property
    def cuts(self) -> Bool[Array, " B"]:
        return ~self.greedy & (self.cutoffs.on if self.cutoffs else False)

    def at(self, nodes: Int[Array, "B K"]) -> Self:
        """The settings of some of the nodes."""
        return self.replace(cutoffs=self.cutoffs and self.cutoffs.replace(top_p=take(self.cutoffs.top_p, nodes)))

    def tempered(self, logits: Logits) -> Logits:
        return logits / self._divisor[:, None, None]

    def shaped(self, logits: Logits, wanted: Bool[Array, " B"]) -> Logits:
        """The distribution that the `wanted` rows sample from, with -inf for the tokens that are ruled out."""
        return self.tempered(self.cutoffs.cut(logits, self._divisor, wanted & self.cuts) if self.cutoffs else logits)

    def choose(self, logits: Logits, positions: Int[Array, "B N"], wanted: Bool[Array, " B"]) -> Int[Array, "B N"]:
        """The argmax of `noisy(shaped(logits))`."""
        noisy = self.noisy(self.tempered(logits), positions)
        return (
            self.cutoffs.choose(logits, noisy, self._divisor, wanted & self.cuts) if self.cutoffs else noisy.argmax(-1)
        )

    def usual_reach(self) -> Float[Array, " B"] | None:
        return jnp.where(self.cuts, self.cutoffs.usual_reach(self._divisor), jnp.inf) if self.cutoffs else None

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

    @property
    def _divisor(self) -> Float[Array, " B"]:
        return jnp.where(self.greedy, 1, self.temperature)


def seed_words(seed: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Split host integers into two words, since JAX would cut them to 32 bits."""
    wide = np.asarray(seed).astype(np.uint64)
    return wide.astype(np.uint32), (wide >> 32).astype(np.uint32)
