"""A recurrent layer's launches, and the commit's replay, which is one launch for all layers."""

from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.recurrent.scan import Updates
from specjax.kernels.recurrent.sm90 import step, tile
from specjax.kernels.recurrent.sm90.lines import either
from specjax.kernels.recurrent.sm90.norm import launch_norm
from specjax.kernels.recurrent.sm90.prepare import Record, prepare
from specjax.kernels.recurrent.sm90.scan import CHUNK, scan
from specjax.kernels.recurrent.sm90.steps import advanced
from specjax.kernels.recurrent.sm90.tile import COLUMNS, Tile
from specjax.kernels.recurrent.sm90.visits import visits
from specjax.kernels.recurrent.tokens import RowSlots, Tokens
from specjax.kernels.recurrent.xla import window_sources
from specjax.kernels.sm90 import COMPILER_PARAMS, Ref, store_anyhow

type States = Float[Array, "layers slots H K V"]
type Saved = Float[Array, "layers slots W C"]
type Outputs = Float[Array, "B Q H V"]


@lowered_once()
def advance(
    tokens: Tokens, states: States, saved: Saved, layer: Int[Array, ""], rows: RowSlots
) -> tuple[Outputs, States, Saved]:
    """The live tokens of a chain go into the state."""
    count = tokens.channels.whole.shape[1]
    padded = count if count <= CHUNK else count + -count % CHUNK
    states_ref, saved_ref = jax.new_ref(tile.in_tiles(states)), jax.new_ref(saved)
    if count == 1 and step.fits(tokens.spec):
        outputs = step.step(tokens, states_ref, saved_ref, layer[None], rows)
    else:
        prepared = prepare(tokens, saved_ref, layer[None], rows, None, None, padded)
        outputs = _normed(scan(tokens, prepared, states_ref, layer[None], rows, None, None)[:, :count], tokens)
    return outputs, jax.freeze(states_ref).reshape(states.shape), jax.freeze(saved_ref)


@lowered_once()
def verify(
    tokens: Tokens,
    states: States,
    saved: Saved,
    layer: Int[Array, ""],
    rows: RowSlots,
    lineage: Int[Array, "B Q depth+1"] | None,
    inputs: Float[Array, "layers B Q C"],
    updates: Updates,
) -> tuple[Outputs, tuple[Array, ...]]:
    """The state is only read. The second result has the record's inputs, keys, values and decays."""
    record = Record(*map(jax.new_ref, (inputs, updates.keys, updates.values, updates.decays)))
    sources = None if lineage is None else window_sources(lineage, tokens.spec.kernel_size).astype(jnp.int32)
    prepared = prepare(tokens, saved, layer[None], rows, sources, record, inputs.shape[2])
    order = None if lineage is None else visits(lineage)
    outputs = scan(tokens, prepared, tile.in_tiles(states), layer[None], rows, order, record)
    return _normed(outputs, tokens), tuple(map(jax.freeze, record))


@lowered_once()
def replay(states: States, updates: Updates, rows: RowSlots, nodes: Int[Array, "B depth+1"]) -> States:
    """Every layer takes in the updates of the first `rows.live` of these nodes."""
    layers, slots, heads, _, value_dim = states.shape
    group = heads // updates.keys.shape[3]
    states_ref = jax.new_ref(tile.in_tiles(states))

    def kernel(updates: Any, rows: Any, nodes: Ref) -> None:
        layer, row = lax.div(lax.axis_index("row"), len(nodes)), lax.rem(lax.axis_index("row"), len(nodes))
        head = lax.axis_index("head")
        columns = pl.ds(lax.axis_index("columns") * COLUMNS, COLUMNS)
        own = states_ref.at[layer, jnp.clip(rows.slots[row], 0, slots - 1), head, lax.axis_index("columns")]
        resumes, count = rows.prefix[row] > 0, rows.live[row]

        def take_in(level: Array, state: Tile) -> Tile:
            node = nodes[row, level]
            key = tile.load_key(updates.keys.at[layer, row, node, lax.div(head, group)])
            value = tile.load_value(updates.values.at[layer, row, node, head, columns])
            return advanced(state, updates.decays[layer, row, node, head], key, value)

        @pl.when(count > 0)
        def _() -> None:
            store_anyhow(own, lax.fori_loop(0, count, take_in, either(resumes, tile.load_tile(own), 0)))

    plgpu.kernel(
        kernel,
        out_type=(),
        grid=(layers * len(nodes), heads, value_dim // COLUMNS),
        grid_names=("row", "head", "columns"),
        kernel_name="recurrent_replay",
        compiler_params=COMPILER_PARAMS.replace(unsafe_no_auto_barriers=True),  # a thread writes only what it has read
    )(updates, rows, nodes)
    return jax.freeze(states_ref).reshape(states.shape)


def _normed(outputs: Outputs, tokens: Tokens) -> Outputs:
    return outputs if tokens.head_norm is None else launch_norm(outputs, tokens.head_norm)
