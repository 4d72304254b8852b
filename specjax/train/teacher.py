"""The frozen target's states for a batch."""

import dataclasses
import functools
import io
import shutil
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Lowered
from jaxtyping import Array, Float

from specjax.atomic import write_atomically
from specjax.model.llama import Llama
from specjax.train.attention import Causal
from specjax.train.batches import Batch
from specjax.train.data import digest

type States = Float[Array, "B T taps H"]


@dataclasses.dataclass(frozen=True)
class Teacher:
    target: Llama
    taps: tuple[int, ...]
    by_row: NamedSharding
    folder: Path | None  # where states are kept: a file for each batch and tap, so that other kinds can share them

    def __call__(self, batch: Batch) -> tuple[Batch, States]:
        """The batch and its states, each device with its own rows."""
        placed = jax.device_put(batch, self.by_row)
        if self.folder is None:
            return placed, jax.device_put(_states(self.target, placed.tokens, self.taps), self.by_row)
        paths = self._paths(batch)
        if all(path.exists() for path in paths):
            states = np.stack([np.load(path) for path in paths], axis=2).view(self.target.dtype)
        else:
            states = np.asarray(_states(self.target, placed.tokens, self.taps))
            for index, path in enumerate(paths):
                np.save(buffer := io.BytesIO(), states[:, :, index].view(np.uint8))  # .npy has no bfloat16
                write_atomically(path, buffer.getvalue())
        return placed, jax.device_put(states, self.by_row)

    def has_kept(self, batch: Batch) -> bool:
        return self.folder is not None and all(path.exists() for path in self._paths(batch))

    def lower(self, batch: Batch) -> Lowered:
        return _states.lower(self.target, batch.tokens, self.taps)

    def _paths(self, batch: Batch) -> list[Path]:
        name = digest([batch.tokens.shape, batch.tokens])
        return [self.folder / f"{name}.{tap}.npy" for tap in self.taps]

    def fits_on_disk(self, batches: Sequence[Batch]) -> bool:
        """Whether the states would take at most half of the free space."""
        assert self.folder is not None
        self.folder.mkdir(parents=True, exist_ok=True)
        each = len(self.taps) * self.target.config.hidden_size * self.target.dtype.itemsize
        return 2 * each * sum(batch.tokens.size for batch in batches) < shutil.disk_usage(self.folder).free


@functools.partial(jax.jit, static_argnames="taps")
def _states(target: Llama, tokens: Array, taps: tuple[int, ...]) -> States:
    return target(tokens, jnp.broadcast_to(jnp.arange(tokens.shape[1]), tokens.shape), Causal(), taps)[1]
