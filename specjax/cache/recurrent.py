"""The state of recurrent layers. A tree reads it and never writes it; the accepted path is then replayed into it."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cache.spec import Cache
from specjax.kernels.choice import Backend
from specjax.kernels.gather import take
from specjax.kernels.invariant import stored
from specjax.kernels.recurrent.choice import choose_scan
from specjax.kernels.recurrent.gated_norm import gated_norm
from specjax.kernels.recurrent.scan import Updates, of_tokens, replay, scan_chain, scan_tree
from specjax.kernels.recurrent.tokens import RecurrentSpec, RowSlots, Tokens
from specjax.kernels.recurrent.xla import prepare
from specjax.pytree import Struct, static

type Index = Int[Array, ""] | int  # of a layer among the recurrent ones


class StatePool(Struct):
    """A slot holds a running row's state, or a snapshot for the prefix cache."""

    states: Float[Array, "layers slots H K V"]  # the Hopper kernels keep a head's entries in an order of their own
    inputs: Float[Array, "layers slots W C"]  # the last that the convolution took, in a ring by their positions

    @classmethod
    def create(cls, spec: RecurrentSpec, layers: int, slots: int) -> Self:
        states = jnp.zeros((layers, slots, spec.heads, spec.key_dim, spec.value_dim), jnp.float32)
        return cls(states, jnp.zeros((layers, slots, spec.kernel_size, spec.channels), spec.dtype))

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
        def empty(*shape: int, dtype: DTypeLike = jnp.float32) -> Array:
            return lax.empty((layers, batch, size, *shape), dtype)

        updates = Updates(empty(spec.key_heads, spec.key_dim), empty(spec.heads, spec.value_dim), empty(spec.heads))
        return cls(empty(spec.channels, dtype=spec.dtype), updates)


