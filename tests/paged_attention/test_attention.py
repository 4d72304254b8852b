"""One suite for every back end. Without a Hopper GPU the kernel is lowered for CUDA and run in the interpreter."""

import contextlib
import dataclasses
import math
from unittest import mock

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.kernels import l2, sm90
from specjax.kernels.device import device_profile
from specjax.kernels.sm80 import registers
from specjax.paged_attention import reference
from specjax.paged_attention.attention import attend
from specjax.paged_attention.choice import choose_attention
from specjax.paged_attention.masks import View, pack, visible
from specjax.paged_attention.pages import PAGE_SIZE, SPARE_PAGE, pages_for
from specjax.paged_attention.pool import LARGEST_CODE, Pool, QuantizedPool
from specjax.paged_attention.sm90 import gather
from specjax.paged_attention.sm90.mask import page_masks
from tests.devices import pretend_device
from tests.parameters import NATIVE, named
from tests.sm80 import put_rows

LAYER = 1
TOLERANCE = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.5e-2}


@dataclasses.dataclass(frozen=True)
class Case:
    prefix: tuple[int, ...]
    extent: tuple[int, ...]
    queries: int = 1
    trailing: int | None = None  # a random mask over this many slots, in place of a causal one
    kv_heads: int = 1
    group: int = 4
    dim: int = 64
    dtype: str = "bfloat16"
    code: str | None = None  # of a quantized pool
    scale: float | None = None

    def build(self):
        """Every slot that the view does not cover holds NaN: in other layers, free pages and the spare page too."""
        rng = np.random.default_rng(0)
        ends = np.add(self.prefix, self.extent)
        held = pages_for(ends, PAGE_SIZE)
        free = list(1 + rng.permutation(held.sum() + 2))
        data = np.full((2, len(free) + 1, 2, self.kv_heads, PAGE_SIZE, self.dim), np.nan, np.float32)
        table = np.full((len(ends), held.max() + 1), SPARE_PAGE, np.int32)
        for row, end in enumerate(ends):
            for column in range(held[row]):
                table[row, column] = free.pop()
                written = data[LAYER, table[row, column], :, :, : end - column * PAGE_SIZE]
                written[...] = rng.standard_normal(written.shape, np.float32)

        shape = (len(ends), self.queries, self.trailing or self.queries)
        seen = rng.random(shape) < 0.4 if self.trailing else np.broadcast_to(np.tri(self.queries, dtype=bool), shape)
        view = View(jnp.asarray(table), jnp.asarray(self.prefix), jnp.asarray(self.extent), pack(jnp.asarray(seen)))
        # Sharp scores, so that one slot wrongly seen or missed moves some result by more than rounding does.
        queries = 3 * rng.standard_normal((*shape[:2], self.kv_heads * self.group, self.dim), np.float32)
        pool = quantized(data, self.code) if self.code else Pool(jnp.asarray(data, self.dtype))
        return jnp.asarray(queries, self.dtype), pool, view


def quantized(data, code):
    """Vectors get scales of unlike sizes. Stale ones get a scale of NaN, and the bytes of float8's NaN."""
    largest = np.abs(data).max(axis=-1) * np.random.default_rng(0).uniform(1.1, 3, data.shape[:-1])
    scales = (largest / LARGEST_CODE[code]).astype(jnp.bfloat16)
    codes = np.nan_to_num(data / scales[..., None]).round().astype(jnp.dtype(code)).view(np.int8)
    return QuantizedPool(
        jnp.asarray(np.where(np.isnan(data), np.int8(-1), codes)), jnp.asarray(scales), jnp.dtype(code)
    )


SMALL = {
    "step": Case((0, 63, 130, 0), (1, 1, 1, 0), kv_heads=2, dim=128),
    "tree": Case((100,), (30,), queries=32, trailing=32, group=3, dtype="float16"),
    "draft step": Case((61, 0), (80, 3), queries=10, trailing=80, group=1),
    "a source alone": Case((128, 70, 0), (0, 0, 0), queries=5, group=1),
    "chunk": Case((37,), (140,), queries=150, group=1),
    "heads of 256": Case((200,), (3,), queries=3, dim=256, scale=0.04),
}
WIDE = {
    "heads of 256 in two warpgroups": Case((900, 31) * 9, (32, 20) * 9, queries=32, trailing=32, kv_heads=4, dim=256),
    "heads of 256 in many splits": Case((9000,), (1,), dim=256, scale=0.04),
    "many pages to a block": Case((700, 64, 0) * 6, (1, 1, 0) * 6, kv_heads=8),
    "many pages to two warpgroups": Case((700, 31, 0) * 6, (32, 20, 0) * 6, queries=32, trailing=32, kv_heads=8),
    "256 nodes": Case((95, 320), (256, 200), queries=256, trailing=256, kv_heads=2, group=7, dim=128),
    "group of 8": Case((500, 32), (5, 5), queries=5, kv_heads=2, group=8, dim=128, dtype="float16"),
    "nothing to see": Case((0, 0), (0, 0), queries=3),
    "window": Case((0, 0), (4200, 130), queries=2, trailing=4200, kv_heads=2),
}
# 28 query heads over 4 key heads, as in Qwen2.5-7B. Neither 8 rows nor a tile holds a whole number of groups.
SEVENS = {
    "step in groups of 7": Case((70,), (1,), kv_heads=4, group=7, dim=128),
    "tree in groups of 7": Case((70,), (19,), queries=20, trailing=20, kv_heads=4, group=7, dim=128),
}
LARGE = {
    "prefill": Case((0,), (2048,), queries=2048, kv_heads=8, dim=128),
    "later chunk": Case((3001, 17), (2100, 700), queries=2100, kv_heads=3, group=3),
    "long step": Case((40_000,), (1,), kv_heads=8, dim=128),
    "window on a chunk": Case((0,), (4500,), queries=300, trailing=4608, kv_heads=2, dim=128),
    "long chain": Case((9000, 3), (6, 6), queries=6, kv_heads=8, dim=128),
    "one warpgroup": Case((9000, 3), (12, 5), queries=12, trailing=12, kv_heads=8, dim=128),
    "long tree": Case((20_001, 77), (32, 9), queries=32, trailing=32, kv_heads=8, dim=128),
}


