"""A query's attention has the same bits as a plain step's, in a chunk or a tree, alone or in any batch."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.decode import COMPILER_OPTIONS
from specjax.kernels.device import device_profile
from specjax.paged_attention import reference
from specjax.paged_attention.attention import attend
from specjax.paged_attention.masks import Order, View, causal, pack
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.pool import Pool
from specjax.paged_attention.windows import slide
from tests.devices import pretend_device
from tests.paged_attention.test_attention import TOLERANCE, interpreted
from tests.parameters import named


@dataclasses.dataclass(frozen=True)
class Case:
    prefix: int
    nodes: int = 8
    depth: int = 4
    kv_heads: int = 1
    group: int = 4
    dim: int = 64
    dtype: str = "bfloat16"
    code: str | None = None
    window: int | None = None
    sinks: int = 0
    sink_logits: bool = False
    crowd: int = 3  # rows in the large batch

    def lineage(self):
        """The path that is followed takes the last nodes, so each lies far from its own slot."""
        random = np.random.default_rng(0)
        others = self.nodes - self.depth
        parents = [0] * min(others, 4) + random.integers(min(others, 4), size=max(others - 4, 0)).tolist()
        parents = np.array([*parents, 0, *range(others, self.nodes - 1)])
        steps = [np.arange(self.nodes)]
        for _ in range(self.depth):
            steps.append(parents[steps[-1]])
        return np.stack(steps, axis=-1), [0, *range(others, self.nodes)]

    def pool(self, entries, width):
        """NaN wherever nothing has been written."""
        pool = Pool.create(1, width + 1, self.kv_heads, PAGE_SIZE, self.dim, self.code or self.dtype)
        pool = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan if x.dtype != jnp.int8 else -1), pool)
        return pool.fill(PAGE_SIZE + jnp.arange(len(entries))[None], entries[None, None])

    def run(self, backend):
        """The results along the path, from each way of reaching it."""
        random = np.random.default_rng(1)
        lineage, path = self.lineage()
        entries = random.standard_normal((self.prefix + self.nodes, 2, self.kv_heads, self.dim), np.float32)
        queries = 2 * random.standard_normal((self.nodes, self.kv_heads * self.group, self.dim), np.float32)
        entries, queries = entries.astype(jnp.dtype(self.dtype)), queries.astype(jnp.dtype(self.dtype))
        in_order = entries[[*range(self.prefix), *(self.prefix + np.array(path))]]
        width = pages_for(len(entries), PAGE_SIZE)
        logits = np.linspace(9, -2, queries.shape[1]).astype(queries.dtype) if self.sink_logits else None

        def attention(queries, entries, prefix, mask, lineage=None, columns=width, backend=backend):
            batch, count = queries.shape[:2]

            def run(queries, entries, prefix):
                pool = self.pool(entries, width)
                table = jnp.broadcast_to(jnp.pad(1 + jnp.arange(width), (0, columns - width)), (batch, columns))
                order = Order.causal(prefix, count) if lineage is None else Order.of_tree(prefix, jnp.asarray(lineage))
                view = View(
                    table, prefix, jnp.full(batch, count), jnp.broadcast_to(mask, (batch, *mask.shape[1:])), order
                )
                if self.window:
                    view = slide(view, self.window, self.sinks, PAGE_SIZE, pool.lanes)
                if backend is None:
                    view = view.replace(table=jnp.maximum(view.table, 1))
                    return reference.attend(queries, pool, 0, view, None, logits)
                return attend(queries, pool, 0, view, backend, None, logits)

            return np.asarray(jax.jit(run, compiler_options=COMPILER_OPTIONS)(queries, entries, np.asarray(prefix)))

        tree = pack(jnp.any(lineage[None, ..., None] == jnp.arange(self.nodes), axis=-2))
        steps = len(path)
        lead = min(self.prefix, 70 * self.crowd // 3)
        chunk = np.concatenate([np.ones((lead, *queries.shape[1:]), queries.dtype), queries[path]])
        each = np.arange(self.crowd * steps) % steps
        many = np.tile(queries, (self.crowd, 1, 1, 1))
        ways = {
            "step": lambda: attention(queries[None, path[-1:]], in_order, [self.prefix + steps - 1], causal(1, 1))[0],
            "steps": lambda: attention(queries[path][each, None], in_order, self.prefix + each, causal(1, 1))[
                -steps:, 0
            ],
            "chunk": lambda: attention(
                chunk[None], in_order, [self.prefix - lead], causal(1, len(chunk)), None, 2 * width
            )[0, lead:],
            "tree": lambda: attention(queries[None], entries, [self.prefix], tree, lineage[None])[0, path],
            "trees": lambda: attention(
                many, entries, [self.prefix] * self.crowd, tree, np.tile(lineage, (self.crowd, 1, 1))
            )[-1, path],
        }
        return ways, attention(queries[None], entries, [self.prefix], tree, lineage[None], backend=None)[0, path]

    def check(self, backend, names=None, strays=0):
        ways, expected = self.run(backend)
        found = {name: ways[name]() for name in names or ways}
        tree = found["tree"].astype(np.float32)
        assert np.all(
            np.linalg.norm(tree - expected, axis=-1) <= TOLERANCE[self.dtype] * np.linalg.norm(expected, axis=-1)
        )
        differing = {name: int((out != found["tree"][-len(out) :]).sum()) for name, out in found.items()}
        assert max(differing.values()) <= strays, differing


SMALL = {
    "across a page's edge": Case(381),
    "a window": Case(700, window=20, sinks=3, group=3, dtype="float16", sink_logits=True),
    "8-bit pages": Case(158, code="int8"),
}
LARGE = {
    "8B": Case(1340, 32, 8, 8, dim=128, crowd=12),
    "a short text": Case(2, 32, 8, 8, dim=128, crowd=12),
    "the deepest tree": Case(5023, 100, 32, 4, 7, 128, "float16", crowd=8),
    "Gemma": Case(3100, 16, 5, 4, 2, 256, window=1024, crowd=20),
    "gpt-oss": Case(1340, 32, 8, 8, 8, window=128, sink_logits=True, crowd=12),
    "sink logits and int8": Case(1340, 8, 4, 8, 3, code="int8", sink_logits=True, crowd=12),
    "a window with sinks": Case(9000, 16, 5, 8, 1, window=700, sinks=4, crowd=12),
    "int8": Case(2430, 32, 8, 8, dim=128, code="int8", crowd=12),
    "fp8": Case(1400, 8, 4, 3, 3, code="float8_e4m3fn", dtype="float16", window=300, crowd=30),
}


@pytest.mark.parametrize("case", named(SMALL) + named(LARGE, pytest.mark.gpu))
def test_xla(case):
    case.check("xla")


@pytest.mark.native
@pytest.mark.parametrize("case", named(SMALL) + named(LARGE, pytest.mark.slow))
def test_native(case):
    case.check("native")


@pytest.mark.gpu
@pytest.mark.parametrize("case", named(SMALL | LARGE))
def test_mosaic(case):
    case.check("mosaic")


@pytest.mark.skipif(device_profile().is_hopper or jax.__version_info__ < (0, 12), reason="needs JAX 0.12's interpreter")
@pytest.mark.parametrize("case", named(SMALL))
def test_mosaic_in_the_interpreter(case, monkeypatch):
    """Its float32 steps are the host's, which may round two kernels apart. A wrong lane would change hundreds."""
    pretend_device(monkeypatch, sms=2)  # so that one row is spread over blocks, and two are not
    with interpreted():
        dataclasses.replace(case, crowd=2).check("mosaic", ["step", "chunk", "tree", "trees"], strays=2)


