"""Where fp8, AWQ and GPTQ checkpoints keep the codes and scales of a matrix."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.checkpoint.folder import Checkpoint, stored_dtype
from specjax.checkpoint.quantized.config import Awq, Float8, Gptq, quantization_format
from specjax.checkpoint.quantized.tensor import Codes, QuantizedTensor, fields_of
from specjax.checkpoint.tensor import FLOATS, Tensor
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import Scheme, Unpacked

# They are for engines that quantize activations, or keys and values, by scales fixed beforehand.
_UNUSED = (".input_scale", ".output_scale", ".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale")
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight neighbouring outputs lies
_WORDS = (np.dtype(np.int32),)


def with_quantized_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with one tensor, under its unquantized name, in place of the pieces of each quantized matrix."""
    if (form := quantization_format(checkpoint.config)) is None:
        return checkpoint
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.endswith(_UNUSED)}
    dtype = stored_dtype(checkpoint)
    for name, tensor in checkpoint.tensors.items():
        prefix, _, leaf = name.rpartition(".")
        pieces = _Pieces(checkpoint.name, tensors, prefix, dtype)
        if isinstance(form, Float8) and leaf == "weight" and tensor.dtype == jnp.float8_e4m3fn:
            tensors[name] = _float8(pieces, form)
        elif not isinstance(form, Float8) and leaf == "qweight":
            tensors[f"{prefix}.weight"] = _awq(pieces, form) if isinstance(form, Awq) else _gptq(pieces, form)
    return dataclasses.replace(checkpoint, tensors=tensors)


