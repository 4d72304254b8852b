"""The gated norm as one kernel. XLA takes three or four. A block takes a few groups of one token."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental.pallas as pl
import jax.experimental.pallas.mosaic_gpu as plgpu
from jax import lax
from jaxtyping import Array, Float

from specjax.kernels.lowering_cache import lowered_once
from specjax.kernels.recurrent.sm90.lines import PARAMS, dot, inverse_root, load_wide, silu
from specjax.kernels.recurrent.tokens import GatedNorm
from specjax.kernels.sm90 import Ref, store_anyhow

_MANY = 4096  # groups, from which a block takes several, as starting it costs more than a group does


def launch_norm(x: Float[Array, "B Q groups size"], norm: GatedNorm) -> Float[Array, "B Q groups size"]:
    batch, count, groups, size = x.shape
    together = math.gcd(groups, 4) if batch * count * groups >= _MANY and size <= 256 else 1

    def kernel(x: Ref, norm: Any, out: Ref) -> None:
        token = lax.axis_index("row"), lax.axis_index("token")
        own = [lax.axis_index("groups") * together + member for member in range(together)]
        loaded = [(load_norm(norm, token, group, size), load_wide(x.at[*token, group])) for group in own]
        for group, (normed, y) in zip(own, loaded, strict=True):
            store_anyhow(out.at[*token, group], normed(y))

    return plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(x.shape, norm.gate.whole.dtype),
        grid=(batch, count, groups // together),
        grid_names=("row", "token", "groups"),
        kernel_name="gated_norm",
        compiler_params=PARAMS.replace(unsafe_no_auto_barriers=True),  # nothing is read back
    )(x, norm)


gated_norm = lowered_once()(launch_norm)  # which cannot be called inside another such function


def load_norm(norm: Any, token: tuple[Any, Any], group: Array, size: int) -> Callable[[Array], Float[Array, " size"]]:
    """From a `GatedNorm` of references, the function for one group. Its loads can be under way before it is called."""
    scale = load_wide(norm.weight if norm.weight.shape == (size,) else norm.weight.at[pl.ds(group * size, size)])
    gate = load_wide(norm.gate.whole.at[*token, pl.ds(norm.gate.start + group * size, size)])

    def normed(y: Float[Array, " size"]) -> Float[Array, " size"]:
        y = y * silu(gate) if norm.gate_first else y
        y = y * inverse_root(dot(y, y), y, 1 / size, norm.eps) * scale
        return (y if norm.gate_first else y * silu(gate)).astype(norm.gate.whole.dtype)

    return normed
