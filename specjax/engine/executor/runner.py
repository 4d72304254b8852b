"""The engine's state on the device. Calls only queue work there, and return before it is done."""

import dataclasses
import functools
import os
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, Concatenate

import jax
import numpy as np
from jaxtyping import Array

from specjax.decode.beam.state import Search, candidate_count
from specjax.decode.controls.grammar import FsmTable
from specjax.decode.drafting.drafter import has_pool
from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.state import Speculator, State
from specjax.engine.executor import beams
from specjax.engine.executor.broadcast import Broadcaster
from specjax.engine.executor.compiler import Build, Compiler, Program
from specjax.engine.executor.dispatch import Flat
from specjax.engine.executor.encoders import Encoders
from specjax.engine.executor.extras import Extras
from specjax.engine.executor.programs import CachedPages
from specjax.engine.executor.request_encoder import RequestEncoder
from specjax.engine.executor.speculation_levels import NO_STOP_LOSS, SpeculationLevels
from specjax.engine.executor.trace_cache import TraceCache
from specjax.engine.executor.transfer import Report, SearchReport
from specjax.engine.requests.request import Request
from specjax.engine.scheduler.buffer_allocator import BLOCK, fsm_table_cells
from specjax.engine.scheduler.prefix_cache import NO_HANDLE
from specjax.engine.setup.capacity import Capacity, chunk_widths
from specjax.errors import GenerationError
from specjax.kernels.device import device_profile
from specjax.model.adapters.lora import NO_ADAPTER, Lora
from specjax.model.encoders.encoder import Inputs
from specjax.model.parallel.mesh import mesh_of
from specjax.paged_attention.pages import PageTable
from specjax.pytree import to_words


@dataclasses.dataclass
class _Device:
    state: State
    cached_pages: list[CachedPages]  # for each page table
    fsm_table: FsmTable
    searches: dict[int, tuple[beams.Words, int]] = dataclasses.field(default_factory=dict)  # by slot, with their places

    def set_pages(self, table: int, pages: PageTable) -> None:
        tables = list(self.state.pages)
        tables[table] = pages
        self.state = self.state.replace(pages=tuple(tables))


def _broadcast[**P, T](method: Callable[Concatenate["Runner", P], T]) -> Callable[Concatenate["Runner", P], T]:
    """Every host of a mesh has to make this call. Its arguments are plain data, given by position."""

    @functools.wraps(method)
    def call(runner: "Runner", /, *arguments: P.args, **named: P.kwargs) -> T:
        assert not named
        if runner.broadcaster:
            runner.broadcaster.send(method.__name__, *arguments)
        return method(runner, *arguments, **named)

    return call


