"""The target's logits at tokens that it has cached already, for prompt logprobs and raw logits.

This is a pass of its own, and writes no page. So it works alike after a cache hit, a preemption or any drafter.
A recurrent state cannot go back, so it is built again from the first token, in a slot of its own.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.cache.recurrent import StatePool
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import Speculator, State

_WIDTH = 128


def rescore(
    speculator: Speculator, state: State, start: Int[Array, " B"], width: int, top: int
) -> tuple[StatePool | None, tuple[Logits, Logprobs]]:
    """Entry i is for the token at `start + i + 1`. Entries past a row's last token mean nothing.

    The rows' recurrent states must be those at `start`, and the first result has them after the chunk.
    """
    rows = state.rows
    count = jnp.clip(rows.cached - start, 0, width)
    tokens = rows.window(start, width + 1)
    cache = state.cache.revisit(speculator.backend, prefix=start, live=count, width=width)
    final, _, cache = speculator.target(tokens[:, :-1], start[:, None] + jnp.arange(width), cache)
    logits = speculator.target.logits(final, speculator.backend)
    return cache.states, (logits, Logprobs.of(logits, tokens[:, 1:], top))


def rescore_all(speculator: Speculator, state: State, count: int, top: int) -> tuple[Logits, Logprobs]:
    """The first `count` entries, a chunk at a time. A caller that drops the logits never holds more than a chunk."""
    width, batch = max(min(count, _WIDTH), 1), len(state.rows.lengths)
    starts = jnp.arange(0, max(count, 1), width)

    def one_chunk(states: StatePool | None, start: Int[Array, ""]) -> tuple[StatePool | None, tuple[Logits, Logprobs]]:
        return rescore(speculator, state.replace(states=states), jnp.full(batch, start), width, top)

    _, chunks = jax.lax.scan(one_chunk, state.layout.create_states(batch), starts)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, len(starts) * width, *x.shape[3:])[:, :count], chunks)