class RecurrentPass(Struct):
    """The recurrent layers' part in one forward pass. A row with nothing cached starts from zeros."""

    pool: StatePool
    rows: RowSlots
    spec: RecurrentSpec = static()
    backend: Backend = static()
    lineage: Int[Array, "B Q depth+1"] | None = None  # None for a chain
    record: _Record | None = None  # None if the live tokens are certain, and go into the state at once

    @property
    def has_kernels(self) -> bool:
        return choose_scan(self.backend, self.spec).backend == "mosaic"

    def tentative(self, size: int, lineage: Int[Array, "B Q depth+1"] | None) -> Self:
        """For tokens that count only once they are committed."""
        record = _Record.create(self.spec, len(self.pool.states), len(self.rows.slots), size)
        return self.replace(lineage=lineage, record=record)

    def recur(self, index: Index, tokens: Tokens) -> tuple[Float[Array, "B Q H V"], Self]:
        return self._in_kernels(index, tokens) if self.has_kernels else self._in_xla(index, tokens)

    def commit(self, nodes: Int[Array, "B depth+1"], count: Int[Array, " B"]) -> StatePool:
        """Take in the first `count` of these nodes."""
        if self.record is None:
            return self.pool
        updates = self.record.updates
        accepted = self.replace(rows=self.rows.replace(live=count))

        def replay_layer(index: Index, states: Array) -> Array:
            path = of_tokens(jax.tree.map(lambda layers: layers[index], updates), nodes)
            return accepted._write(states, index, replay(self._state(states, index), path, count))

        def layer_inputs(rings: Float[Array, "slots W C"], inputs: Float[Array, "B Q C"]) -> Array:
            return accepted._save(rings[None], 0, take(inputs, nodes))[0]

        if self.has_kernels:
            from specjax.kernels.recurrent.sm90 import layer as sm90_layer  # Pallas takes a second to import

            states = sm90_layer.replay(self.pool.states, updates, accepted.rows, nodes)
        else:
            states = lax.fori_loop(0, len(self.pool.states), replay_layer, self.pool.states)
        return StatePool(states, jax.vmap(layer_inputs)(self.pool.inputs, self.record.inputs))

    def _in_kernels(self, index: Index, tokens: Tokens) -> tuple[Float[Array, "B Q H V"], Self]:
        from specjax.kernels.recurrent.sm90 import layer as sm90_layer

        # With the index opaque, all layers have the same kernels, which XLA then compiles once.
        operands = tokens, self.pool.states, self.pool.inputs, lax.optimization_barrier(jnp.int32(index)), self.rows
        if self.record is None:
            outputs, *pool = sm90_layer.advance(*operands)
            return outputs, self.replace(pool=StatePool(*pool))
        outputs, (inputs, *updates) = sm90_layer.verify(
            *operands, self.lineage, self.record.inputs, self.record.updates
        )
        return outputs, self.replace(record=_Record(inputs, Updates(*updates)))

    def _in_xla(self, index: Index, tokens: Tokens) -> tuple[Float[Array, "B Q H V"], Self]:
        state = self._state(self.pool.states, index)
        steps, skipped = prepare(tokens, self._earlier_inputs(index), self.lineage)
        if self.lineage is None:
            outputs, updates, state = scan_chain(state, steps, self.rows.live)
        else:
            outputs, updates = scan_tree(state, steps, self.lineage)
        outputs = outputs if skipped is None else outputs + skipped
        outputs = outputs if tokens.head_norm is None else gated_norm(outputs, tokens.head_norm, self.backend)

        inputs = stored(tokens.channels.first(self.spec.channels))
        if self.record is not None:
            record = jax.tree.map(lambda layers, own: layers.at[index].set(own), self.record, _Record(inputs, updates))
            return outputs, self.replace(record=record)
        kept = self._save(self.pool.inputs, index, inputs)
        return outputs, self.replace(pool=StatePool(self._write(self.pool.states, index, state), kept))

    def _state(self, states: Float[Array, "layers slots H K V"], index: Index) -> Float[Array, "B H K V"]:
        return jnp.where(self.rows.prefix[:, None, None, None] > 0, self._read(states, index), 0)

    def _earlier_inputs(self, index: Index) -> Float[Array, "B W-1 C"]:
        size = self.spec.kernel_size
        positions = self.rows.prefix[:, None] + jnp.arange(1 - size, 0)
        return jnp.where(positions[..., None] >= 0, take(self._read(self.pool.inputs, index), positions % size), 0)

    def _save(self, rings: Float[Array, "layers slots W C"], index: Index, inputs: Float[Array, "B Q C"]) -> Array:
        """Each place in a ring takes the latest of the live tokens that belong there."""
        size = self.spec.kernel_size
        last = self.rows.live[:, None] - 1
        tokens = last - (self.rows.prefix[:, None] + last - jnp.arange(size)) % size
        ring = jnp.where(tokens[..., None] >= 0, take(inputs, tokens), self._read(rings, index))
        return self._write(rings, index, ring)

    def _read(self, array: Float[Array, "layers slots ..."], index: Index) -> Float[Array, "B ..."]:
        return array.at[index, self.rows.slots].get(mode="clip")

    def _write(self, array: Float[Array, "layers slots ..."], index: Index, new: Float[Array, "B ..."]) -> Array:
        """A row that pads a batch has another's slot, and no tokens."""
        return array.at[index, jnp.where(self.rows.live > 0, self.rows.slots, self.pool.slots)].set(new, mode="drop")


class FromZeros:
    """Makes a `RecurrentCache` of a `Cache` through which whole sequences pass at once."""

    def recur[C: Cache](self: C, tokens: Tokens) -> tuple[Float[Array, "B Q H V"], C]:
        batch, length, _ = tokens.channels.whole.shape

        def outputs(tokens: Tokens) -> Float[Array, "B Q H V"]:
            rows = RowSlots(jnp.arange(batch), jnp.zeros(batch, int), jnp.full(batch, length))
            empty = RecurrentPass(StatePool.create(tokens.spec, 1, batch), rows, tokens.spec, self.backend)
            return empty.recur(0, tokens)[0]

        # A gradient needs the state at every token, which is too much to keep for all layers at once.
        return (jax.checkpoint(outputs) if self.backend != "mosaic" else outputs)(tokens), self
