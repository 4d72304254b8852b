"""The target's logits at tokens that it has cached already, for prompt logprobs and raw logits.

This is a pass of its own, and writes nothing. So it works alike after a cache hit, a preemption or any drafter.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import Speculator, State

_WIDTH = 128


def rescore(
    speculator: Speculator, state: State, start: Int[Array, " B"], width: int, top: int
) -> tuple[Logits, Logprobs]:
    """Entry i is for the token at `start + i + 1`. Entries past a row's last token mean nothing."""
    rows = state.rows
    count = jnp.clip(rows.cached - start, 0, width)
    tokens = rows.window(start, width + 1)
    cache = state.cache.revisit(speculator.backend, prefix=start, live=count, width=width)
    final, _, _ = speculator.target(tokens[:, :-1], start[:, None] + jnp.arange(width), cache)
    logits = speculator.target.logits(final, speculator.backend)
    return logits, Logprobs.of(logits, tokens[:, 1:], top)


def rescore_all(speculator: Speculator, state: State, count: int, top: int) -> tuple[Logits, Logprobs]:
    """The first `count` entries, a chunk at a time. A caller that drops the logits never holds more than a chunk."""
    width, batch = max(min(count, _WIDTH), 1), len(state.rows.lengths)
    starts = jnp.arange(0, max(count, 1), width)
    chunks = jax.lax.map(lambda start: rescore(speculator, state, jnp.full(batch, start), width, top), starts)
    return jax.tree.map(lambda x: x.swapaxes(0, 1).reshape(batch, len(starts) * width, *x.shape[3:])[:, :count], chunks)
