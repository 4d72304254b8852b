"""The state of recurrent layers. A tree reads it and never writes it; the accepted path is then replayed into it."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.cache.spec import RecurrentSpec
from specjax.kernels.scan import Steps, Updates, of_tokens, replay, scan_chain, scan_tree
from specjax.pytree import Struct

type Index = Int[Array, ""] | int  # of a layer among the recurrent ones


class StatePool(Struct):
    """A slot holds a running row's state, or a snapshot for the prefix cache."""

    states: Float[Array, "layers slots H K V"]
    inputs: Float[Array, "layers slots W-1 C"]  # the last that the convolution took, oldest first

    @classmethod
    def create(cls, spec: RecurrentSpec, layers: int, slots: int) -> Self:
        states = jnp.zeros((layers, slots, spec.heads, spec.key_dim, spec.value_dim), jnp.float32)
        return cls(states, jnp.zeros((layers, slots, spec.kernel_size - 1, spec.channels), spec.dtype))

    @property
    def slots(self) -> int:
        return self.states.shape[1]

    def copy(self, source: Int[Array, ""], destination: Int[Array, ""]) -> Self:
        return jax.tree.map(lambda array: array.at[:, destination].set(array[:, source]), self)


class _Record(Struct):
    """What the nodes of a tree would do to each layer. Every array has the layers as a first axis."""

    inputs: Float[Array, "layers B Q C"]
    updates: Updates

    @classmethod
    def create(cls, spec: RecurrentSpec, layers: int, batch: int, size: int) -> Self:
        def zeros(*shape: int) -> Array:
            return jnp.zeros((layers, batch, size, *shape), jnp.float32)

        updates = Updates(zeros(spec.key_heads, spec.key_dim), zeros(spec.heads, spec.value_dim), zeros(spec.heads))
        return cls(zeros(spec.channels).astype(spec.dtype), updates)


class RecurrentPass(Struct):
    """The recurrent layers' part in one forward pass. A row with nothing cached starts from zeros."""

    pool: StatePool
    slots: Int[Array, " B"]
    prefix: Int[Array, " B"]
    live: Int[Array, " B"]
    lineage: Int[Array, "B Q depth+1"] | None = None  # None for a chain
    record: _Record | None = None  # None if the live tokens are certain, and go into the state at once

    def tentative(self, spec: RecurrentSpec, size: int, lineage: Int[Array, "B Q depth+1"] | None) -> Self:
        """For tokens that count only once they are committed."""
        record = _Record.create(spec, len(self.pool.states), len(self.slots), size)
        return self.replace(lineage=lineage, record=record)

    def with_earlier(self, index: Index, inputs: Float[Array, "B Q C"]) -> tuple[Float[Array, "B Q W C"], Self]:
        saved = self._read(self.pool.inputs, index)
        windows = _windows(saved, inputs, self.lineage)
        if self.record is not None:
            record = self.record.replace(inputs=self.record.inputs.at[index].set(inputs))
            return windows, self.replace(record=record)
        kept = self._write(self.pool.inputs, index, _latest(saved, inputs, self.live), self.live)
        return windows, self.replace(pool=self.pool.replace(inputs=kept))

    def scan(self, index: Index, steps: Steps) -> tuple[Float[Array, "B Q H V"], Self]:
        state = self._read(self.pool.states, index)
        if self.lineage is None:
            outputs, updates, state = scan_chain(state, steps, self.live)
        else:
            outputs, updates = scan_tree(state, steps, self.lineage)
        if self.record is not None:
            updates = jax.tree.map(lambda layers, own: layers.at[index].set(own), self.record.updates, updates)
            return outputs, self.replace(record=self.record.replace(updates=updates))
        states = self._write(self.pool.states, index, state, self.live)
        return outputs, self.replace(pool=self.pool.replace(states=states))

    def commit(self, nodes: Int[Array, "B depth+1"], count: Int[Array, " B"]) -> StatePool:
        """Take in the first `count` of these nodes, a layer at a time."""
        if self.record is None:
            return self.pool

        def one_layer(index: Index, pool: StatePool) -> StatePool:
            path = of_tokens(jax.tree.map(lambda layers: layers[index], self.record), nodes)
            state = replay(self._read(pool.states, index), path.updates, count)
            inputs = _latest(self._read(pool.inputs, index), path.inputs, count)
            write = functools.partial(self._write, index=index, count=count)
            return StatePool(write(pool.states, new=state), write(pool.inputs, new=inputs))

        return lax.fori_loop(0, len(self.pool.states), one_layer, self.pool)

    def _read(self, array: Float[Array, "layers slots ..."], index: Index) -> Float[Array, "B ..."]:
        own = array.at[index, self.slots].get(mode="clip")
        return jnp.where(self.prefix.reshape(-1, *[1] * (own.ndim - 1)) > 0, own, 0)

    def _write(self, array: Array, index: Index, new: Float[Array, "B ..."], count: Int[Array, " B"]) -> Array:
        """A row that pads a batch has another's slot, and no tokens."""
        return array.at[index, jnp.where(count > 0, self.slots, self.pool.slots)].set(new, mode="drop")


class FromZeros:
    """Makes a `RecurrentCache` of a cache through which whole sequences pass at once."""

    def with_earlier(self, inputs: Float[Array, "B Q C"], kernel_size: int) -> tuple[Float[Array, "B Q W C"], Self]:
        batch, _, channels = inputs.shape
        return _windows(jnp.zeros((batch, kernel_size - 1, channels), inputs.dtype), inputs, None), self

    def scan(self, steps: Steps) -> tuple[Float[Array, "B Q H V"], Self]:
        batch, length, heads, value_dim = steps.values.shape
        state = jnp.zeros((batch, heads, steps.keys.shape[-1], value_dim), jnp.float32)
        # A gradient needs the state at every token, which is too much to keep for all layers at once.
        return jax.checkpoint(scan_chain)(state, steps, jnp.full(batch, length))[0], self


def _windows(
    saved: Float[Array, "B W-1 C"], inputs: Float[Array, "B Q C"], lineage: Int[Array, "B Q depth+1"] | None
) -> Float[Array, "B Q W C"]:
    known = jnp.concatenate([saved, inputs], axis=1)
    before = saved.shape[1]
    if lineage is None:
        return jnp.stack([known[:, start : start + inputs.shape[1]] for start in range(before + 1)], axis=2)
    back = before - jnp.arange(before + 1)
    depths = jnp.sum(lineage != 0, axis=-1, keepdims=True)
    ancestors = lineage.at[..., back].get(mode="clip")
    return of_tokens(known, before + jnp.where(back <= depths, ancestors, depths - back))


def _latest(
    saved: Float[Array, "B W-1 C"], inputs: Float[Array, "B Q C"], count: Int[Array, " B"]
) -> Float[Array, "B W-1 C"]:
    return of_tokens(jnp.concatenate([saved, inputs], axis=1), count[:, None] + jnp.arange(saved.shape[1]))
