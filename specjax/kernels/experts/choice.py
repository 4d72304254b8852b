"""Whether a layer's router and its experts take the Hopper kernels. The number of tokens plays no part."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend, Choice, choose_kernel, dtype_objection
from specjax.kernels.experts.parts import Projection
from specjax.kernels.matmul.quantized import QuantizedMatrix

_KERNEL_SCHEMES = ("mxfp4", "int8", "fp8", "int4")
_MOST_ROUTED = 1024  # experts, whose ids take the place of a score's last bits
_WIDEST = 8192  # of the tokens that the router keeps in shared memory
_MOST_BLOCKS = 8  # of a cluster
_LONGEST_SEGMENT = 1024


def choose_experts(backend: Backend, dtype: DTypeLike, up: Projection, down: Projection) -> Choice:
    """For both matmuls at once. `dtype` is that of the tokens, and the weights may be abstract."""
    objection = dtype_objection(dtype) or _objection(dtype, up) or _objection(dtype, down)
    return choose_kernel(backend, objection, has_native=True)


def choose_router(backend: Backend, dtype: DTypeLike, weight: Float[Array, "E K"]) -> Choice:
    return choose_kernel(backend, dtype_objection(dtype) or _router_objection(dtype, weight))


def router_blocks(inputs: int) -> int:
    """Those that share a token's inputs. They fix the order of its sums, so they follow the weight alone."""
    return max(blocks for blocks in range(1, _MOST_BLOCKS + 1) if inputs % (64 * blocks) == 0)


def _objection(dtype: DTypeLike, projection: Projection) -> str | None:
    weight = projection.weight
    inputs = weight.shape[1]
    if isinstance(weight, QuantizedMatrix) and weight.kind not in _KERNEL_SCHEMES:
        return f"it reads mxfp4, int8, fp8 and int4, not {weight.kind}"
    if inputs % 64:
        return f"it needs a multiple of 64 inputs, not {inputs}"
    if not isinstance(weight, QuantizedMatrix):
        return None if weight.dtype == dtype else f"it needs weights in {jnp.dtype(dtype)}"
    group = inputs // weight.scales.shape[0]
    if weight.kind == "mxfp4" and group != 32:
        return f"it needs a scale for each 32 inputs, not {group}"
    if group not in (32, 64, 128, inputs):
        return f"it needs a scale for each row, or for each 32, 64 or 128 inputs, not {group}"
    return None


def _router_objection(dtype: DTypeLike, weight: Float[Array, "E K"]) -> str | None:
    experts, inputs = weight.shape
    if weight.dtype != dtype:
        return f"it needs weights in {jnp.dtype(dtype)}"
    if experts > _MOST_ROUTED:
        return f"it takes up to {_MOST_ROUTED} experts, not {experts}"
    if inputs % 64 or inputs > _WIDEST:
        return f"it needs a multiple of 64 inputs, up to {_WIDEST}, not {inputs}"
    if inputs // router_blocks(inputs) > _LONGEST_SEGMENT:
        return f"it cannot cut {inputs} inputs into {_MOST_BLOCKS} or fewer equal runs of up to {_LONGEST_SEGMENT}"
    return None
