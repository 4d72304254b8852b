"""What requests bring to the model, in tables of a fixed size on the device: adapters, vectors, encoders' results."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from specjax.engine.executor.dispatch import Flat
from specjax.engine.scheduler.buffer_allocator import VECTOR_BLOCK
from specjax.errors import ConfigError
from specjax.model.adapters.lora import Adapters, Lora, adaptable_layers
from specjax.model.config import ModelConfig
from specjax.model.loading.memory import free_host_bytes
from specjax.model.parallel.mesh import AXIS, REPLICATED, STACKED, mesh_of, replicate, stack
from specjax.model.parallel.pipeline import stages_of
from specjax.model.target import Target
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.paged_attention.pool import Pool


class Extras:
    """A table of no size is left out of the programs, and costs nothing."""

    def __init__(
        self,
        target: Target,
        whole: Target,
        *,
        max_loras: int,
        max_lora_rank: int,
        max_prompt_vectors: int,
        encoder_pages: int = 0,
        feature_width: int = 0,
        readers: Sequence[Target] = (),
    ) -> None:
        """`whole` has the target's shapes before it was split.

        The encoders' pages are in a pool for each of the encoder-decoder `readers`, or else after the prompt vectors.
        """
        config = target.config
        self.max_loras = max_loras
        self.max_vectors = max_prompt_vectors
        self.encoder_pages = encoder_pages
        self._feature_rows = 0 if readers else encoder_pages and (encoder_pages + 1) * PAGE_SIZE
        self._width = max(feature_width, config.hidden_size)
        self._rank = max_lora_rank
        self._mesh = mesh_of(target)
        self._stages = stages_of(target)
        self._dtype = target.dtype
        self._layers = adaptable_layers(whole) if max_loras else {}
        self._check_memory(config)
        self.adapters = None
        self.vectors: Any = None
        self.source_pools = [self._source_pool(reader) for reader in readers]
        if max_loras:
            blank = jax.tree.map(lambda slot: np.repeat(slot, max_loras, axis=0), self._slot((), 0))
            self.adapters = stack(self._mesh, lambda _: blank)
            self.write_adapter(0, ())  # so that a later one compiles nothing
        if max_prompt_vectors or self._feature_rows:
            zeros = np.zeros((self.vector_rows + self._feature_rows, self._width), self._dtype)
            self.vectors = replicate(self._mesh, zeros)
        if max_prompt_vectors:
            self.write_vectors(0, np.zeros((VECTOR_BLOCK, config.hidden_size), np.float32))

    @property
    def vector_rows(self) -> int:
        return self.max_vectors + -self.max_vectors % VECTOR_BLOCK

    def add_to(self, flat: Flat) -> Flat:
        return flat.replace(adapters=self.adapters, vectors=self.vectors, source_pools=tuple(self.source_pools))

    def write_adapter(self, slot: int, lora: Lora) -> None:
        one = stack(self._mesh, functools.partial(self._slot, lora))
        self.adapters = _write_slot(self.adapters, one, slot, self._mesh)

    def write_vectors(self, start: int, block: Float[np.ndarray, "VECTOR_BLOCK H"]) -> None:
        self.vectors = _write_rows(self.vectors, block, start)

    def _source_pool(self, reader: Target) -> Pool:
        shapes = jax.eval_shape(lambda: reader.create_pool(self.encoder_pages + 1, PAGE_SIZE))
        return stack(self._mesh, lambda _: jax.tree.map(lambda each: np.zeros(each.shape, each.dtype), shapes))

    def _check_memory(self, config: ModelConfig) -> None:
        """The tables are built on the host, so this comes before they are."""
        per_slot = sum(each.rows(self._rank) * (each.spec.inputs + each.spec.outputs) for each in self._layers.values())
        tables = {
            f"max_loras={self.max_loras} at max_lora_rank={self._rank}": self.max_loras * per_slot,
            f"max_prompt_vectors={self.max_vectors}": self.vector_rows * config.hidden_size,
            f"encoder_cache_tokens={self.encoder_pages * PAGE_SIZE}": self._feature_rows * self._width,
        }
        for setting, size in tables.items():
            if size and (needed := size * self._dtype.itemsize) > (free := free_host_bytes()):
                raise ConfigError(f"{setting} needs {needed / 1e9:.1f} GB; {free / 1e9:.1f} GB is free on this machine")

    def _slot(self, lora: Lora, device: int) -> Adapters:
        devices = self._mesh.shape[AXIS] if self._mesh else 1
        stage, share = divmod(device, devices)
        return Adapters.of(lora, self._layers, self._rank, self._dtype, devices, share).of_stage(self._stages, stage)


@functools.partial(jax.jit, static_argnames="mesh", donate_argnames="adapters")
def _write_slot(adapters: Adapters, one: Adapters, slot: Int[Array, ""], mesh: Mesh | None) -> Adapters:
    def write(adapters: Adapters, one: Adapters, slot: Int[Array, ""]) -> Adapters:
        return jax.tree.map(lambda old, new: jax.lax.dynamic_update_slice_in_dim(old, new, slot, 0), adapters, one)

    if mesh is not None:
        write = jax.shard_map(
            write, mesh=mesh, in_specs=(STACKED, STACKED, REPLICATED), out_specs=STACKED, check_vma=False
        )
    return write(adapters, one, slot)


@functools.partial(jax.jit, donate_argnames="vectors")
def _write_rows(vectors: Float[Array, "N H"], block: Float[Array, "n H"], start: Int[Array, ""]) -> Array:
    return jax.lax.dynamic_update_slice_in_dim(vectors, block.astype(vectors.dtype), start, axis=0)
