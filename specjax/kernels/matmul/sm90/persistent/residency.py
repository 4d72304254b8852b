"""Whether the card runs all of the kernel's blocks at once. Blocks that wait for each other need that."""

import functools
import logging

import jax
import jax.experimental.pallas.mosaic_gpu as plgpu
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.kernels.device import device_profile
from specjax.kernels.matmul.sm90.persistent import counters
from specjax.kernels.sm90 import COMPILER_PARAMS, Ref

_ARRIVED, _GAVE_UP = 0, 1
_CLUSTER = 2

_log = logging.getLogger("specjax")


@functools.cache
def objection() -> str | None:
    """Found by trying, since a card that is shared by partition may report SMs that this process does not get."""
    if jax.default_backend() != "gpu":
        return None
    blocks = device_profile().sms // _CLUSTER * _CLUSTER
    if all_run_at_once(blocks):
        return None
    reason = f"this process cannot keep {blocks} blocks on the card at once"
    _log.warning("A layer's matmuls run as separate kernels, since %s", reason)
    return reason


def all_run_at_once(blocks: int) -> bool:
    """Of blocks that take an SM each."""
    zeros = np.zeros(128, np.int32)
    # Compiled by hand, as a plain call would join whatever program is being traced.
    program = jax.jit(functools.partial(_meet, blocks=blocks)).lower(zeros).compile()
    return counters.value(np.asarray(program(zeros)), _GAVE_UP) == 0


def _meet(zeros: Int[Array, " C"], blocks: int) -> Int[Array, " C"]:
    counting = jax.new_ref(zeros)

    def kernel(_: Ref) -> None:
        counters.signal(counting, _ARRIVED)
        counters.try_waiting(counting, _ARRIVED, blocks, failures=_GAVE_UP)

    plgpu.kernel(
        kernel,
        out_type=(),
        scratch_types=[plgpu.SMEM((device_profile().shared_bytes // 1024 * 3 // 4 * 1024,), jnp.uint8)],
        grid=(blocks // _CLUSTER,),
        grid_names=("cluster",),
        cluster=(_CLUSTER,),
        cluster_names=("rank",),
        kernel_name="meet",
        compiler_params=COMPILER_PARAMS.replace(lowering_semantics=plgpu.LoweringSemantics.Lane),
    )()
    return jax.freeze(counting)
