"""Where compressed-tensors keeps a matrix of 4-bit or 8-bit integers.

Its codes and zeros are signed. To pack them into words, it first adds half of their range.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, Int8

from specjax.checkpoint.quantized.forms import CompressedIntegers, scheme_of
from specjax.checkpoint.quantized.pieces import INDICES, SIGNED_BYTES, WORDS, Pieces
from specjax.checkpoint.quantized.tensor import AnyArray, Codes, QuantizedTensor, fields_of
from specjax.checkpoint.tensor import FLOATS, Tensor
from specjax.kernels.matmul.quantized import Scheme

_ZEROS = "weight_zero_point"
_INT4_OFFSET = 8  # the 4-bit schemes count codes and zeros from 0


def compressed_integers(pieces: Pieces, forms: Sequence[CompressedIntegers]) -> QuantizedTensor:
    """`forms` are the config groups that it may belong to. They are all packed, or none is."""
    if forms[0].packed:
        codes = pieces.take("weight_packed", WORDS)
        rows, inputs = map(int, pieces.take("weight_shape", INDICES, (2,)).read())
        forms = [form for form in forms if codes.shape == (rows, _words(inputs, form.bits))]
    else:
        codes = pieces.take("weight", SIGNED_BYTES)
        rows, inputs = codes.shape
    if not forms:
        raise pieces.error("weight_packed", f"is {list(codes.shape)}, which fits no num_bits for {[rows, inputs]}")
    if inputs % 2:
        raise pieces.error("weight", f"has {inputs} inputs, and a quantized matrix needs an even number")
    form = _form_of(pieces, forms, rows, inputs)
    scales = pieces.take("weight_scale", FLOATS, *_scale_shapes(form, rows, inputs))
    groups = scales.shape[1] if len(scales.shape) == 2 else 1
    zeros = _take_zeros(pieces, form, scales.shape)
    order = pieces.act_order("weight_g_idx", inputs, inputs // groups)
    scheme: Scheme = "int4-f32" if form.bits == 4 and scales.dtype == np.float32 else scheme_of(form)

    def by_row(array: AnyArray) -> np.ndarray:
        return np.broadcast_to(np.asarray(array, np.float32).reshape(-1, groups), (rows, groups))

    def read() -> Codes:
        signed = _signed(codes.read(), form.bits, inputs) if form.packed else jnp.asarray(codes.read())
        signed = signed if order is None else signed[:, order]
        wide_scales = by_row(scales.read())
        wide_zeros = by_row(np.zeros(groups) if zeros is None else _read_zeros(zeros, form.bits, rows))
        if form.symmetric and wide_zeros.any():
            raise pieces.error(_ZEROS, "is not zero, though its quantization_config says symmetric")
        if form.bits == 8:
            return Codes((signed, wide_scales, None if form.symmetric else wide_zeros), order)
        if scheme == "int4" and np.abs(wide_scales).max() > np.finfo(np.float16).max:
            raise pieces.error("weight_scale", "is too large for the float16 scales of int4")
        unsigned = (signed + _INT4_OFFSET).astype(jnp.uint8)
        wide_zeros = wide_zeros + _INT4_OFFSET
        if unsigned.max() > 15 or wide_zeros.min() < 0 or wide_zeros.max() > 15:
            raise pieces.error("weight", "has codes or zeros that do not fit 4 bits")
        return Codes((unsigned, wide_scales, wide_zeros if scheme == "int4" else wide_zeros.astype(np.uint8)), order)

    return pieces.matrix((rows, inputs), scheme, groups, read)


def _form_of(pieces: Pieces, forms: Sequence[CompressedIntegers], rows: int, inputs: int) -> CompressedIntegers:
    """Of several that its tensors fit, the one that can hold what any of them would."""
    shape = pieces.peek("weight_scale").shape
    fitting = [form for form in forms if shape in _scale_shapes(form, rows, inputs)]
    if not fitting:
        raise pieces.misfit("weight_scale")
    has_zeros = pieces.has(_ZEROS)
    return max(fitting, key=lambda form: (form.symmetric != has_zeros, form.bits))


def _scale_shapes(form: CompressedIntegers, rows: int, inputs: int) -> list[tuple[int, ...]]:
    if form.group_size is None:
        return [(rows, 1), (1,), ()]
    groups, rest = divmod(inputs, min(form.group_size, inputs))
    return [] if rest else [(rows, groups)]


def _take_zeros(pieces: Pieces, form: CompressedIntegers, shape: tuple[int, ...]) -> Tensor | None:
    """`shape` is the scales'. Early releases packed no zeros, and saved those of symmetric weights too."""
    if form.symmetric and not pieces.has(_ZEROS):
        return None
    if len(shape) == 2 and pieces.peek(_ZEROS).dtype in WORDS:
        return pieces.take(_ZEROS, WORDS, (_words(shape[0], form.bits), shape[1]))
    return pieces.take(_ZEROS, SIGNED_BYTES, shape)


def _read_zeros(zeros: Tensor, bits: int, rows: int) -> AnyArray:
    """A word of zeros runs down the rows, where a word of codes runs along one."""
    return _signed(zeros.read().T, bits, rows).T if zeros.dtype in WORDS else zeros.read()


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


@functools.partial(jax.jit, static_argnames=("bits", "count"))
def _signed(words: Int[Array | np.ndarray, "N words"], bits: int, count: int) -> Int8[Array, "N count"]:
    return (fields_of(words, bits)[:, :count].astype(jnp.int32) - 2 ** (bits - 1)).astype(jnp.int8)
