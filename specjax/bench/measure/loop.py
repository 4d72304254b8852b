"""The device loop as a benchmark runs it: one program makes rows with a full context, and another runs rounds."""

import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.bench.measure.experts import Tally, counted
from specjax.bench.measure.timing import REPEATS, Compiler, Timing, time_passes
from specjax.bench.workloads.arrays import random_array
from specjax.bench.workloads.controls import controls_for
from specjax.decode.controls.pipeline import Controls
from specjax.decode.generation import begin
from specjax.decode.loop import COMPILER_OPTIONS, prefill, run_rounds
from specjax.decode.rows import Status
from specjax.decode.sampling.sampler import Sampling
from specjax.decode.state import Speculator, State
from specjax.decode.token_log import TokenLog
from specjax.errors import GenerationError
from specjax.kernels.device import device_profile
from specjax.model.layers.experts import expert_bytes
from specjax.pytree import size_of

HEADROOM = 512  # the tokens that a row may grow by while it is timed
_PREFILL_TOKENS = 2048
_COUNTED_ROUNDS = 8

# A trace shows only the first pass of a loop that is one graph, even if XLA is told to use no graphs while a profiler
# runs. So the program that is traced records only the code between loops.
_COMMANDS = str(COMPILER_OPTIONS["xla_gpu_enable_command_buffer"]).split(",")
_PROFILED = COMPILER_OPTIONS | {
    "xla_gpu_enable_command_buffer": ",".join(name for name in _COMMANDS if name not in ("WHILE", "CONDITIONAL")),
    "xla_enable_command_buffers_during_profiling": True,
}


@dataclasses.dataclass(frozen=True)
class Sampled:
    """How every row samples."""

    temperature: float = 0.0
    top_p: float = 1.0
    controls: bool | str = False  # all of them, none, or "grammar"


class Loop:
    """With `real_prefill` the prompts go through the model. Without, the caches are filled with random values.

    A `traced` loop has a `profiled` program too.
    """

    def __init__(
        self, compiler: Compiler, speculator: Speculator, prompts: np.ndarray, *, real_prefill: bool, traced: bool
    ) -> None:
        self.speculator = speculator
        self.prompts = prompts
        self._leaves, structure = jax.tree.flatten(speculator)
        start = _start.lower(self._leaves, structure, prompts, *self._settings(Sampled()), real_prefill)
        self._start = compiler.compile(start)
        state = start.out_info
        self.resident_bytes = size_of((speculator, state.pools, state.memory))

        began = time.perf_counter()
        rounds = _rounds.lower(self._leaves, structure, state, np.int32(0))
        self._lowering_seconds = time.perf_counter() - began
        self._timed = compiler.compile(rounds, COMPILER_OPTIONS)
        has_graphs = device_profile().is_gpu
        self._profiled = compiler.compile(rounds, _PROFILED) if traced and has_graphs else self._timed

        self.has_experts = expert_bytes(speculator) > 0
        if self.has_experts:
            self._tally = Tally()
            self._counted_leaves, structure = jax.tree.flatten(counted(speculator, self._tally))
            self._counting = compiler.compile(_rounds.lower(self._counted_leaves, structure, state, np.int32(0)))

    @property
    def compile_seconds(self) -> float:
        return self._lowering_seconds + self._timed.result()[1]

    @property
    def peak_bytes(self) -> int:
        """From the compiler's plan: the device's own count cannot be reset between rows."""
        plan: Any = self._timed.result()[0].memory_analysis()
        extra = plan.temp_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
        return max(plan.argument_size_in_bytes, self.resident_bytes) + extra

    def profiled_hlo(self) -> str:
        return self._profiled.result()[0].as_text() or ""

    def start(self, sampled: Sampled) -> State:
        return self._start.result()[0](self._leaves, self.prompts, *self._settings(sampled))

    def run(self, state: State, rounds: int, *, profiled: bool = False) -> State:
        return (self._profiled if profiled else self._timed).result()[0](self._leaves, state, np.int32(rounds))

    def time(self, sampled: Sampled, least_rounds: int, *, profiled: bool = False) -> tuple[Timing, float, float]:
        """The time of a round, a row's tokens in a round, and the mean context on the way."""
        state = self.start(sampled)

        def run(rounds: int) -> Array:
            nonlocal state
            state = self.run(state, rounds, profiled=profiled)
            return state.rows.status

        most = ((HEADROOM - 1) // (self.speculator.drafter.depth + 1) - 3) // REPEATS
        timing = time_passes(run, least=least_rounds, most=most)
        rows, context = jax.device_get(state.rows), self.prompts.shape[1]
        if ended := set(rows.status.tolist()) - {Status.RUNNING}:
            raise GenerationError(f"A row ended with the status {Status(ended.pop()).name} while it was timed")
        grown = float(np.mean(rows.lengths - context))
        return timing, grown / float(np.mean(rows.counts.rounds)), context + grown / 2

    def count_experts(self, sampled: Sampled) -> tuple[float, float]:
        """The distinct experts in a layer's pass, and the bytes of experts in a round, over the first rounds."""
        before = dataclasses.replace(self._tally)
        state = self._counting.result()[0](self._counted_leaves, self.start(sampled), np.int32(_COUNTED_ROUNDS))
        jax.block_until_ready(state)
        jax.effects_barrier()
        distinct = (self._tally.experts - before.experts) / (self._tally.passes - before.passes)
        return distinct, (self._tally.bytes - before.bytes) / _COUNTED_ROUNDS

    def _settings(self, sampled: Sampled) -> tuple[Sampling, Controls]:
        batch = len(self.prompts)
        sampling = Sampling.create(batch, temperature=sampled.temperature, top_p=sampled.top_p, seed=np.arange(batch))
        return sampling, controls_for(self.speculator.target.config.vocab_size, batch, used=sampled.controls)


@functools.partial(jax.jit, static_argnames=("structure", "real_prefill"))
def _start(
    leaves: list[Array],
    structure: Any,
    prompts: Int[Array, "B T"],
    sampling: Sampling,
    controls: Controls,
    real_prefill: bool,
) -> State:
    speculator, (batch, context) = jax.tree.unflatten(structure, leaves), prompts.shape
    _, state = begin(
        speculator.target,
        prompts,
        jnp.full(batch, context),
        max_tokens=HEADROOM,
        drafter=speculator.drafter,
        sampling=sampling,
        stop_tokens=jnp.full(1, -1),
        backend=speculator.backend,
    )
    rows = state.rows.replace(controls=controls)
    state = state.replace(rows=rows, token_log=TokenLog.open(rows, HEADROOM))
    if real_prefill:
        return prefill(speculator, state, min(context, max(_PREFILL_TOKENS // batch, 128)))

    def fill(array: Array) -> Array:
        return random_array(array.shape, array.dtype) if jnp.issubdtype(array.dtype, jnp.floating) else array

    everyone, cached = jnp.ones(batch, bool), state.rows.lengths - 1
    rows = state.rows.replace(cached=cached, drafter_cached=cached).mark(everyone, Status.RUNNING)
    pools, memory = jax.tree.map(fill, (state.pools, state.memory))
    return state.replace(rows=rows, pools=pools, memory=memory).reserve(everyone, 1)


@functools.partial(jax.jit, static_argnames="structure", donate_argnames="state")
def _rounds(leaves: list[Array], structure: Any, state: State, count: Int[Array, ""]) -> State:
    return run_rounds(jax.tree.unflatten(structure, leaves), state, count)
