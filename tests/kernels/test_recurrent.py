"""The recurrent layers' Hopper kernels against XLA, and against themselves bit for bit.

Without a Hopper GPU they are lowered for CUDA, and small cases run in the interpreter, which has no inline MLIR.
"""

import dataclasses
import functools

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.cache.recurrent import RecurrentPass, StatePool
from specjax.decode import COMPILER_OPTIONS
from specjax.decode.tree import Tree
from specjax.kernels.device import device_profile
from specjax.kernels.recurrent.choice import choose_scan
from specjax.kernels.recurrent.gated_norm import gated_norm
from specjax.kernels.recurrent.sm90 import tile
from specjax.kernels.recurrent.sm90.visits import ANCESTORS, NEXT, NODE, PATH, TAKEN, visits
from specjax.kernels.recurrent.tokens import Columns, GatedNorm, RecurrentSpec, RowSlots, Tokens
from tests.devices import skip_without_interpreter
from tests.parameters import named

LAYERS, LAYER = 2, 1
# A row that resumes, one that starts over NaN, and one that pads the batch and must leave its slot alone.
SLOTS, PREFIX = np.array([2, 0, 3]), np.array([6, 0, 5])
MARGIN = 8  # columns of NaN before a projection's own


@dataclasses.dataclass(frozen=True)
class Case:
    is_delta: bool
    heads: int = 4
    key_heads: int = 2
    key_dim: int = 32
    value_dim: int = 32
    kernel_size: int = 4
    dtype: str = "bfloat16"
    nodes: int = 9
    depth: int = 4
    chunk: int = 6
    normed: bool = False  # then the outputs have 16 bits

    @property
    def spec(self):
        sizes = self.heads, self.key_heads, self.key_dim, self.value_dim, self.kernel_size
        return RecurrentSpec(*sizes, jnp.dtype(self.dtype))

    def pool(self):
        random = np.random.default_rng(0)
        shapes = jax.eval_shape(lambda: StatePool.create(self.spec, LAYERS, 4))
        pool = jax.tree.map(lambda like: random.standard_normal(like.shape, np.float32).astype(like.dtype), shapes)
        for array in jax.tree.leaves(pool):
            array[:, :2] = np.nan
        return pool

    def projections(self, count):
        size = self.spec.channels + 2 * self.heads
        whole = np.random.default_rng(1).standard_normal((len(SLOTS), count, MARGIN + size), np.float32)
        whole[..., :MARGIN] = np.nan
        return whole.astype(self.spec.dtype)

    def tokens(self, whole):
        random = np.random.default_rng(2)
        spec = self.spec

        def weight(*shape, mean=0):
            return random.normal(mean, 0.5, shape).astype(spec.dtype)

        gates = np.nan_to_num(np.float32(whole)).astype(spec.dtype)
        norm = GatedNorm(Columns(gates, MARGIN), weight(spec.value_dim), 1e-6, False)
        return Tokens(
            channels=Columns(whole, MARGIN),
            step_sizes=Columns(whole, MARGIN + spec.channels),
            strengths=Columns(whole, MARGIN + spec.channels + spec.heads) if self.is_delta else None,
            taps=weight(spec.channels, spec.kernel_size),
            bias=None if self.is_delta else weight(spec.channels),
            log_rates=weight(spec.heads),
            step_bias=weight(spec.heads, mean=-2),
            skip=None if self.is_delta else weight(spec.heads),
            head_norm=norm if self.normed else None,
            spec=spec,
            step_limits=(0, np.inf) if self.is_delta else (0.05, 0.5),
        )

    def tree(self):
        """Each row's lineage, and a deepest path. Some nodes lie deeper than a lineage can show."""
        lineage = random_lineage(len(SLOTS), self.nodes, self.depth, seed=3)
        depths = np.sum(lineage != 0, axis=-1)
        last = np.argmax(np.cumsum(depths == self.depth, axis=-1), axis=-1)
        assert np.all(depths[np.arange(len(SLOTS)), last] == self.depth)
        return lineage, lineage[np.arange(len(SLOTS)), last, ::-1]

    def advance(self, backend, whole, live, pool=None, prefix=PREFIX):
        return self._run(_advance, backend, pool or self.pool(), RowSlots(SLOTS, prefix, np.int32(live)), whole)

    def verify(self, backend, whole, lineage, path, accepted):
        rows = RowSlots(SLOTS, PREFIX, np.array([whole.shape[1]] * 2 + [0]))
        return self._run(_verify, backend, self.pool(), rows, whole, lineage, path, np.asarray(accepted))

    def _run(self, program, backend, pool, rows, whole, *more):
        before = RecurrentPass(reordered(pool, backend), rows, self.spec, backend)
        outputs, pool = jax.device_get(program(before, self.tokens(whole), *more))
        return outputs, reordered(pool, backend, inverse=True)


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _advance(before, tokens):
    outputs, after = before.recur(LAYER, tokens)
    return outputs, after.pool


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _verify(before, tokens, lineage, path, accepted):
    outputs, after = before.tentative(tokens.channels.whole.shape[1], lineage).recur(LAYER, tokens)
    return outputs, after.commit(path, accepted)


