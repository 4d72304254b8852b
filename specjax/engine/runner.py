"""The engine's state on the device, and the few programs that change it."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.decode.loop import COMPILER_OPTIONS, run_rounds
from specjax.decode.prefill import prefill_chunk
from specjax.decode.rest import MAX_RESTING_ROUNDS, catch_up, run_resting
from specjax.decode.rows import Counts, Rows, Status
from specjax.decode.sampling import Sampling, seed_words
from specjax.decode.state import Decoder, Pools, State
from specjax.engine.capacity import Capacity
from specjax.engine.params import SamplingParams
from specjax.engine.request import Request
from specjax.errors import GenerationError
from specjax.pytree import Struct, static

_MAX_BURST_ROUNDS = MAX_RESTING_ROUNDS
_BATCH_BUCKETS = (1, 4, 8, 16, 32, 64, 128, 256)
_DRAFTING_GEARS = 3

_program = functools.partial(jax.jit, donate_argnames="state", compiler_options=COMPILER_OPTIONS)


class Report(Struct):
    """What a burst did to each of its rows."""

    status: Int[Array, " n"]
    tokens: Int[Array, "n most"]
    emitted: Int[Array, " n"]
    counts: Counts  # for this burst alone


class _Flat(Struct):
    """A decoder taken apart once. Walking a model's modules on every call would cost milliseconds."""

    leaves: list[Array]
    structure: Any = static()

    @classmethod
    def of(cls, decoder: Decoder) -> Self:
        return cls(*jax.tree.flatten(decoder))

    def whole(self) -> Decoder:
        return jax.tree.unflatten(self.structure, self.leaves)


class Runner:
    """Rows live in numbered slots. A program gathers the slots that it works on, so its cost follows their count."""

    def __init__(self, decoder: Decoder, capacity: Capacity, num_stop_tokens: int, *, adaptive: bool) -> None:
        self.capacity = capacity
        self.adaptive = adaptive
        self._rested: set[int] = set()
        self._num_stop_tokens = num_stop_tokens
        self._state: State | None = None
        self.use(decoder)

    def use(self, decoder: Decoder) -> None:
        self.decoder, drafters = decoder, [decoder.drafter]
        while self.adaptive and len(drafters) < _DRAFTING_GEARS and (smaller := drafters[-1].smaller()):
            drafters.append(smaller)
        self._gears = [_Flat.of(decoder.replace(drafter=drafter)) for drafter in drafters]

    @property
    def plain_gear(self) -> int:
        """Gears count from the whole drafter, through its smaller forms, to this one, in which it rests."""
        return len(self._gears) if self.decoder.drafter.size > 1 else 0

    def bucket(self, rows: int) -> int:
        """The batch size of the program that runs this many rows."""
        return min(size for size in (*_BATCH_BUCKETS, self.capacity.max_num_seqs) if size >= rows)

    @property
    def state(self) -> State:
        if self._state is None:
            self._state = _empty_state(self._weights(), self.capacity, self._num_stop_tokens)
        return self._state

    def reset(self) -> None:
        """Forget every row, and give the pools' memory back until they are needed again."""
        self._state = None

    def start(self, slot: int, request: Request, ticket: int) -> None:
        """Put a request into an empty slot and cache its tokens so far."""
        self._state = _admit(self._weights(), self.state, np.array([slot], np.int32), self._row(request, ticket))
        self._prefill(slot, _chunk_widths(request.length - 1))

    def wake(self, slots: Sequence[int], gear: int) -> None:
        """Before a burst that drafts, let the drafter catch up on the rows for which it rested."""
        if gear != self.plain_gear:
            for slot in self._rested.intersection(slots):
                self._catch_up(slot)
            self.wait()

    def wait(self) -> None:
        jax.block_until_ready(self.state.rows.status)

    def burst(self, slots: Sequence[int], gear: int, max_rounds: int) -> Report:
        """Run rounds until one of these rows ends or `max_rounds` have passed. The report is on the host, in order."""
        resting = gear == len(self._gears)
        if resting and not self.decoder.drafter.taps:
            self._rested.update(slots)
        limits = np.array([min(max_rounds, _MAX_BURST_ROUNDS), len(slots)], np.int32)
        weights = self._weights(0 if resting else gear)
        self._state, report = _burst(weights, self.state, self._padded(slots), limits, resting)
        return jax.device_get(report)

    def compile(self, rows: int, gear: int) -> None:
        """Have a burst's programs ready, by running them for no rounds."""
        self.burst(range(rows), gear, max_rounds=0)
        if self._rested:
            self._catch_up(0)

    def compile_prefill(self) -> None:
        """Slot 0 must be empty."""
        self.start(0, Request([0], SamplingParams(), seed=0, limit=1, stop_tokens=()), ticket=0)
        widest = _chunk_widths(self.capacity.max_model_len - 1)[0]
        self._prefill(0, [width for width in _chunk_choices() if width <= widest])
        self.release([0])

    def release(self, slots: Sequence[int]) -> None:
        self._state = _release(self.state, np.isin(np.arange(self.capacity.max_num_seqs), slots))

    def _prefill(self, slot: int, widths: Sequence[int]) -> None:
        for width in widths:
            self._state = _prefill(self._weights(), self.state, np.array([slot], np.int32), width)

    def _catch_up(self, slot: int) -> None:
        self._state = _catch_up(self._weights(), self.state, np.array([slot], np.int32))
        self._rested.discard(slot)

    def _weights(self, gear: int = 0) -> _Flat:
        if any(leaf.is_deleted() for leaf in self._gears[gear].leaves):
            raise GenerationError(
                "The model's arrays have been deleted, as a training step that donates them does. "
                "Call update_weights with the new ones."
            )
        return self._gears[gear]

    def _padded(self, slots: Sequence[int]) -> np.ndarray:
        """The slots, then enough idle ones to fill a bucket."""
        idle = np.setdiff1d(np.arange(self.capacity.max_num_seqs), slots)
        return np.concatenate([slots, idle])[: self.bucket(len(slots))].astype(np.int32)

    def _row(self, request: Request, ticket: int) -> dict[str, Any]:
        """The arguments of `Rows.create`, as host arrays."""

        def ints(value: int) -> np.ndarray:
            return np.array([value], np.int32)

        def padded(values: Sequence[int], width: int, fill: int) -> np.ndarray:
            return np.pad(np.array([values], np.int32), [(0, 0), (0, width - len(values))], constant_values=fill)

        params = request.params
        sampling: dict[str, Any] = {
            "temperature": np.array([params.temperature], np.float32),
            "top_k": ints(min(params.top_k, self.decoder.target.config.vocab_size)),
            "top_p": np.array([params.top_p], np.float32),
            "seed": np.stack(seed_words(request.seed))[None],
            "sample": ints(0),
        }
        return {
            "tokens": padded(request.prompt + request.output, self.capacity.max_model_len, 0),
            "lengths": ints(request.length),
            "limits": ints(request.limit),
            "stop_tokens": padded(request.stop_tokens, self._num_stop_tokens, -1),
            "sampling": Sampling(**sampling),
            "tickets": ints(ticket % 2**31),
            "speculate": np.array([params.speculate]),
        }


