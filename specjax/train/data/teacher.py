"""The frozen target's states for a batch."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Traced
from jaxtyping import Array, Float

from specjax.cache.none import NoCache
from specjax.checksums import digest
from specjax.model.target import Target
from specjax.train.data.batches import Batch
from specjax.train.data.cache import Cache
from specjax.train.programs import COMPILER_OPTIONS

type States = Float[Array, "B T taps H"]


@dataclasses.dataclass(frozen=True)
class Teacher:
    target: Target
    taps: tuple[int, ...]
    by_row: NamedSharding
    cache: Cache | None  # it keeps a file for each batch and tap, so that other kinds can share them

    def __call__(self, batch: Batch) -> tuple[Batch, States]:
        """The batch and its states, each device with its own rows."""
        placed = jax.device_put(batch, self.by_row)
        if self.cache is None:
            return placed, jax.device_put(_states(self.target, placed.tokens, self.taps), self.by_row)
        name = _name_of(batch)
        shape = (*batch.tokens.shape, self.target.config.hidden_size)
        found = (self.cache.states(name, tap, shape, self.target.dtype) for tap in self.taps)
        kept = [each for each in found if each is not None]
        if len(kept) == len(self.taps):
            states = np.stack(kept, axis=2)
        else:
            states = np.asarray(_states(self.target, placed.tokens, self.taps))
            for index, tap in enumerate(self.taps):
                self.cache.keep_states(name, tap, states[:, :, index])
        return placed, jax.device_put(states, self.by_row)

    def has_kept(self, batch: Batch) -> bool:
        return self.cache is not None and all(self.cache.has_states(_name_of(batch), tap) for tap in self.taps)

    def trace(self, batch: Batch) -> Traced:
        return _states.trace(self.target, batch.tokens, self.taps)

    def fits_on_disk(self, batches: Sequence[Batch]) -> bool:
        """Whether the states would take at most half of the free space."""
        assert self.cache is not None
        each = len(self.taps) * self.target.config.hidden_size * self.target.dtype.itemsize
        return 2 * each * sum(batch.tokens.size for batch in batches) < self.cache.free_bytes()


def _name_of(batch: Batch) -> str:
    return digest([batch.tokens.shape, batch.tokens])


@functools.partial(jax.jit, static_argnames="taps", compiler_options=COMPILER_OPTIONS)
def _states(target: Target, tokens: Array, taps: tuple[int, ...]) -> States:
    return target(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), NoCache(), taps)[1]
