"""Rotating and storing, on each back end, against complex numbers. Without a Hopper GPU the kernel is interpreted."""

import dataclasses

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
import pytest

from specjax.kernels.device import device_profile
from specjax.kernels.norm import Norm
from specjax.paged_attention.attention import ReadOnlyCache, store
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.pages import PAGE_SIZE, pages_for
from specjax.paged_attention.pool import Pool
from tests.parameters import NATIVE, named

LAYER = 1
jitted = jax.jit(store, static_argnames="backend", donate_argnames="pool")


@dataclasses.dataclass(frozen=True)
class Case:
    tokens: tuple[int, int]
    kv_heads: int = 2
    group: int = 4
    dim: int = 128
    dtype: str = "bfloat16"
    angles: tuple[int, int] | None = None  # fewer than the tokens, if those share them
    rotary: int | None = None  # if only the first of a head's elements rotate

    def build(self):
        rng, count = np.random.default_rng(0), np.prod(self.tokens)
        fused = rng.standard_normal((*self.tokens, self.kv_heads * (self.group + 2), self.dim), np.float32)
        half = (self.dim if self.rotary is None else self.rotary) // 2
        angles = rng.uniform(0, 7, (*(self.angles or self.tokens), 1, half)).astype(np.float32)
        heads = Heads(jnp.asarray(fused, self.dtype), jnp.cos(angles), jnp.sin(angles), self.kv_heads)
        pages = 2 + pages_for(count, PAGE_SIZE)
        data = rng.standard_normal((3, pages, 2, self.kv_heads, PAGE_SIZE, self.dim), np.float32)
        addresses = rng.permutation(pages * PAGE_SIZE)[:count].reshape(self.tokens)
        return heads, Pool(jnp.asarray(data, self.dtype)), jnp.int32(LAYER), jnp.asarray(addresses)


SMALL = {
    "step": Case((1, 1)),
    "rows at one position each": Case((2, 3), kv_heads=1, group=3, dim=64, dtype="float16", angles=(2, 1)),
    "partial RoPE": Case((1, 2), kv_heads=1, group=1, rotary=96),
    "no RoPE": Case((1, 1), kv_heads=1, group=1, rotary=0),
}
LARGE = {
    "tree": Case((3, 32), kv_heads=8),
    "groups of 7": Case((2, 5), kv_heads=4, group=7),
    "no groups": Case((64, 1), kv_heads=5, group=1, dim=64),
    "heads of 256": Case((2, 5), dim=256, group=2),
    "half of each head, in groups of 16": Case((2, 5), group=16, rotary=64),
    "the least that rotates": Case((2, 5), dim=64, rotary=16),
    "prefill": Case((1, 2048), kv_heads=8),
}


def assert_stored(queries, data, heads, before, addresses):
    """Rotated heads are within one rounding. Values, and every other slot of the pool, are exact."""
    fused, kv_heads = np.asarray(heads.fused).astype(np.float64), heads.kv_heads
    real, imaginary, rest = np.split(fused, [heads.cos.shape[-1], 2 * heads.cos.shape[-1]], axis=-1)
    turned = (real + 1j * imaginary) * (np.asarray(heads.cos) + 1j * np.asarray(heads.sin))
    expected = np.concatenate([turned.real, turned.imag, rest], axis=-1)[:, :, :-kv_heads]
    data, (page, slot) = np.asarray(data).astype(np.float64), np.divmod(np.asarray(addresses), PAGE_SIZE)
    found = np.concatenate([np.asarray(queries).astype(np.float64), data[LAYER, page, 0, :, slot]], axis=2)
    assert queries.dtype == heads.fused.dtype
    np.testing.assert_allclose(found, expected, rtol=float(jnp.finfo(queries.dtype).eps) / 2, atol=1e-6)
    before[LAYER, page, 0, :, slot], before[LAYER, page, 1, :, slot] = found[:, :, -kv_heads:], fused[:, :, -kv_heads:]
    np.testing.assert_array_equal(data, before)