def random_lineage(batch, nodes, depth, seed):
    reach = np.random.default_rng(seed).integers(1, max(3 * nodes // (2 * depth), 3), (batch, nodes))
    parents = np.maximum(np.arange(nodes) - reach, 0)
    return np.asarray(jax.jit(Tree.lineage)(Tree(parents, parents, np.full(batch, nodes), depth)))


def as_tile(matrix):
    """The inverse of `tile.as_matrix`."""
    return matrix.reshape(-1, 8, 2, 2, 4, 4, 2).transpose(0, 2, 4, 1, 5, 3, 6).ravel()


def reordered(pool, backend, *, inverse=False):
    """From XLA's order of a head's entries to this back end's."""
    *lead, rows, columns = pool.states.shape
    tiles = np.split(np.arange(rows * columns).reshape(rows, columns), columns // tile.COLUMNS, axis=1)
    order = np.concatenate([as_tile(each) for each in tiles])
    states = pool.states.reshape(*lead, -1)[..., np.argsort(order) if inverse else order].reshape(pool.states.shape)
    return pool if backend == "xla" else pool.replace(states=states)


def along(x, path):
    return x[np.arange(len(x))[:, None], path]


def own_layer(pool):
    return [np.asarray(array[LAYER], np.float32) for array in jax.tree.leaves(pool)]


def assert_close(found, expected):
    rounding = max(float(jnp.finfo(found.dtype).eps), 1e-4)
    found, expected = found.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_allclose(found, expected, rtol=rounding, atol=2e-5 * np.nanmax(np.abs(expected)))


SMALL = {
    "gated delta net": Case(True),
    "Mamba-2": Case(False, key_heads=1, kernel_size=3, dtype="float16", nodes=5, depth=2, chunk=2),
}
STEP = {"a step": Case(True, value_dim=64, chunk=1, normed=True)}
LONG = {"three chunks": Case(True, key_heads=1, chunk=70)}
LARGE = {
    "Qwen3.5-9B": Case(True, 32, 16, 128, 128, nodes=32, depth=6, chunk=300),
    "Qwen3.5-9B, normed": Case(True, 32, 16, 128, 128, nodes=32, depth=6, chunk=64, normed=True),
    "Nemotron-H-8B": Case(False, 128, 8, 128, 64, nodes=32, depth=6, chunk=128),
    "the largest tree": Case(True, 8, 8, 128, 128, dtype="float16", nodes=256, depth=32, chunk=33),
    "one group": Case(False, 24, 1, 256, 96, kernel_size=2, nodes=20, depth=9, chunk=20),
}


@pytest.fixture
def kernels(monkeypatch):
    if device_profile().is_hopper:
        yield
        return
    skip_without_interpreter()
    monkeypatch.setattr(
        tile, "read", lambda state, key: (key[:, None] * tile.as_matrix(state)).reshape(-1, 8, 32).sum(0)
    )
    monkeypatch.setattr(tile, "add_outer", lambda state, key, value: state + as_tile(key[:, None] * value))
    monkeypatch.setattr(tile, "meet_in_warp", lambda: None)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield


@pytest.mark.parametrize("case", named(SMALL | STEP) + named(LONG, pytest.mark.slow) + named(LARGE, pytest.mark.gpu))
def test_a_chunk_matches_xla(case, kernels):
    whole = case.projections(case.chunk)
    live = [case.chunk, max(case.chunk // 3, 1), 0]
    whole[1, live[1] :] = np.nan
    (found, pool), (expected, expected_pool) = (case.advance(backend, whole, live) for backend in ("mosaic", "xla"))
    assert np.isfinite(found).all()
    for row, count in enumerate(live[:2]):
        assert_close(found[row, :count], expected[row, :count])
    for array, expected_array in zip(jax.tree.leaves(pool), jax.tree.leaves(expected_pool), strict=True):
        assert_close(array, expected_array)


@pytest.mark.parametrize("case", named(SMALL) + named(LARGE, pytest.mark.gpu))
def test_a_tree_and_its_commit_match_xla(case, kernels):
    lineage, path = case.tree()
    arguments = case.projections(case.nodes), lineage, path, [case.depth + 1, 1, 0]
    (found, pool), (expected, expected_pool) = (case.verify(backend, *arguments) for backend in ("mosaic", "xla"))
    assert np.isfinite(found).all()
    within = lineage[:2, :, -1] == 0
    assert_close(found[:2][within], expected[:2][within])
    for array, expected_array in zip(own_layer(pool), own_layer(expected_pool), strict=True):
        assert_close(array, expected_array)


@pytest.mark.parametrize("case", named(SMALL, pytest.mark.slow) + named(LARGE, pytest.mark.gpu))
def test_a_token_has_the_same_bits_in_a_step_a_chunk_a_chain_and_a_tree(case, kernels):
    """The interpreter's sums are the host's, so there they need only be close."""
    same = np.testing.assert_array_equal if device_profile().is_hopper else assert_close
    lineage, path = case.tree()
    count = case.depth + 1
    whole = case.projections(case.nodes)
    in_order = along(whole, path)
    live = np.array([count, count, 0])

    steps, stepped = [], None
    for index in range(count):
        output, stepped = case.advance("mosaic", in_order[:, index, None], live > 0, stepped, PREFIX + index)
        steps.append(output)
    tree, committed = case.verify("mosaic", whole, lineage, path, live)
    padded = np.pad(in_order, [(0, 0), (0, max(case.chunk - count, 0)), (0, 0)])
    ways = [
        (along(tree, path), committed),
        case.verify("mosaic", in_order, None, np.tile(np.arange(count), (len(SLOTS), 1)), live),
        case.advance("mosaic", padded, live),
    ]
    for outputs, pool in ways:
        same(outputs[:2, :count], np.concatenate(steps, axis=1)[:2])
        for array, expected in zip(own_layer(pool), own_layer(stepped), strict=True):
            same(array, expected)


@pytest.mark.parametrize(
    ("shape", "gate_first"),
    [((2, 3, 2, 32), False), ((1, 2, 2, 128), True)]
    + [pytest.param(*each, marks=pytest.mark.gpu) for each in [((2, 70, 32, 128), False), ((2, 9, 8, 1024), True)]],
)
def test_the_gated_norm_matches_xla_and_takes_no_notice_of_other_tokens(shape, gate_first, kernels):
    random = np.random.default_rng(0)
    *tokens, groups, size = shape
    x = random.standard_normal(shape, np.float32)
    gates = random.normal(0, 3, (*tokens, MARGIN + groups * size)).astype(jnp.bfloat16)
    weight = random.standard_normal(groups * size if gate_first else size).astype(jnp.bfloat16)

    def normed(backend, x, gates):
        result = gated_norm(x, GatedNorm(Columns(gates, MARGIN), weight, 0.1, gate_first), backend)
        return np.asarray(result, np.float32)

    found = normed("mosaic", x, gates)
    np.testing.assert_allclose(found, normed("xla", x, gates), rtol=2**-7)
    np.testing.assert_array_equal(found[-1:, -1:], normed("mosaic", x[-1:, -1:], gates[-1:, -1:]))


@pytest.mark.parametrize("seed", range(3))
def test_each_visit_finds_its_parents_state_among_updates_that_are_made(seed):
    lineage = random_lineage(4, 40, 5, seed)
    for own, row in zip(lineage, np.asarray(jax.jit(visits)(lineage)), strict=True):
        assert row[0, NODE] == 0 and sorted(row[:, NODE]) == list(range(40))
        held, made = [], set()
        for visit in row[1:].tolist():
            node, taken, ancestors = (visit[field] for field in (NODE, TAKEN, ANCESTORS))
            if taken < ancestors:
                assert visit[NEXT] == visit[PATH + taken]
                held = (held if taken else []) + visit[PATH + taken : PATH + ancestors]
            assert made.issuperset(held)
            assert held == ([] if own[node, -1] else [above for above in own[node, :0:-1] if above])
            made.add(node)


def test_the_kernels_lower_for_cuda():
    case = dataclasses.replace(SMALL["gated delta net"], key_dim=64)  # shapes that the interpreter has not traced
    before = RecurrentPass(case.pool(), RowSlots(SLOTS, PREFIX, PREFIX), case.spec, "mosaic")
    tokens = case.tokens(case.projections(case.nodes))
    for traced in _advance.trace(before, tokens), _verify.trace(before, tokens, *case.tree(), PREFIX):
        assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"key_dim": 16}, "keys of a multiple of 32"),
        ({"key_dim": 512}, "up to 256"),
        ({"value_dim": 80}, "values of a multiple of 32"),
        ({"heads": 6}, "multiple of 4 heads"),
        ({"kernel_size": 9}, "2 to 8 tokens"),
        ({"dtype": "float32"}, "bfloat16 or float16"),
    ],
)
def test_an_odd_shape_runs_in_xla_with_a_reason(change, reason):
    choice = choose_scan("mosaic", Case(True, **change).spec)
    assert choice.backend == "xla" and reason in choice.reason
