"""From logits to a token: the temperature and the cut-offs, then the argmax with the shared noise."""

import numbers
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Float, Int, UInt32

from specjax.decode.sampling import noise
from specjax.decode.sampling.cutoffs import Cutoffs, Logits
from specjax.errors import RequestError
from specjax.kernels.gather import take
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
        """Each setting is one value or one per row, and may be traced.

        Rows with the same integer seed draw the same noise. One `jax.random` key gives each row a stream of its own.
        """

        def per_row(value: ArrayLike, dtype: DTypeLike) -> Array:
            array = jnp.asarray(value, dtype)
            if array.shape not in ((), (1,), (batch,)):
                raise RequestError(f"A sampling setting is one value or {batch}, one per row, not {list(array.shape)}")
            return array if array.shape == (batch,) else jnp.broadcast_to(array, (batch,))

        words = _key_words(seed, batch) if _is_key(seed, batch) else seed_words(seed)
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


def seed_words(seed: ArrayLike) -> tuple[ArrayLike, ArrayLike]:
    """The low and the high word of integer seeds. Those on the host are split there, since JAX would cut them."""
    given = seed if isinstance(seed, Array) else np.asarray(seed, object)
    if isinstance(given, Array) and jnp.issubdtype(given.dtype, jnp.integer):
        return given, (given >> 32 if given.dtype.itemsize == 8 else jnp.zeros_like(given))
    if isinstance(given, Array) or not all(isinstance(each, numbers.Integral) for each in given.flat):
        raise RequestError(f"seed must be integers or a jax.random key, not {seed!r:.60}")
    wide = np.array([int(each) % 2**64 for each in given.flat], np.uint64).reshape(given.shape)
    return wide.astype(np.uint32), (wide >> 32).astype(np.uint32)


def _is_key(seed: Any, batch: int) -> bool:
    """`jax.random.PRNGKey` makes a plain pair of uint32. Only on the host can such a pair be the seeds of two rows."""
    if not isinstance(seed, Array | np.ndarray):
        return False
    if jnp.issubdtype(seed.dtype, jax.dtypes.prng_key):
        return True
    is_pair = seed.dtype == jnp.uint32 and seed.shape[-1:] == (2,)
    return is_pair and (isinstance(seed, Array) or seed.shape != (batch,))


def _key_words(key: Any, batch: int) -> tuple[ArrayLike, ArrayLike]:
    keys = key if jnp.issubdtype(key.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    if keys.size == 1:
        keys = jax.vmap(jax.random.fold_in, in_axes=(None, 0))(keys.reshape(()), jnp.arange(batch))
    # A map, since under `vmap` some generators draw for all rows from the first row's key.
    words = jax.lax.map(lambda own: jax.random.bits(own, (2,), jnp.uint32), keys.reshape(-1))
    return words[:, 0], words[:, 1]
