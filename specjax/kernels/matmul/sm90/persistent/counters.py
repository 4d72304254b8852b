"""Counters in global memory, by which a grid's blocks wait for each other. Pallas's semaphores span a whole system."""

from typing import Any

import jax.experimental.mosaic.gpu as mgpu
import jax.experimental.pallas.mosaic_gpu as plgpu
import numpy as np
from jaxtyping import Int

from specjax.kernels.sm90 import Ref

_STRIDE = 8  # gives each counter a sector of its own
PATIENCE = 2**24  # looks, which is some seconds on the card. Time that another process has the card does not count
# It fails the launch by a store to address zero. After a `trap`, the assembler would run matrix instructions singly.
GIVE_UP = "{.reg .u64 nowhere; mov.u64 nowhere, 0; st.volatile.global.u32 [nowhere], looks;}"
_MOMENT = 2**16


def signal(counters: Ref, index: int) -> None:
    """Count one, after what this warpgroup has written."""
    _by_one_thread(counters, index, "red.release.gpu.global.add.u32 [$0], 1;")


def wait(counters: Ref, index: int, count: int) -> None:
    """Until the counter has reached `count`. If it never does, the launch fails, and so cannot hang the card."""
    _look(counters, index, count, PATIENCE, GIVE_UP)


def try_waiting(counters: Ref, index: int, count: int, *, failures: int) -> None:
    """For a moment only. If that is not enough, it counts one in the counter `failures`."""
    offset = 4 * _STRIDE * (failures - index)
    _look(counters, index, count, _MOMENT, f"red.relaxed.gpu.global.add.u32 [$0 + {offset}], 1;")


def value(counters: Int[np.ndarray, " C"], index: int) -> int:
    return int(counters[index * _STRIDE])


def _look(counters: Ref, index: int, count: int, most_looks: int, otherwise: str) -> None:
    ptx = f"""{{
        .reg .pred done;
        .reg .u32 seen, looks;
        mov.u32 looks, 0;
    AGAIN:
        ld.acquire.gpu.global.u32 seen, [$0];
        setp.ge.u32 done, seen, {count};
        @done bra DONE;
        add.u32 looks, looks, 1;
        setp.lt.u32 done, looks, {most_looks};
        @done bra AGAIN;
        {otherwise}
    DONE:
    }}"""
    _by_one_thread(counters, index, ptx)


def _by_one_thread(counters: Ref, index: int, ptx: str) -> None:
    """It is the thread that also starts the warpgroup's copies, and waits for those to global memory."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
    def run(_: Any, counter: Any) -> None:
        with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
            mgpu.utils.inline_ptx(ptx, mgpu.utils.memref_ptr(counter))

    run(counters.at[index * _STRIDE :])
