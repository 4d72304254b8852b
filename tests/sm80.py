"""Runs and lowers the "mosaic-sm80" kernels on a machine that has no card for them."""

import contextlib
import math
import re
from unittest import mock

import jax
import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import pytest
from jax.experimental.mosaic.gpu import core

from specjax.kernels import l2, lowering_cache
from specjax.kernels.device import device_profile
from specjax.kernels.matmul.sm80 import operand, plan
from specjax.kernels.matmul.sm90 import codes
from specjax.kernels.sm80 import copies, registers
from specjax.kernels.sm80.launch import MOST_SHARED_BYTES
from specjax.paged_attention.sm80 import softmax
from tests.devices import pretend_device
from tests.kernels.test_quantized_matmul import move_bits

BACKEND = "mosaic-sm80"
ON_A_CARD = pytest.mark.gpu("sm80")
CARDS = {
    "A100": {"compute_capability": (8, 0), "sms": 108, "shared_bytes": 163 * 1024},
    "L40S": {"compute_capability": (8, 9), "sms": 142, "shared_bytes": 99 * 1024},
    "H100": {"compute_capability": (9, 0), "sms": 132, "shared_bytes": 227 * 1024},
    "B200": {"compute_capability": (10, 0), "sms": 148, "shared_bytes": 227 * 1024},
    "RTX 5090": {"compute_capability": (12, 0), "sms": 170, "shared_bytes": 99 * 1024},
}
# Pallas writes some of these whatever the card, and only the assembler would object.
_NOT_ON_AMPERE = re.compile(
    r"wgmma|cp\.async\.bulk|call @\w+tma_desc|mbarrier\.(try|arrive)|fence\.proxy|(add|sub|mul)[.\w]*\.bf16|e4m3x2"
)


@contextlib.contextmanager
def lowering_for(card, monkeypatch):
    """Yields a list that gets each kernel's code. Mosaic refuses one that takes more than 99 KB of shared memory."""
    modules = []
    serialize = core._run_serde_pass

    def note(module, **options):
        modules.append(str(module))
        return serialize(module, **options)

    pretend_device(monkeypatch, platform="gpu", **CARDS[card])
    monkeypatch.setattr(mgpu.utils, "_infer_arch", lambda: CARDS[card]["compute_capability"])
    monkeypatch.setattr(core, "_SMEM_SIZE_BOUND", MOST_SHARED_BYTES)
    monkeypatch.setattr(core, "_run_serde_pass", note)
    monkeypatch.setattr(lowering_cache, "local_cache_folder", lambda: None)
    with _own_traces():
        yield modules
    major, minor = CARDS[card]["compute_capability"]
    for module in modules:
        assert f"arch_major = {major} " in module and f"arch_minor = {minor} " in module
        assert not _NOT_ON_AMPERE.search(module)


@contextlib.contextmanager
def running():
    """On the card, or else in the interpreter. That has neither `mma` nor inline PTX, so these stand in for them."""
    if device_profile().has_mma:
        yield
        return
    if jax.__version_info__ < (0, 12):
        pytest.skip("the interpreter runs these kernels from JAX 0.12 on")
    at_once = dict.fromkeys(["end_group", "wait_for_groups", "wait_for_warpgroup"], lambda *_: None)
    with (
        mock.patch.object(plgpu, "mma", _mma),
        mock.patch.multiple(copies, start_copy=_copy, start_gather=_gather, wait_for_block=_wait_for_block, **at_once),
        mock.patch.multiple(registers, take_rows=lambda source, index, layout: source[...][index], put_rows=put_rows),
        mock.patch.object(l2, "bring_near", lambda vector: None),
        mock.patch.object(softmax, "as_left", jnp.astype),
        mock.patch.object(operand, "above_zeros", lambda x: jnp.pad(x, [(0, 8), (0, 0)])),
        mock.patch.object(plan, "_MOST_SEGMENTS", 2),  # each warpgroup holds one of XLA's few threads
        mock.patch.object(codes, "move_bits", move_bits),
        plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)),
    ):
        yield


@contextlib.contextmanager
def _own_traces():
    """What was traced for another device must not be used here, nor the other way round."""
    jax.clear_caches()
    lowering_cache._exported.cache_clear()
    try:
        yield
    finally:
        jax.clear_caches()
        lowering_cache._exported.cache_clear()


def _mma(total, left, right):
    """One input after another. The products are exact, so no compiler can change a bit of this."""
    left, right = left.astype(jnp.float32), right.astype(jnp.float32)
    return jax.lax.fori_loop(0, len(right), lambda k, total: total + left[:, k, None] * right[k], total)


def _copy(source, target, first=0, count=None, plain=False):
    index = jnp.arange(target.shape[0])
    found = source[...].at[first + index].get(mode="fill")
    target[...] = found if count is None else jnp.where(index[:, None] < count, found, 0)


def _gather(source, target, indices):
    """A `source` that is one head of a layer hides how far apart its pages lie."""
    page, slot = jnp.divmod(indices[...], math.prod(source.ref.shape[2:-1]))
    target[...] = jnp.where(page[:, None] < 0, 0, source[...][page, slot])


def _wait_for_block():
    def meet(barrier):
        plgpu.barrier_arrive(barrier)
        plgpu.barrier_wait(barrier)

    pl.run_scoped(meet, plgpu.Barrier(num_arrivals=jax.lax.axis_size("worker")), collective_axes="worker")


def put_rows(target, index, values, layout, skip=None):
    def put(row, columns, wanted):
        @pl.when((index[row] >= 0) & wanted)
        def _():
            target[index[row], *columns] = values[row, *columns]

    @pl.loop(0, len(index))
    def _(row):
        if skip is None:
            put(row, (), True)
            return
        for start in range(0, values.shape[1], 16):
            put(row, (slice(start, start + 16),), start >= skip)
