"""What requests bring to the model, in tables of a fixed size on the device: LoRA adapters and prompt vectors."""

import functools

import jax
import numpy as np
from jaxtyping import Array, Float, Int

from specjax.engine.executor.dispatch import Flat
from specjax.engine.scheduler.buffer_allocator import VECTOR_BLOCK
from specjax.errors import ConfigError
from specjax.model.adapters.lora import Adapters, Lora, fused_projections
from specjax.model.config import LlamaConfig
from specjax.model.families.llama import Llama
from specjax.model.loading.memory import free_host_bytes
from specjax.model.parallel.mesh import mesh_of, replicate, stack
from specjax.model.parallel.sharding import Split


class Extras:
    """A table of no size is left out of the programs, and costs nothing."""

    def __init__(
        self, target: Llama, config: LlamaConfig, *, max_loras: int, max_lora_rank: int, max_prompt_vectors: int
    ) -> None:
        self.max_loras, self.max_vectors, self._rank = max_loras, max_prompt_vectors, max_lora_rank
        self._mesh, self._dtype = mesh_of(target), target.dtype
        self._split = Split(config, self._mesh.size if self._mesh else 1)
        self._check_memory(config)
        self._adapters = self._vectors = None
        if max_loras:
            blank = jax.tree.map(lambda slot: np.repeat(slot, max_loras, axis=1), self._slot((), 0))
            self._adapters = stack(self._mesh, lambda _: blank)
            self.write_adapter(0, ())  # so that a later one compiles nothing
        if max_prompt_vectors:
            zeros = np.zeros((self.vector_rows, config.hidden_size), self._dtype)
            self._vectors = replicate(self._mesh, zeros)
            self.write_vectors(0, np.zeros((VECTOR_BLOCK, config.hidden_size), np.float32))

    @property
    def vector_rows(self) -> int:
        return self.max_vectors + -self.max_vectors % VECTOR_BLOCK

    def add_to(self, flat: Flat) -> Flat:
        return flat.replace(adapters=self._adapters, vectors=self._vectors)

    def write_adapter(self, slot: int, lora: Lora) -> None:
        self._adapters = _write_slot(self._adapters, stack(self._mesh, functools.partial(self._slot, lora)), slot)

    def write_vectors(self, start: int, block: Float[np.ndarray, "VECTOR_BLOCK H"]) -> None:
        self._vectors = _write_rows(self._vectors, block, start)

    def _check_memory(self, config: LlamaConfig) -> None:
        """The tables are built on the host, so this comes before they are."""
        fused = fused_projections(config).values()
        per_rank = config.num_layers * sum(len(f.outputs) * (f.inputs + sum(f.outputs.values())) for f in fused)
        tables = {
            f"max_loras={self.max_loras} at max_lora_rank={self._rank}": self.max_loras * self._rank * per_rank,
            f"max_prompt_vectors={self.max_vectors}": self.vector_rows * config.hidden_size,
        }
        for setting, size in tables.items():
            if size and (needed := size * self._dtype.itemsize) > (free := free_host_bytes()):
                raise ConfigError(f"{setting} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free on this machine")

    def _slot(self, lora: Lora, device: int) -> Adapters:
        return Adapters.of(lora, self._split, device, self._rank, self._dtype)


@functools.partial(jax.jit, donate_argnames="adapters")
def _write_slot(adapters: Adapters, one: Adapters, slot: Int[Array, ""]) -> Adapters:
    return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, slot, axis=1), adapters, one)


@functools.partial(jax.jit, donate_argnames="vectors")
def _write_rows(vectors: Float[Array, "N H"], block: Float[Array, "n H"], start: Int[Array, ""]) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(vectors, block.astype(vectors.dtype), start, axis=0)