class Runner:
    """Rows live in numbered slots."""

    def __init__(
        self,
        speculator: Speculator,
        capacity: Capacity,
        request_encoder: RequestEncoder,
        levels: SpeculationLevels,
        extras: Extras,
        encoders: Encoders,
        traces: TraceCache | None = None,
    ) -> None:
        self.capacity = capacity
        self.request_encoder = request_encoder
        self.levels = levels
        self.extras = extras
        self.encoders = encoders
        mesh = mesh_of(speculator)
        self.broadcaster = Broadcaster() if mesh and mesh.is_multi_process else None
        if self.broadcaster:
            weakref.finalize(self, self.broadcaster.close)
        self.compiler = Compiler(None if mesh else traces)
        profile = device_profile()
        self.chunk_widths = chunk_widths(capacity.max_model_len, speculator.target.config)
        self.brief_prefill = profile.prefill_between_bursts
        self._group_size = profile.prefill_batch if capacity.max_num_seqs >= profile.prefill_batch else 1
        self.last_chunk: Array | None = None  # ready when the last prefill or catch-up is done
        memory = jax.eval_shape(lambda: speculator.drafter.create_memory(speculator.target, 1))
        self.drafter_has_pool = has_pool(speculator.drafter, speculator.target)
        self.drafter_remembers = self.drafter_has_pool or bool(jax.tree.leaves(memory))
        self._device: _Device | None = None
        self.use(speculator)

    def use(self, speculator: Speculator) -> None:
        self.speculator = speculator
        self.levels.use(speculator.drafter)
        self.encoders.use(speculator)
        self._flats = {(1, 0): Flat.of(speculator)}

    @property
    def device(self) -> _Device:
        if self._device is None:
            cells = fsm_table_cells(self.request_encoder.vocab_size)
            arguments = self._weights(), self.request_encoder.blank(), self.capacity, cells
            self._device = _Device(*self.compiler.call(Program("create"), *arguments))
        return self._device

    def follow(self, **others: Callable[..., None]) -> None:
        """Repeat the leading host's calls: those of this class, and the `others` by their names."""
        assert self.broadcaster is not None
        try:
            for name, arguments in self.broadcaster.calls():
                (others.get(name) or getattr(self, name))(*arguments)
        except Exception:
            # An orderly exit would wait for the leader, while that waits for this host. A sudden one ends both.
            traceback.print_exc()
            os._exit(1)

    @_broadcast
    def reset(self) -> None:
        """Forget every row, and give the pools' memory back until they are needed again."""
        self._device = self.last_chunk = None

    def admit(self, slot: int, row: dict[str, Any], handles: Sequence[Sequence[int]]) -> None:
        """With the handles of its cached pages in each table."""
        self._admit(slot, to_words(row), handles)

    @_broadcast
    def _admit(self, slot: int, words: np.ndarray, handles: Sequence[Sequence[int]]) -> None:
        self.device.state = self.compiler.call(Program("admit"), *self._admit_arguments(slot, words, handles))

    @property
    def group_size(self) -> int:
        """How many rows a prefill can take at once."""
        return 1 if self.compiler.is_deferred(self._group_prefill) else self._group_size

    def chunk_width(self, tokens: int, most: int) -> int:
        """The widest chunk that is ready and at least half full, or else the narrowest."""
        ready = (width for width in self.chunk_widths if not self.compiler.is_deferred(Program("prefill", 1, width)))
        return max((width for width in ready if width <= min(2 * tokens, most)), default=self.chunk_widths[0])

    @_broadcast
    def prefill(self, slots: Sequence[int], width: int, until: Sequence[int]) -> None:
        """A chunk of one row, or the narrowest chunk of up to `group_size`. Each stops at its entry of `until`."""
        program = Program("prefill", 1, width) if len(slots) == 1 else self._group_prefill
        self.device.state, self.last_chunk = self.compiler.call(program, *self._prefill_arguments(slots, width, until))

    @_broadcast
    def catch_up(self, slot: int) -> None:
        """Hand the drafter the tokens that it has not seen."""
        if self.drafter_remembers:
            arguments = self._weights(), self.device.state, _ints(slot)
            self.device.state, self.last_chunk = self.compiler.call(Program("catch_up"), *arguments)

    @_broadcast
    def burst(
        self, slots: Sequence[int], bucket: int, level: int, rounds: int, stop_loss: Sequence[float] = NO_STOP_LOSS
    ) -> tuple[Report, Logprobs]:
        arguments = self._burst_arguments(slots, bucket, level, rounds, stop_loss)
        self.device.state, report, logprobs = self.compiler.call(Program("burst", bucket, level), *arguments)
        return report, logprobs

    @_broadcast
    def score(self, slot: int, start: int) -> tuple[Array, Logprobs]:
        self.device.state, scores = self.compiler.call(Program("score"), *self._score_arguments(slot, start))
        return scores

    @_broadcast
    def copy_state(self, source: int, destination: int) -> None:
        """From one slot of the recurrent layers' pool to another."""
        state = self.device.state
        states = self.compiler.call(Program("copy_state"), state.states, _ints(source, destination))
        self.device.state = state.replace(states=states)

    @_broadcast
    def cache_pages(self, table: int, slot: int, handles: Sequence[int]) -> None:
        device = self.device
        arguments = self._cache_pages_arguments(table, slot, handles)
        pages, device.cached_pages[table] = self.compiler.call(Program("cache_pages", size=table), *arguments)
        device.set_pages(table, pages)

    @_broadcast
    def release(self, table: int, spans: Sequence[tuple[int, int, int]], handles: Sequence[int]) -> None:
        """A span is a slot, and the columns at which its pages to let go begin and end."""
        arguments = self._release_arguments(table, spans, handles)
        self.device.set_pages(table, self.compiler.call(Program("release", size=table), *arguments))

    @_broadcast
    def write_fsm_table(self, start: int, block: np.ndarray) -> None:
        device = self.device
        device.fsm_table = self.compiler.call(Program("write_fsm_table"), device.fsm_table, np.int32(start), block)

    @_broadcast
    def write_vectors(self, start: int, block: np.ndarray) -> None:
        self.extras.write_vectors(start, block)

    @_broadcast
    def begin_encoding(self, encoder: int, inputs: Inputs) -> None:
        self.encoders.begin(encoder, inputs)

    @_broadcast
    def encode_layer(self, encoder: int, layer: int, step: int, adapter: int) -> None:
        self.last_chunk = self.encoders.run_layer(encoder, layer, step, adapter)

    @_broadcast
    def end_encoding(self, encoder: int, addresses: np.ndarray, adapter: int) -> None:
        self.last_chunk = self.encoders.end(encoder, addresses, adapter)

    @_broadcast
    def write_adapter(self, slot: int, lora: Lora) -> None:
        self.extras.write_adapter(slot, lora)

    def begin_search(self, slot: int, request: Request, beam_slots: Sequence[int]) -> None:
        """Fork the row in this slot, once it is prefilled. `beam_slots` are for the beams' recurrent states."""
        assert request.search is not None
        places = beams.places_for(request.search.width)
        self._begin_search(slot, beams.encode(request, beam_slots, self._blank_search(places)), places)

    @_broadcast
    def _begin_search(self, slot: int, words: np.ndarray, places: int) -> None:
        device = self.device
        arguments = self._weights(), device.state, _ints(slot), words, places, self.request_encoder.vocab_size
        device.state, begun = self.compiler.call(Program("begin_search", size=places), *arguments)
        device.searches[slot] = begun, places

    @_broadcast
    def search(
        self, slots: Sequence[int], bucket: int, places: int, steps: int, stopped: Sequence[np.ndarray | None]
    ) -> SearchReport:
        """`stopped` says which of a search's candidates complete a stop string, if it is waiting to hear that."""
        device = self.device
        words = [device.searches[slot][0] for slot in slots]
        arguments = self._search_arguments(words, slots, bucket, places, steps, stopped)
        device.state, words, report = self.compiler.call(Program("search", bucket, places), *arguments)
        device.searches |= {slot: (each, places) for slot, each in zip(slots, words, strict=False)}
        return report

    @_broadcast
    def end_search(self, slot: int) -> None:
        device = self.device
        words, places = device.searches.pop(slot)
        arguments = self._weights(), device.state, words, places, self.request_encoder.vocab_size
        device.state = self.compiler.call(Program("end_search", size=places), *arguments)

    def passes(self, rows: int) -> list[Program]:
        """The large programs, but for the bursts, that this many requests at once can need."""
        passes = [Program("prefill", 1, width) for width in self.chunk_widths]
        if 1 < self._group_size <= 2 * rows:
            passes.append(self._group_prefill)
        if self.drafter_remembers:
            passes.append(Program("catch_up"))
        return [*passes, Program("score")]

    def small_programs(self) -> list[Program]:
        """Those that every request needs."""
        tables = range(len(self.capacity.pages))
        return [
            Program("admit"),
            *(Program(kind, size=table) for table in tables for kind in ("cache_pages", "release")),
        ]

    def compile(self, wanted: Iterable[Program], *, deferred: bool = False) -> list[Future[None]]:
        """Start on these. Several hosts cannot: all must compile a program at one point, which is its first call."""
        builders = {} if self.broadcaster else {program: self._builder(program) for program in wanted}
        return self.compiler.submit(builders, deferred=deferred)

    def run_each_once(self, passes: Iterable[Program]) -> None:
        """Run these and every small program once, on an empty row. No slot may be in use."""
        tables = range(len(self.capacity.pages))
        self.admit(0, self.request_encoder.blank(), [() for _ in tables])
        for kind, rows, width in passes:
            if kind == "prefill":
                self.prefill(range(rows), width, range(rows))
            elif kind == "catch_up":
                self.catch_up(0)
            else:
                self.score(0, 0)
        if self.capacity.layout.recurrent:
            self.copy_state(0, 0)
        for table in tables:
            self.cache_pages(table, 0, ())
            self.release(table, (), ())
        self.write_fsm_table(0, np.zeros(BLOCK, np.int32))

    def run_encoders_once(self) -> None:
        """In each of their usual sizes. Nothing is kept."""
        for encoder, inputs in self.encoders.blanks():
            self.begin_encoding(encoder, inputs)
            for layer in self.encoders.distinct_layers(encoder):
                for step in sorted({0, self.encoders.steps - 1}):
                    self.encode_layer(encoder, layer, step, NO_ADAPTER)
            self.end_encoding(encoder, _ints(), NO_ADAPTER)

    @property
    def _group_prefill(self) -> Program:
        return Program("prefill", self._group_size, self.chunk_widths[0])

    def _builder(self, program: Program) -> Build:
        kind, rows, size = program
        match kind:
            case "burst":
                arguments = self._burst_arguments((), rows, size, 0)
            case "prefill":
                arguments = self._prefill_arguments(range(rows), size, range(rows))
            case "score":
                arguments = self._score_arguments(0, 0)
            case "search":
                like = self.device.fsm_table  # it is placed as a search is
                shape = to_words(self._blank_search(size)).shape
                words = jax.ShapeDtypeStruct(shape, like.dtype, sharding=like.sharding if like.committed else None)
                arguments = self._search_arguments([words], (), rows, size, 0, ())
            case "catch_up":
                arguments = self._weights(), self.device.state, _ints(0)
            case "admit":
                no_handles = [() for _ in self.capacity.pages]
                arguments = self._admit_arguments(0, to_words(self.request_encoder.blank()), no_handles)
            case "cache_pages":
                arguments = self._cache_pages_arguments(size, 0, ())
            case "release":
                arguments = self._release_arguments(size, (), ())
        return self.compiler.builder(program, *arguments)

    def _admit_arguments(self, slot: int, words: np.ndarray, handles: Sequence[Sequence[int]]) -> tuple[Any, ...]:
        row = _ints(slot), words, np.stack([self._wide(each) for each in handles]), self.request_encoder
        return self._weights(), self.device.state, self.device.cached_pages, *row

    def _cache_pages_arguments(self, table: int, slot: int, handles: Sequence[int]) -> tuple[Any, ...]:
        return self.device.state.pages[table], self.device.cached_pages[table], _ints(slot), self._wide(handles)

    def _release_arguments(
        self, table: int, spans: Sequence[tuple[int, int, int]], handles: Sequence[int]
    ) -> tuple[Any, ...]:
        columns = np.zeros((self.capacity.max_num_seqs, 2), np.int32)
        for slot, *span in spans:
            columns[slot] = span
        cached_pages = self.device.cached_pages[table]
        return self.device.state.pages[table], cached_pages, columns, _mask(handles, len(cached_pages))

    def _prefill_arguments(self, slots: Sequence[int], width: int, until: Sequence[int]) -> tuple[Any, ...]:
        size = 1 if len(slots) == 1 else self._group_size
        rows = _ints(*self._padded(slots, size)), _ints(*self._padded(until, size))
        return self._weights(), self.device.state, *rows, width

    def _padded(self, slots: Sequence[int], size: int) -> list[int]:
        return [*slots, *[self.capacity.max_num_seqs] * (size - len(slots))]

    def _burst_arguments(
        self, slots: Sequence[int], bucket: int, level: int, rounds: int, stop_loss: Sequence[float] = NO_STOP_LOSS
    ) -> tuple[Any, ...]:
        is_paused = self.levels.pauses(level)
        weights = self._weights() if is_paused else self._weights(bucket, level)
        plan = np.array([rounds, *stop_loss, *self._padded(slots, bucket)], np.float32)
        return weights, self.device.state, self.device.fsm_table, plan, is_paused

    def _search_arguments(
        self,
        words: list[Any],
        slots: Sequence[int],
        bucket: int,
        places: int,
        steps: int,
        stopped: Sequence[np.ndarray | None],
    ) -> tuple[Any, ...]:
        device = self.device
        vocab_size = self.request_encoder.vocab_size
        answers = np.zeros((bucket, places, candidate_count(device.state, places, vocab_size)), bool)
        for row, answer in zip(answers, stopped, strict=False):
            row[:] = False if answer is None else answer
        padded = [*words, *words[:1] * (bucket - len(words))]
        plan = _ints(steps, *self._padded(slots, bucket))
        return self._weights(), device.state, device.fsm_table, padded, plan, answers, places, vocab_size

    def _blank_search(self, places: int) -> Search:
        return Search.blank(self.device.state, places, self.request_encoder.vocab_size)

    def _score_arguments(self, slot: int, start: int) -> tuple[Any, ...]:
        sizes = self.chunk_widths[0], self.request_encoder.top_logprobs
        return self._weights(), self.device.state, _ints(slot), _ints(start), *sizes

    def _weights(self, bucket: int = 1, level: int = 0) -> Flat:
        if any(leaf.is_deleted() for leaf in jax.tree.leaves(self._flats[1, 0])):
            raise GenerationError(
                "The model's arrays have been deleted, as a training step that donates them does. "
                "Call update_weights with the new ones."
            )
        if (bucket, level) not in self._flats:
            packed_nodes = self.levels.packed_nodes(bucket, level)
            speculator = self.speculator.replace(drafter=self.levels.drafter(level), packed_nodes=packed_nodes)
            self._flats[bucket, level] = Flat.of(speculator)
        return self.extras.add_to(self._flats[bucket, level])

    def _wide(self, handles: Sequence[int]) -> np.ndarray:
        """As long as a row of the page table."""
        wide = np.full(self.device.state.pages[0].table.shape[1], NO_HANDLE, np.int32)
        wide[: len(handles)] = handles
        return wide


def _ints(*values: int) -> np.ndarray:
    return np.array(values, np.int32)


def _mask(chosen: Sequence[int], size: int) -> np.ndarray:
    mask = np.zeros(size, bool)
    mask[list(chosen)] = True
    return mask
