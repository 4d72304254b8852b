"""How a converted folder keeps a quantized matrix: as plain tensors, in a form that no kernel has a say in."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from specjax.checkpoint.quantized.tensor import Codes, QuantizedTensor, fields_of
from specjax.checkpoint.tensor import FLOATS, Tensor
from specjax.kernels.matmul.rounding import SCHEMES


def entry_of(tensor: QuantizedTensor) -> dict[str, str]:
    """What the manifest says of it."""
    return {"scheme": tensor.scheme, "dtype": tensor.dtype.name}


def to_pieces(name: str, tensor: QuantizedTensor) -> dict[str, Tensor]:
    """This reads it."""
    (codes, scales, zeros), order = jax.device_get(tensor.read_codes())
    arrays = {
        "codes": codes.view(np.uint8) if zeros is None else codes[:, 0::2] | codes[:, 1::2] << 4,
        "scales": scales,
        "zeros": None if zeros is None else zeros.astype(np.uint8),
        "order": order,
    }
    return {
        f"{name}.{piece}": Tensor(array.shape, array.dtype, np.ascontiguousarray(array).__getitem__)
        for piece, array in arrays.items()
        if array is not None
    }


def from_pieces(name: str, entry: Mapping[str, str], tensors: dict[str, Tensor]) -> QuantizedTensor:
    """Takes its pieces out of `tensors`. Raises a `LookupError` or a `ValueError` if they are damaged."""
    scheme, dtype = SCHEMES[SCHEMES.index(entry["scheme"])], {kind.name: kind for kind in FLOATS}[entry["dtype"]]
    codes, scales = tensors.pop(f"{name}.codes"), tensors.pop(f"{name}.scales")
    zeros, order = tensors.pop(f"{name}.zeros") if scheme == "int4" else None, tensors.pop(f"{name}.order", None)
    rows, groups = scales.shape
    inputs = codes.shape[1] * (2 if zeros else 1)
    if codes.shape[0] != rows or inputs % groups or (zeros or scales).shape != scales.shape:
        raise ValueError(f"the pieces of {name} do not fit together")

    def read() -> Codes:
        columns = order.read() if order else None
        if zeros:
            return Codes((fields_of(codes.read(), 4), scales.read(), zeros.read().astype(np.float32)), columns)
        kind = np.dtype(np.int8 if scheme == "int8" else jnp.float8_e4m3fn)
        return Codes((codes.read().view(kind), scales.read(), None), columns)

    return QuantizedTensor((rows, inputs), dtype, scheme=scheme, groups=groups, read_codes=read)