@pytest.mark.parametrize("rows", [1, 200])
@pytest.mark.parametrize("case", named(SMALL)[:1] + named(SMALL | LARGE, pytest.mark.slow)[1:])
def test_trees_lower_for_cuda_alone_and_in_a_batch_that_fills_the_card(case, rows):
    """The interpreter takes what the compiler may refuse."""
    lineage, _ = case.lineage()

    def run(queries, entries, prefix):
        width = pages_for(len(entries), PAGE_SIZE)
        lineages = jnp.tile(lineage, (rows, 1, 1))
        mask = pack(jnp.any(lineages[..., None] == jnp.arange(case.nodes), axis=-2))
        table = jnp.tile(1 + jnp.arange(width), (rows, 1))
        view = View(table, prefix, jnp.full(rows, case.nodes), mask, Order.of_tree(prefix, lineages))
        logits = queries[0, 0, :, 0] if case.sink_logits else None
        return attend(queries, case.pool(entries, width), 0, view, "mosaic", None, logits)

    queries = jax.ShapeDtypeStruct((rows, case.nodes, case.kv_heads * case.group, case.dim), case.dtype)
    entries = jax.ShapeDtypeStruct((case.prefix + case.nodes, 2, case.kv_heads, case.dim), case.dtype)
    traced = jax.jit(run).trace(queries, entries, np.full(rows, case.prefix, np.int32))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("@mosaic_gpu") == 2
