"""How a converted folder keeps a quantized matrix: as plain tensors, in a form that no kernel has a say in."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoint.quantized.tensor import Codes, QuantizedTensor, fields_of
from specjax.checkpoint.tensor import FLOATS, Tensor
from specjax.kernels.matmul.quantized import CODE_BITS, CODE_DTYPES
from specjax.kernels.matmul.rounding import FLOAT4_GROUPS, SCHEMES

# The piece beside codes and scales.
_THIRD = {"int4": "zeros", "int4-f32": "zeros", "int8-asym": "zeros", "nvfp4": "global_scales"}


def entry_of(tensor: QuantizedTensor) -> dict[str, str]:
    """What the manifest says of it."""
    return {"scheme": tensor.scheme, "dtype": tensor.dtype.name}


def to_pieces(name: str, tensor: QuantizedTensor) -> dict[str, Tensor]:
    """This reads it."""
    (codes, scales, third), order = jax.device_get(tensor.read_codes())
    arrays = {
        "codes": codes.view(np.uint8) if CODE_BITS[tensor.scheme] == 8 else codes[:, 0::2] | codes[:, 1::2] << 4,
        "scales": scales.view(np.uint8) if tensor.scheme in FLOAT4_GROUPS else scales,
        "order": order,
    }
    if tensor.scheme == "nvfp4":
        arrays["global_scales"] = third[:, :1]
    elif third is not None:
        arrays["zeros"] = third.astype(codes.dtype)
    return {
        f"{name}.{piece}": Tensor(array.shape, array.dtype, np.ascontiguousarray(array).__getitem__)
        for piece, array in arrays.items()
        if array is not None
    }


def from_pieces(name: str, entry: Mapping[str, str], tensors: dict[str, Tensor]) -> QuantizedTensor:
    """Takes its pieces out of `tensors`. Raises a `LookupError` or a `ValueError` if they are damaged."""
    scheme = SCHEMES[SCHEMES.index(entry["scheme"])]
    dtype = {kind.name: kind for kind in FLOATS}[entry["dtype"]]
    codes = tensors.pop(f"{name}.codes")
    scales = tensors.pop(f"{name}.scales")
    third = tensors.pop(f"{name}.{_THIRD[scheme]}") if scheme in _THIRD else None
    order = tensors.pop(f"{name}.order", None)
    rows, groups = scales.shape
    inputs = codes.shape[1] * 8 // CODE_BITS[scheme]
    third_fits = third is None or third.shape == (rows, 1 if scheme == "nvfp4" else groups)
    scales_fit = (scales.dtype == np.uint8) == (scheme in FLOAT4_GROUPS)
    if codes.shape[0] != rows or inputs % groups or not third_fits or not scales_fit:
        raise ValueError(f"the pieces of {name} do not fit together")
    third_dtype = np.uint8 if scheme == "int4-f32" else np.float32

    def read() -> Codes:
        unpacked = (
            fields_of(codes.read(), 4) if CODE_BITS[scheme] == 4 else codes.read().view(CODE_DTYPES[scheme]),
            scales.read().view(jnp.float8_e4m3fn) if scheme == "nvfp4" else scales.read(),
            None if third is None else np.broadcast_to(third.read().astype(third_dtype), scales.shape),
        )
        return Codes(unpacked, order.read() if order else None)

    return QuantizedTensor((rows, inputs), dtype, scheme=scheme, groups=groups, read_codes=read)
