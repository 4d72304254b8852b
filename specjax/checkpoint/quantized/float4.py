"""Where compressed-tensors, Model Optimizer and gpt-oss keep MXFP4 and NVFP4 matrices.

All three put two codes in a byte, the even input's in the low four bits.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np

from specjax.checkpoint.quantized.pieces import BYTES, FLOAT8, Pieces
from specjax.checkpoint.quantized.tensor import Codes, QuantizedTensor, fields_of
from specjax.checkpoint.tensor import FLOATS, Tensor
from specjax.kernels.matmul.float4 import E8M0_NAN
from specjax.kernels.matmul.quantized import Scheme
from specjax.kernels.matmul.rounding import FLOAT4_GROUPS

_BLOCK_BYTES = FLOAT4_GROUPS["mxfp4"] // 2


def compressed_float4(pieces: Pieces, schemes: Sequence[Scheme]) -> QuantizedTensor:
    """`schemes` are those that its config has."""
    if "nvfp4" in schemes and ("mxfp4" not in schemes or pieces.has("weight_global_scale")):
        return _nvfp4(pieces, "weight_packed", "weight_global_scale", np.reciprocal)
    codes, shape = _take_codes(pieces, "weight_packed", "mxfp4")
    return _mxfp4(pieces, codes, "weight_scale", shape)


def modelopt_float4(pieces: Pieces) -> QuantizedTensor:
    return _nvfp4(pieces, "weight", "weight_scale_2", np.positive)


def gpt_oss_experts(pieces: Pieces, name: str) -> QuantizedTensor:
    """One matrix, with the rows of one expert after those of another."""
    leaf = f"{name}_blocks"
    shape = pieces.peek(leaf).shape[:-1]
    if len(shape) != 3 or not all(shape):
        raise pieces.misfit(leaf)
    return _mxfp4(pieces, pieces.take(leaf, BYTES, (*shape, _BLOCK_BYTES)), f"{name}_scales", shape)


def _take_codes(pieces: Pieces, leaf: str, scheme: Scheme) -> tuple[Tensor, tuple[int, int]]:
    """With the shape that their scales must have."""
    codes = pieces.take(leaf, BYTES)
    rows, pairs = codes.shape
    groups, rest = divmod(2 * pairs, FLOAT4_GROUPS[scheme])
    if rest:
        raise pieces.error(leaf, f"has {2 * pairs} inputs, which are not whole groups of {FLOAT4_GROUPS[scheme]}")
    return codes, (rows, groups)


def _mxfp4(pieces: Pieces, codes: Tensor, scales_leaf: str, shape: tuple[int, ...]) -> QuantizedTensor:
    scales = pieces.take(scales_leaf, BYTES, shape)
    groups = shape[-1]
    rows = math.prod(shape[:-1])

    def read() -> Codes:
        exponents = scales.read().reshape(rows, groups)
        if np.any(exponents == E8M0_NAN):
            raise pieces.error(scales_leaf, "holds NaN")
        return Codes((fields_of(codes.read().reshape(rows, -1), 4), exponents, None))

    return pieces.matrix((rows, groups * FLOAT4_GROUPS["mxfp4"]), "mxfp4", groups, read)


def _nvfp4(
    pieces: Pieces, codes_leaf: str, global_leaf: str, as_factor: Callable[[np.ndarray], np.ndarray]
) -> QuantizedTensor:
    """compressed-tensors divides by its global scale, and Model Optimizer multiplies. `as_factor` says which."""
    codes, shape = _take_codes(pieces, codes_leaf, "nvfp4")
    scales = pieces.take("weight_scale", FLOAT8, shape)
    global_scale = pieces.take(global_leaf, FLOATS, (), (1,))

    def read() -> Codes:
        stored = global_scale.read().astype(np.float32)
        with np.errstate(divide="ignore", over="ignore"):
            factor = as_factor(stored)
        if not np.isfinite([stored, factor]).all():
            raise pieces.error(global_leaf, f"is {stored.item()}, which gives no finite weights")
        return Codes((fields_of(codes.read(), 4), scales.read(), np.broadcast_to(factor, shape)))

    return pieces.matrix((shape[0], 2 * codes.shape[1]), "nvfp4", shape[1], read)
