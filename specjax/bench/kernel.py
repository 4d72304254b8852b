"""The paged attention alone, beside cuDNN's attention over contiguous keys and values."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.bench.measure.bandwidth import measure_bandwidth
from specjax.bench.measure.machine import describe_machine
from specjax.bench.measure.timing import Compiler, noting_failure, time_passes
from specjax.bench.results.report import Report, Row, grouped
from specjax.bench.settings import KernelSettings
from specjax.bench.workloads.arrays import random_array
from specjax.bench.workloads.models import config_of, dtype_of
from specjax.decode.loop import COMPILER_OPTIONS
from specjax.decode.tree import Tree
from specjax.errors import ConfigError
from specjax.kernels.choice import Backend, choose_backend, refusal
from specjax.model.config import ModelConfig, cache_settings
from specjax.paged_attention.attention import attend
from specjax.paged_attention.choice import choose_attention
from specjax.paged_attention.masks import Order, View
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.pool import LARGEST_CODE, Pool, QuantizedPool
from specjax.pytree import size_of

_LEAST_BYTES = 2**28  # calls take turns over this much memory, five times an H100's L2 cache
_MOST_LAYERS = 256
_TREE_DEPTH = 8
_LEAST_CALLS = 16  # in one pass of the loop, which has a cost of its own

type Queries = Float[Array, "B Q H D"]


@dataclasses.dataclass(frozen=True)
class _Problem:
    config: ModelConfig
    dtype: jnp.dtype
    batch: int
    context: int  # with the nodes
    nodes: int
    cache_dtype: jnp.dtype

    @property
    def bytes_per_call(self) -> float:
        return size_of(_page(self.config, self.cache_dtype)) / PAGE_SIZE * self.batch * self.context

    @property
    def layers(self) -> int:
        return min(math.ceil(_LEAST_BYTES / self.bytes_per_call), _MOST_LAYERS)

    @property
    def calls(self) -> int:
        return self.layers * math.ceil(_LEAST_CALLS / self.layers)


@dataclasses.dataclass(frozen=True)
class _Contender:
    inputs: Callable[[], tuple[Queries, Any]]
    attend: Callable[[Queries, Any, int], Queries]


def run_kernel_benchmark(settings: KernelSettings, out: Path | None) -> Report:
    """With a `kv_cache_dtype`, each back end is timed over such pages too."""
    if max(settings.nodes) > min(settings.contexts):
        raise ConfigError("A context includes the nodes, so --nodes cannot be larger than --context")
    config, dtype = config_of(settings.model), dtype_of(settings.model, settings.dtype)
    code = cache_settings(config, settings.kv_cache_dtype)["kv_dtype"]
    makers: dict[str, tuple[Callable[[_Problem], _Contender], jnp.dtype]] = {}
    for backend in (_attention_backend(requested, _page(config, dtype)) for requested in settings.backends):
        paged = functools.partial(_paged, backend)
        makers[backend] = paged, dtype
        if code:
            makers[f"{backend} {code}"] = paged, jnp.dtype(code)
    if settings.peers:
        makers["cudnn"] = functools.partial(_cudnn, False), dtype
        makers["cudnn folded"] = functools.partial(_cudnn, True), dtype

    report = Report("kernel", settings.as_json(), describe_machine() | {"dtype": str(dtype)})
    report.save(out)
    bandwidth = measure_bandwidth(report)
    cases = []
    with Compiler() as compiler:
        for batch, context, name, nodes in itertools.product(
            settings.batches, settings.contexts, makers, settings.nodes
        ):
            row: Row = {"kernel": name, "batch": batch, "context": context, "nodes": nodes}
            make, cache_dtype = makers[name]
            problem = _Problem(config, dtype, batch, context, nodes, cache_dtype)
            contender = make(problem)
            with noting_failure(row):
                lowered = _passes.lower(contender, problem, *jax.eval_shape(contender.inputs), np.int32(0))
                cases.append((row, problem, contender, compiler.compile(lowered, COMPILER_OPTIONS)))
            if "error" in row:
                report.add("kernel", row, out)

    for row, problem, contender, program in cases:
        with noting_failure(row):
            row |= _time(program.result()[0], contender, problem, bandwidth)
            alike = grouped([*report.table("kernel"), row], "kernel", "batch", "context", "nodes")
            for one_node in alike.get((row["kernel"], row["batch"], row["context"], 1), []):
                row["over_one_node"] = row["us"] / one_node["us"]
        report.add("kernel", row, out)
    return report


def _attention_backend(requested: str, pool: Pool) -> Backend:
    choice = choose_attention(choose_backend(requested, pool.dtype).backend, pool)
    if requested not in ("auto", "xla") and choice.reason:
        raise refusal(requested, choice.reason)
    return choice.backend


def _page(config: ModelConfig, dtype: jnp.dtype) -> Pool:
    """An abstract pool of one page and one layer."""
    return jax.eval_shape(lambda: Pool.create(1, 1, config.num_kv_heads, PAGE_SIZE, config.head_dim, dtype))


@functools.partial(jax.jit, static_argnames=("shape", "dtype"))
def _random_pool(shape: tuple[int, ...], dtype: jnp.dtype) -> Pool:
    if dtype.name not in LARGEST_CODE:
        return Pool(random_array(shape, dtype))
    step = 5 / LARGEST_CODE[dtype.name]  # the codes reach five standard deviations
    codes = (random_array(shape, jnp.float32) / step).astype(dtype)
    return QuantizedPool(codes.view(jnp.int8), jnp.full(shape[:-1], step, jnp.bfloat16), dtype)


def _time(program: Callable[..., Queries], contender: _Contender, problem: _Problem, bandwidth: float) -> Row:
    inputs = contender.inputs()
    timing = time_passes(lambda count: program(*inputs, np.int32(count)))
    rate = problem.bytes_per_call * problem.calls / timing.seconds
    return {
        "us": timing.seconds / problem.calls * 1e6,
        "spread": timing.spread,
        "gb_per_s": rate / 1e9,
        "bandwidth_share": rate / bandwidth,
        "footprint_mb": problem.bytes_per_call * problem.layers / 1e6,
    }


@functools.partial(jax.jit, static_argnames=("contender", "problem"))
def _passes(contender: _Contender, problem: _Problem, queries: Queries, cache: Any, count: Int[Array, ""]) -> Queries:
    """Each call's output is the next one's queries, so that none can be dropped or overlap another."""

    def one_pass(_: Array, queries: Queries) -> Queries:
        for call in range(problem.calls):
            queries = contender.attend(queries, cache, call % problem.layers)
        return queries

    return lax.fori_loop(0, count, one_pass, queries)


def _tree_view(table: Int[Array, "B P"], prefix: Int[Array, " B"], nodes: int) -> View:
    """The nodes are equal chains from the root, as deep as EAGLE-3's tree."""
    chains = max(-(-(nodes - 1) // _TREE_DEPTH), 1)
    parents = jnp.broadcast_to(jnp.maximum(jnp.arange(nodes) - chains, 0), (len(prefix), nodes))
    tree = Tree(parents, parents, jnp.full_like(prefix, nodes), min(nodes - 1, _TREE_DEPTH))
    order = Order.of_tree(prefix, tree.lineage()) if chains > 1 else Order.causal(prefix, nodes)
    return View(table, prefix, tree.live, tree.mask(), order)


def _paged(backend: Backend, problem: _Problem) -> _Contender:
    config, batch, nodes = problem.config, problem.batch, problem.nodes
    pages = batch * pages_for(problem.context, PAGE_SIZE)

    def inputs() -> tuple[Queries, tuple[Pool, View]]:
        shape = (problem.layers, 1 + pages, 2, config.num_kv_heads, PAGE_SIZE, config.head_dim)
        table = 1 + np.random.default_rng(0).permutation(pages).astype(np.int32).reshape(batch, -1)
        extent = jnp.full(batch, nodes, jnp.int32)
        view = jax.jit(_tree_view, static_argnums=2)(table, problem.context - extent, nodes)
        queries = random_array((batch, nodes, config.num_heads, config.head_dim), problem.dtype)
        return queries, (_random_pool(shape, problem.cache_dtype), view)

    def call(queries: Queries, cache: tuple[Pool, View], layer: int) -> Queries:
        # Opaque as in the model, so that every layer shares one kernel.
        return attend(queries, cache[0], lax.optimization_barrier(jnp.int32(layer)), cache[1], backend)

    return _Contender(inputs, call)


def _cudnn(folded: bool, problem: _Problem) -> _Contender:
    """It gets no mask and no pages. Folded, the heads that share a key head become more queries of that one head."""
    config = problem.config
    heads = config.num_kv_heads if folded else config.num_heads

    def inputs() -> tuple[Queries, list[list[Array]]]:
        shape = (problem.batch, problem.context, config.num_kv_heads, config.head_dim)
        layers = [[random_array(shape, problem.dtype) for _ in range(2)] for _ in range(problem.layers)]
        count = problem.nodes * config.num_heads // heads
        return random_array((problem.batch, count, heads, config.head_dim), problem.dtype), layers

    def call(queries: Queries, layers: list[list[Array]], layer: int) -> Queries:
        keys, values = layers[layer]
        return jax.nn.dot_product_attention(queries, keys, values, implementation="cudnn")

    return _Contender(inputs, call)
