"""Run prompts through the target and the drafter, a chunk at a time."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decode.drafting.drafter import Chunk
from specjax.decode.rows import Status
from specjax.decode.state import Speculator, State


@jax.named_scope("prefill")
def prefill_chunk(speculator: Speculator, state: State, width: int, until: Int[Array, " B"] | None = None) -> State:
    """Cache up to `width` more tokens of each prefilling row, and set it running once only the newest is left.

    The newest token is the root of the first round, so the first token is sampled and drafted like any other.
    No row is cached past `until`. A chunk must not end within a block that attends both ways.
    """
    start = state.rows.cached
    count = jnp.clip(state.rows.lengths - 1 - start, 0, width)
    if until is not None:
        count = jnp.clip(until - start, 0, count)
    state = state.reserve(state.rows.status == Status.PREFILLING, count + 1)
    active = state.rows.status == Status.PREFILLING

    tokens = state.rows.window(start, width + 1)
    positions = start[:, None] + jnp.arange(width)
    media = state.rows.media
    ahead = None
    if media is not None and media.both_ways:
        ahead = jnp.where(jnp.arange(width) < count[:, None], media.ahead(positions), 0)
    live = jnp.where(active, count, 0)
    cache = state.cache.extend(speculator.backend, prefix=start, live=live, mask=width, ahead=ahead)
    _, taps, cache = speculator.target(tokens[:, :-1], positions, cache, speculator.taps)
    if speculator.observer:
        speculator.observer.prefill(speculator.target, speculator.backend, tokens[:, :-1], positions, live, taps)
    rows = state.rows.replace(cached=jnp.where(active, start + count, start))
    state = state.after(cache).replace(rows=rows.mark(active & (rows.cached == rows.lengths - 1), Status.RUNNING))

    chunk = Chunk(start, count, tokens, taps[:, :, : len(speculator.drafter.taps)])
    return state.hand_over(
        speculator.drafter.prefill(state.context(speculator, active), state.memory, chunk), active, chunk
    )