def coded(cases):
    return {
        f"{name}, {code}": dataclasses.replace(case, code=code) for name, case in cases.items() for code in LARGEST_CODE
    }


def assert_matches_reference(out, queries, pool, view, scale=None):
    expected = np.asarray(jax.jit(reference.attend)(queries, pool, LAYER, view, scale))
    assert out.dtype == queries.dtype
    error = np.linalg.norm(np.asarray(out, np.float32) - expected, axis=-1)
    assert np.all(error <= TOLERANCE[queries.dtype.name] * np.linalg.norm(expected, axis=-1))


@pytest.mark.parametrize("case", named(SMALL) + named(WIDE) + named(LARGE, pytest.mark.gpu))
def test_xla_matches_reference(case):
    queries, pool, view = case.build()
    assert_matches_reference(attend(queries, pool, LAYER, view, "xla", case.scale), queries, pool, view, case.scale)


@pytest.mark.parametrize("case", named(coded(SMALL), pytest.mark.slow) + named(coded(WIDE | LARGE), pytest.mark.gpu))
def test_xla_matches_reference_over_a_quantized_pool(case):
    test_xla_matches_reference(case)


@pytest.mark.parametrize("case", named(SMALL | coded({"tree": SMALL["tree"]})))
def test_xla_matches_reference_in_float32(case):
    test_xla_matches_reference(dataclasses.replace(case, dtype="float32", dim=24))


ODD = {
    f"{name}, heads of 22 in float32": dataclasses.replace(case, dtype="float32", dim=22)
    for name, case in SMALL.items()
}


@pytest.mark.native
@pytest.mark.parametrize(
    "case", named(SMALL | SEVENS | ODD | coded(SMALL)) + named(WIDE | LARGE | coded(WIDE), pytest.mark.slow)
)
def test_native_matches_reference(case):
    queries, pool, view = case.build()
    assert_matches_reference(attend(queries, pool, LAYER, view, "native", case.scale), queries, pool, view, case.scale)


@pytest.mark.native
@pytest.mark.parametrize("case", named(ODD))
def test_native_adds_a_bias_by_distance_as_xla_does(case):
    queries, pool, view = case.build()
    bias = 3 * np.random.default_rng(0).standard_normal((queries.shape[2], 50), np.float32)
    found, expected = (attend(queries, pool, LAYER, view, backend, None, None, bias) for backend in ("native", "xla"))
    np.testing.assert_allclose(found, expected, atol=2e-5)