@pytest.mark.parametrize("backend", ["xla", "mosaic", NATIVE])
@pytest.mark.parametrize("case", named(SMALL) + named(LARGE, pytest.mark.gpu))
def test_heads_are_rotated_and_only_their_slots_change(case, backend):
    interpret = None if device_profile().is_hopper else plgpu.InterpretGPUParams(detect_races=True)
    heads, pool, layer, addresses = case.build()
    before = np.asarray(pool.data).astype(np.float64)
    with plgpu.force_gpu_interpret_mode(interpret):
        queries, pool = jitted(heads, pool, layer, addresses, backend)
    assert_stored(queries, pool.data, heads, before, addresses)


@pytest.mark.native
@pytest.mark.parametrize("case", named(LARGE) + named({"odd sizes": Case((2, 3), dim=22, rotary=10, dtype="float32")}))
def test_the_native_kernel_at_every_size(case):
    test_heads_are_rotated_and_only_their_slots_change(case, "native")


@pytest.mark.parametrize("case", named(SMALL))
def test_the_kernel_lowers_for_cuda_and_writes_in_place(case):
    text = jitted.trace(*case.build(), "mosaic").lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "output_operand_alias<" in text


@pytest.mark.gpu
def test_highest_pages_of_a_pool_past_32_bit_offsets():
    heads, small, layer, addresses = Case((2, 4), kv_heads=8).build()
    skipped, before = 2**32 // small.data[: LAYER + 1, 0].size, np.asarray(small.data).astype(np.float64)
    pool = Pool(jax.jit(lambda data: jnp.pad(data, [(0, 0), (skipped, 0)] + [(0, 0)] * 4))(small.data))
    queries, pool = jitted(heads, pool, layer, addresses + skipped * PAGE_SIZE, "mosaic")
    assert_stored(queries, jax.jit(lambda data: data[:, skipped:])(pool.data), heads, before, addresses)


@pytest.mark.parametrize("backend", ["mosaic", NATIVE])
@pytest.mark.parametrize("case", named(SMALL)[1:3] + named(LARGE, pytest.mark.gpu))
def test_the_kernel_norms_queries_and_keys_as_xla_does(case, backend):
    interpret = None if device_profile().is_hopper else plgpu.InterpretGPUParams(detect_races=True)
    heads, pool, layer, addresses = case.build()
    scales = jnp.asarray(np.random.default_rng(1).uniform(0.5, 2, (2, case.dim)), case.dtype)
    heads = heads.replace(fused=3 * heads.fused, norms=(Norm(scales[0], 0.5), Norm(scales[1], 2.0, zero_centered=True)))
    expected = jitted(heads, jax.tree.map(jnp.copy, pool), layer, addresses, "xla")
    with plgpu.force_gpu_interpret_mode(interpret):
        found = jitted(heads, pool, layer, addresses, backend)
    for one, other in zip(*(jax.tree.leaves(jax.device_get(each)) for each in (found, expected)), strict=True):
        one, other = one.astype(np.float32), other.astype(np.float32)
        errors = np.linalg.norm(one - other, axis=-1) / np.linalg.norm(other, axis=-1)
        assert errors.max() <= jnp.finfo(case.dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("case", named({name: LARGE[name] for name in ("prefill", "no groups")}))
def test_a_second_pass_norms_its_queries_to_the_same_bits(case):
    heads, pool, layer, addresses = case.build()
    norm = Norm(jnp.asarray(np.random.default_rng(1).uniform(0.5, 2, case.dim), case.dtype), 1e-6)
    heads = heads.replace(norms=(norm, norm))
    again = jax.jit(ReadOnlyCache.rotated_queries)(ReadOnlyCache(pool, None, "mosaic"), heads)
    first, _ = jitted(heads, pool, layer, addresses, "mosaic")
    assert np.asarray(again).tobytes() == np.asarray(first).tobytes()
