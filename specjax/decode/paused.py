"""Decode plainly while speculation is paused, and let the drafter catch up before it drafts again."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafting.drafter import Chunk, Context, InPlace, Memory, Plain
from specjax.decode.loop import run_rounds
from specjax.decode.rows import Status
from specjax.decode.state import Speculator, State
from specjax.kernels.gather import take
from specjax.pytree import static

MAX_PAUSED_ROUNDS = 64
_CATCH_UP_WIDTH = 64
RECORDED_WIDTH = 8  # narrow, since even a short burst pays for one whole chunk


class _Recording(InPlace):
    """A row that is not active writes only past its last token."""

    states: Float[Array, "B rounds taps H"]


class _Recorder(Plain):
    """Plain decoding that keeps the target's states for the positions from `start` on."""

    start: Int[Array, " B"]
    layers: tuple[int, ...] = static()

    @property
    def taps(self) -> tuple[int, ...]:
        return self.layers

    def commit(self, context: Context, memory: Memory, chunk: Chunk) -> Memory:
        index = jnp.arange(len(self.start)), chunk.start - self.start
        return Memory(_Recording(memory.rows.states.at[index].set(chunk.states[:, 0], mode="drop")))


def run_paused(speculator: Speculator, state: State, max_rounds: Int[Array, ""] | int) -> State:
    """`run_rounds` with no drafts, for at most `MAX_PAUSED_ROUNDS`.

    A drafter that reads only tokens falls behind, at no cost. One that reads the target's states is handed them
    at the end, as they could not be had again.
    """
    start, taps = state.rows.cached, speculator.drafter.taps
    recording = Memory(_Recording(_blank_states(speculator, len(start), MAX_PAUSED_ROUNDS)))
    after = run_rounds(
        speculator.replace(drafter=_Recorder(start, taps)),
        state.replace(memory=recording),
        jnp.minimum(max_rounds, MAX_PAUSED_ROUNDS),
    )
    state = after.replace(memory=state.memory, rows=after.rows.replace(drafter_cached=state.rows.drafter_cached))
    return _feed(speculator, state, after.memory.rows.states, start, RECORDED_WIDTH) if taps else state


def catch_up(speculator: Speculator, state: State) -> State:
    """Hand the drafter the tokens that it missed while it was paused."""
    nothing = _blank_states(speculator, len(state.rows.cached), 1)
    return _feed(speculator, state, nothing, state.rows.cached, _CATCH_UP_WIDTH)


def _feed(speculator: Speculator, state: State, states: Array, first: Int[Array, " B"], width: int) -> State:
    """Hand over chunks until no row is behind. `states` are the target's, from the position `first` on."""

    def behind(state: State) -> Bool[Array, " B"]:
        return (state.rows.drafter_cached < state.rows.cached) & (state.rows.status != Status.EMPTY)

    def one_chunk(state: State) -> State:
        start, active = state.rows.drafter_cached, behind(state)
        count, tokens = jnp.minimum(state.rows.cached - start, width), state.rows.window(start, width + 1)
        chunk = Chunk(start, count, tokens, take(states, (start - first)[:, None] + jnp.arange(width)))
        memory = speculator.drafter.prefill(state.context(speculator, active), state.memory, chunk)
        return state.hand_over(memory, active, chunk)

    return lax.while_loop(lambda state: behind(state).any(), one_chunk, state)


def _blank_states(speculator: Speculator, batch: int, width: int) -> Array:
    target = speculator.target
    return jnp.zeros((batch, width, len(speculator.drafter.taps), target.config.hidden_size), target.dtype)
