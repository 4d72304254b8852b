"""Decode plainly while a drafter rests, and let it catch up before it drafts again."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.drafting.drafter import Chunk, Context, InPlace, Memory, Plain
from specjax.decode.loop import run_rounds
from specjax.decode.rows import Status
from specjax.decode.state import Decoder, State
from specjax.decode.tree import take
from specjax.pytree import static

MAX_RESTING_ROUNDS = 64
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


def run_resting(
    decoder: Decoder, state: State, max_rounds: Int[Array, ""] | int, min_running: Int[Array, ""] | int = 1
) -> State:
    """`run_rounds` with no drafts, for at most `MAX_RESTING_ROUNDS`.

    A drafter that reads only tokens falls behind, at no cost. One that reads the target's states is handed them
    at the end, as they could not be had again.
    """
    start, taps = state.rows.cached, decoder.drafter.taps
    recording = Memory(_Recording(_blank_states(decoder, len(start), MAX_RESTING_ROUNDS)))
    rested = run_rounds(
        decoder.replace(drafter=_Recorder(start, taps)),
        state.replace(memory=recording),
        jnp.minimum(max_rounds, MAX_RESTING_ROUNDS),
        min_running,
    )
    state = rested.replace(memory=state.memory, rows=rested.rows.replace(drafter_cached=state.rows.drafter_cached))
    return _feed(decoder, state, rested.memory.rows.states, start, RECORDED_WIDTH) if taps else state


def catch_up(decoder: Decoder, state: State) -> State:
    """Hand the drafter the tokens that it missed while it rested."""
    nothing = _blank_states(decoder, len(state.rows.cached), 1)
    return _feed(decoder, state, nothing, state.rows.cached, _CATCH_UP_WIDTH)


def _feed(decoder: Decoder, state: State, states: Array, first: Int[Array, " B"], width: int) -> State:
    """Hand over chunks until no row is behind. `states` are the target's, from the position `first` on."""

    def behind(state: State) -> Bool[Array, " B"]:
        return (state.rows.drafter_cached < state.rows.cached) & (state.rows.status != Status.EMPTY)

    def one_chunk(state: State) -> State:
        start, active = state.rows.drafter_cached, behind(state)
        count, tokens = jnp.minimum(state.rows.cached - start, width), state.rows.window(start, width + 1)
        chunk = Chunk(start, count, tokens, take(states, (start - first)[:, None] + jnp.arange(width)))
        memory = decoder.drafter.prefill(state.context(decoder, active), state.memory, chunk)
        return state.hand_over(memory, active, chunk)

    return lax.while_loop(lambda state: behind(state).any(), one_chunk, state)


def _blank_states(decoder: Decoder, batch: int, width: int) -> Array:
    target = decoder.target
    return jnp.zeros((batch, width, len(decoder.drafter.taps), target.config.hidden_size), target.dtype)