def _chunk_choices() -> tuple[int, ...]:
    return (32, 128, 512) if jax.default_backend() == "cpu" else (128, 512, 2048)


def _chunk_widths(tokens: int) -> list[int]:
    """Chunks that cover a prompt, each at least half full unless it is the narrowest."""
    choices, widths = _chunk_choices(), list[int]()
    while not widths or tokens > 0:
        widths.append(max((width for width in choices if width <= 2 * tokens), default=choices[0]))
        tokens -= widths[-1]
    return widths


@functools.partial(jax.jit, static_argnames=("capacity", "num_stop_tokens"), keep_unused=True)
def _empty_state(flat: _Flat, capacity: Capacity, num_stop_tokens: int) -> State:
    decoder, batch = flat.whole(), capacity.max_num_seqs
    zeros = jnp.zeros(batch, jnp.int32)
    tokens, stops = (jnp.zeros((batch, width), jnp.int32) for width in (capacity.max_model_len, num_stop_tokens))
    rows = Rows.create(tokens, zeros, zeros, stops, Sampling.create(batch), zeros)
    return State.create(decoder, rows, Pools.create(decoder.target, decoder.drafter, capacity.pages + 1))


@_program
def _admit(flat: _Flat, state: State, slot: Int[Array, " 1"], row: dict[str, Any]) -> State:
    decoder, part = flat.whole(), state.select(slot)
    memory = part.memory.replace(rows=decoder.drafter.create_memory(decoder.target, 1))
    return state.merge(slot, part.replace(rows=Rows.create(**row), memory=memory))


@functools.partial(_program, static_argnames="width")
def _prefill(flat: _Flat, state: State, slot: Int[Array, " 1"], width: int) -> State:
    return state.merge(slot, prefill_chunk(flat.whole(), state.select(slot), width))


@_program
def _catch_up(flat: _Flat, state: State, slot: Int[Array, " 1"]) -> State:
    return state.merge(slot, catch_up(flat.whole(), state.select(slot)))


@functools.partial(_program, static_argnames="resting")
def _burst(
    flat: _Flat, state: State, slots: Int[Array, " n"], limits: Int[Array, " 2"], resting: bool
) -> tuple[State, Report]:
    decoder, before = flat.whole(), state.select(slots)
    after = (run_resting if resting else run_rounds)(decoder, before, max_rounds=limits[0], min_running=limits[1])
    report = Report(
        status=after.rows.status,
        tokens=after.rows.window(before.rows.lengths, _MAX_BURST_ROUNDS * (decoder.drafter.depth + 1)),
        emitted=after.rows.lengths - before.rows.lengths,
        counts=jax.tree.map(jnp.subtract, after.rows.counts, before.rows.counts),
    )
    return state.merge(slots, after), report


@_program
def _release(state: State, which: Bool[Array, " B"]) -> State:
    return state.replace(rows=state.rows.mark(which, Status.EMPTY), pages=state.pages.release(which))