def gather_in_python(source, indices, keys, values):
    """The interpreter has no PTX. A `source` that is one head of a layer hides how far apart its pages lie."""
    at = indices[...].reshape(keys.shape[:2])
    per_page = math.prod(source.ref.shape[2:-1])
    for kind, target in enumerate([keys, values]):
        target[...] = jnp.where(at[..., None] < 0, 0, source[...][at // per_page, kind, at % per_page])


@contextlib.contextmanager
def interpreted():
    if device_profile().is_hopper:
        yield
        return
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter runs this kernel from JAX 0.12 on")
    with (
        mock.patch.multiple(gather, start_gather=gather_in_python, finish_gather=plgpu.commit_smem),
        mock.patch.object(l2, "bring_near", lambda vector: None),
        mock.patch.object(sm90, "overlaid", lambda *groups: groups),
        mock.patch.object(registers, "put_rows", put_rows),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield


@pytest.mark.parametrize("backend", ["xla", "mosaic", NATIVE])
@pytest.mark.parametrize(
    "case",
    named({name: SMALL[name] for name in ("step", "tree")})
    + named(WIDE | SEVENS | coded({"steps": WIDE["many pages to a block"]}), pytest.mark.gpu),
)
def test_sink_logits_match_reference(case, backend):
    queries, pool, view = case.build()
    sinks = np.linspace(-4, 12, queries.shape[2], dtype=np.float32)
    with interpreted() if backend == "mosaic" else contextlib.nullcontext():
        out = np.asarray(attend(queries, pool, LAYER, view, backend, case.scale, sinks), np.float32)
    expected = np.asarray(jax.jit(reference.attend)(queries, pool, LAYER, view, case.scale, sinks))
    error = np.linalg.norm(out - expected, axis=-1)
    assert np.all(error <= TOLERANCE[case.dtype] * np.linalg.norm(expected, axis=-1) + 1e-6)


@pytest.mark.parametrize("case", named(SMALL) + named(SEVENS, pytest.mark.slow) + named(WIDE | LARGE, pytest.mark.gpu))
def test_mosaic_matches_reference(case):
    queries, pool, view = case.build()
    with interpreted():
        out = attend(queries, pool, LAYER, view, "mosaic", case.scale)
    assert_matches_reference(out, queries, pool, view, case.scale)


@pytest.mark.parametrize(
    "case", named(coded(SMALL | SEVENS), pytest.mark.slow) + named(coded(WIDE | LARGE), pytest.mark.gpu)
)
def test_mosaic_matches_reference_over_a_quantized_pool(case):
    test_mosaic_matches_reference(case)


@pytest.mark.parametrize(
    ("queries", "code"),
    [(1, None), (20, None), (1, "float8_e4m3fn"), (20, "int8")],
    ids=["one warpgroup", "two warpgroups", "narrow", "wide"],
)
def test_mosaic_reuses_its_page_buffers_in_an_unsplit_context(queries, code, monkeypatch):
    pretend_device(monkeypatch, sms=0)
    test_mosaic_matches_reference(Case((470,), (queries,), queries=queries, code=code))


@pytest.mark.parametrize("name", ["step", "tree", "step in groups of 7", "step, int8", "tree, float8_e4m3fn"])
def test_mosaic_lowers_for_cuda(name):
    queries, pool, view = (SMALL | SEVENS | coded(SMALL))[name].build()
    lowered = attend.trace(queries, pool, LAYER, view, "mosaic").lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()


@pytest.mark.parametrize("code", LARGEST_CODE)
def test_mosaic_objects_to_a_quantized_pool_only_for_its_shape(code):
    def objection(page_size, dim):
        return choose_attention("mosaic", jax.eval_shape(lambda: Pool.create(1, 1, 1, page_size, dim, code))).reason

    assert objection(PAGE_SIZE, 128) == objection(PAGE_SIZE, 256) == ""
    assert "head size" in objection(PAGE_SIZE, 96) and "slots" in objection(16, 128)


@pytest.mark.parametrize("trailing", [5, 32, 64, 90])
def test_page_masks_mean_what_the_view_means(trailing):
    rng = np.random.default_rng(0)
    prefix = jnp.arange(2 * PAGE_SIZE)
    mask = pack(jnp.asarray(rng.random((len(prefix), 4, trailing)) < 0.7))
    view = View(jnp.zeros((len(prefix), 1), int), prefix, jnp.asarray(rng.integers(0, trailing + 1, len(prefix))), mask)
    masks, _ = jax.jit(page_masks, static_argnums=(1, 2))(view, 1, 4)
    words = np.asarray(masks)[:, 0, 1:].reshape(len(prefix), -1, 4).swapaxes(1, 2)
    expected = np.asarray(pack(visible(view, jnp.arange(PAGE_SIZE + 32 * words.shape[-1]))))
    np.testing.assert_array_equal(words[:PAGE_SIZE], expected[:PAGE_SIZE, :, :-2])
    np.testing.assert_array_equal(words[PAGE_SIZE:], expected[PAGE_SIZE:, :, 2:])


def test_causal_tiles_skip_later_pages_and_mask_only_the_diagonal():
    _, _, view = Case((128,), (256,), queries=256).build()
    _, bounds = page_masks(view, group=1, tile=64)
    np.testing.assert_array_equal(bounds[0, :, 1:3], [[2, 3], [3, 4], [4, 5], [5, 6]])


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["xla", "mosaic", NATIVE])
@pytest.mark.parametrize("code", [None, "int8"])
def test_highest_pages_of_a_pool_past_32_bit_offsets(backend, code):
    queries, small, view = Case((300, 70), (4, 4), queries=4, kv_heads=8, dim=128, code=code).build()
    skipped = 2**32 // small.data[0, 0].size

    @jax.jit
    def enlarge(array):
        return jnp.pad(array, [(0, 0), (skipped, 0)] + [(0, 0)] * (array.ndim - 2), constant_values=jnp.nan)

    out = attend(queries, jax.tree.map(enlarge, small), LAYER, view.replace(table=view.table + skipped), backend)
    assert_matches_reference(out, queries, small, view)