@dataclasses.dataclass(frozen=True)
class _Pieces:
    """The tensors of one layer. Each leaves the checkpoint as it is taken."""

    source: str
    tensors: dict[str, Tensor]
    prefix: str
    dtype: np.dtype

    def has(self, leaf: str) -> bool:
        return f"{self.prefix}.{leaf}" in self.tensors

    def take(self, leaf: str, dtypes: tuple[np.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
        """With no `shapes`, any matrix will do."""
        name = f"{self.prefix}.{leaf}"
        if (tensor := self.tensors.pop(name, None)) is None:
            raise CheckpointError(f"{self.source} lacks {name!r}, which its quantization_config calls for")
        fits = tensor.shape in shapes if shapes else len(tensor.shape) == 2 and all(tensor.shape)
        if tensor.dtype not in dtypes or not fits:
            raise self.error(leaf, f"is {tensor.dtype}{list(tensor.shape)}, which does not fit its quantization_config")
        return tensor

    def matrix(self, shape: tuple[int, ...], scheme: Scheme, groups: int, read: Callable[[], Codes]) -> QuantizedTensor:
        return QuantizedTensor(shape, self.dtype, scheme=scheme, groups=groups, read_codes=read)

    def error(self, leaf: str, fault: str) -> CheckpointError:
        return CheckpointError(f"{self.source}: {self.prefix}.{leaf} {fault}")


def _float8(pieces: _Pieces, form: Float8) -> QuantizedTensor:
    codes = pieces.take("weight", (np.dtype(jnp.float8_e4m3fn),))
    rows, inputs = codes.shape
    height, width = form.block or (rows, inputs)
    blocks = (math.ceil(rows / height), math.ceil(inputs / width))
    # Despite its name, `weight_scale_inv` multiplies the codes too.
    leaf = "weight_scale_inv" if pieces.has("weight_scale_inv") else "weight_scale"
    scales = pieces.take(leaf, FLOATS, blocks, (), (1,), (rows,), (rows, 1))
    groups = _even_groups(inputs, width if scales.shape == blocks else inputs)

    def read() -> Codes:
        stored = scales.read().astype(np.float32)
        if scales.shape == blocks:
            return Codes((codes.read(), stored[np.arange(rows) // height][:, groups], None))
        return Codes((codes.read(), np.broadcast_to(stored.reshape(-1, 1), (rows, 1)), None))

    return pieces.matrix(codes.shape, "fp8", len(groups), read)


def _awq(pieces: _Pieces, form: Awq) -> QuantizedTensor:
    codes = pieces.take("qweight", _WORDS)
    inputs, words = codes.shape
    groups = _even_groups(inputs, form.group_size or inputs)
    zeros = pieces.take("qzeros", _WORDS, (groups[-1] + 1, words))
    scales = pieces.take("scales", FLOATS, (groups[-1] + 1, 8 * words))

    def read() -> Codes:
        return Codes(_unpack_awq(codes.read(), scales.read()[groups], zeros.read()[groups]))

    return pieces.matrix((8 * words, inputs), "int4", len(groups), read)


@jax.jit
def _unpack_awq(codes: Int[Array, "K N/8"], scales: Array, zeros: Int[Array, "G N/8"]) -> Unpacked:
    def by_output(words: Array) -> Array:
        return fields_of(words[..., None], 4)[..., _AWQ_FIELDS].reshape(len(words), -1).T

    return by_output(codes), scales.T.astype(jnp.float32), by_output(zeros).astype(jnp.float32)


def _gptq(pieces: _Pieces, form: Gptq) -> QuantizedTensor:
    codes, in_word = pieces.take("qweight", _WORDS), 32 // form.bits
    rows, inputs = codes.shape[1], codes.shape[0] * in_word
    size = form.group_size or inputs
    groups = _even_groups(inputs, size)
    zeros = pieces.take("qzeros", _WORDS, (groups[-1] + 1, math.ceil(rows / in_word)))
    scales = pieces.take("scales", FLOATS, (groups[-1] + 1, rows))
    order = _act_order(pieces, inputs, size)

    def read() -> Codes:
        unpacked = _unpack_gptq(codes.read(), scales.read()[groups], zeros.read()[groups], order, form)
        if form.bits == 4:
            return Codes(unpacked, order)
        if np.any(np.asarray(unpacked[2]) != 128):
            raise pieces.error("qzeros", "is not symmetric, which 8-bit GPTQ weights must be")
        return Codes((unpacked[0], unpacked[1], None), order)

    return pieces.matrix((rows, inputs), "int4" if form.bits == 4 else "int8", len(groups), read)


@functools.partial(jax.jit, static_argnames="form")
def _unpack_gptq(words: Array, scales: Array, zeros: Array, order: Int[Array, " K"] | None, form: Gptq) -> Unpacked:
    codes = fields_of(words.T, form.bits)
    if form.bits == 8:
        codes = (codes.astype(jnp.int32) - 128).astype(jnp.int8)
    zeros = (fields_of(zeros, form.bits).T[: len(codes)] + form.zero_offset) & (2**form.bits - 1)
    return codes if order is None else codes[:, order], scales.T.astype(jnp.float32), zeros.astype(jnp.float32)


def _act_order(pieces: _Pieces, inputs: int, size: int) -> Int[np.ndarray, " K"] | None:
    """The order of inputs that brings each group together, or None if they are together already."""
    if not pieces.has("g_idx"):
        return None
    found = pieces.take("g_idx", (*_WORDS, np.dtype(np.int64)), (inputs,)).read()
    together, order = np.arange(inputs) // size, np.argsort(found, kind="stable").astype(np.int32)
    if np.array_equal(found, together):
        return None
    if not np.array_equal(found[order], together):
        raise pieces.error("g_idx", f"does not put the inputs in groups of {size}")
    if pieces.prefix == "lm_head":  # its rows are also read apart from any matmul
        raise pieces.error("g_idx", "is in act-order, which is not supported for the output head")
    return order


def _even_groups(inputs: int, size: int) -> Int[np.ndarray, " G"]:
    """Groups must be equal, so a short last one divides them all. This is the stored group that each is part of."""
    return np.arange(0, inputs, math.gcd(inputs, size)) // size
