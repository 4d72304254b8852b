"""Kernels are lowered for CUDA as on a GPU, and never run. The shapes are this file's own, as jits remember them."""

import re

import jax
import jax.numpy as jnp
import pytest

from specjax.kernels import lowering_cache
from specjax.kernels.lowering_workers import LoweringWorkers
from specjax.kernels.matmul.rounding import pack
from specjax.kernels.matmul.sm90 import dense, quantized
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.heads import Heads
from specjax.paged_attention.pool import LARGEST_CODE, Pool
from tests.devices import pretend_device


@pytest.fixture
def kept(tmp_path, monkeypatch):
    pretend_device(monkeypatch, platform="gpu")
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    lowering_cache._exported.cache_clear()
    yield tmp_path / "specjax-kernels"
    jax.config.update("jax_compilation_cache_dir", before)


def as_a_new_process(function, *arrays, **settings):
    lowering_cache._exported.cache_clear()
    function.clear_cache()
    return function.trace(*arrays, **settings).lower(lowering_platforms=("cuda",)).as_text()


def test_a_function_is_traced_again_only_if_something_changed_or_its_file_is_damaged(kept, monkeypatch):
    traced = []

    @lowering_cache.lowered_once("factor")
    def scale(x, *, factor):
        traced.append(factor)
        return x * factor

    def program(size=3, dtype=jnp.float32, factor=2):
        return as_a_new_process(scale, jax.ShapeDtypeStruct((size,), dtype), factor=factor)

    first = program()
    assert (program(), len(traced)) == (first, 1)

    [file] = kept.iterdir()
    file.write_bytes(file.read_bytes()[:-9])
    assert (program(), program(), len(traced)) == (first, first, 2)

    assert len({first, program(size=4), program(dtype=jnp.int32), program(factor=3)}) == 4
    monkeypatch.setattr(lowering_cache, "code_digest", lambda: b"an upgrade")
    assert (program(), len(traced)) == (first, 6)


def test_pools_that_differ_only_in_a_static_field_are_kept_apart(kept):
    read = lowering_cache.lowered_once()(lambda pool: pool.tiles(jnp.arange(2)))
    texts = {as_a_new_process(read, Pool.create(1, 1, 1, 4, 8, code)) for code in LARGEST_CODE}
    assert len(texts) == len(list(kept.iterdir())) == 2


@pytest.mark.parametrize("packed", [False, True])
def test_a_kept_kernel_gives_the_same_program(kept, packed):
    x, weight = jax.ShapeDtypeStruct((3, 256), jnp.bfloat16), jax.ShapeDtypeStruct((192, 256), jnp.bfloat16)
    module, extras = (quantized, [None] * 4) if packed else (dense, [None] * 3)
    weight = jax.eval_shape(lambda matrix: pack(matrix, "int4"), weight) if packed else weight
    first, second = (as_a_new_process(module.matmul, x, weight, *extras, gate=None, dtype=x.dtype) for _ in range(2))
    assert "mosaic_gpu" in first and first == second and len(list(kept.iterdir())) == 1
    assert not jax.config.jax_export_ignore_forward_compatibility


def test_a_pass_through_the_cache_keeps_both_kernels_and_still_writes_in_place(kept):
    @jax.jit
    def layer(pool, fused, turn, table, count):
        cache = PagedCache.extend(pool, table, "mosaic", prefix=count, live=count, mask=3)
        return cache.attend(0, Heads(fused, turn, turn, kv_heads=1))

    arrays = jnp.ones((1, 3, 7, 64), jnp.bfloat16), jnp.ones((1, 3, 1, 32)), jnp.ones((1, 1), int), jnp.ones(1, int)
    text = as_a_new_process(layer, Pool.create(1, 7, 1, 64, 64, jnp.bfloat16), *arrays)
    assert "output_operand_alias<" in text and len(list(kept.iterdir())) == 2


def test_a_worker_lowers_the_same_kernel_while_tracing_goes_on(kept, monkeypatch):
    x, weight = jax.ShapeDtypeStruct((5, 256), jnp.bfloat16), jax.ShapeDtypeStruct((192, 256), jnp.bfloat16)
    workers = LoweringWorkers(cores=2)

    def program():
        with lowering_cache.lowering_elsewhere(workers.submit):
            return as_a_new_process(dense.matmul, x, weight, None, None, None, gate=None, dtype=x.dtype)

    with monkeypatch.context() as patch:
        patch.setattr(lowering_cache, "_export", None)
        from_worker, from_disk = program(), program()
    [file] = kept.iterdir()
    file.write_bytes(b"damaged")
    assert "mosaic_gpu" in from_worker and from_worker == from_disk
    assert without_bodies(program()) == without_bodies(from_worker)

    # A worker cannot import this function, so it is lowered here.
    with lowering_cache.lowering_elsewhere(workers.submit):
        assert "multiply" in as_a_new_process(lowering_cache.lowered_once()(lambda x: x * 3), x)


def without_bodies(text):
    """They hold the names of the calls that led to them."""
    return re.sub(r'(module|kernel_hash) = ".*?(?<!\\)"', "", text)
