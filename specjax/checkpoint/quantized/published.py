"""Finding the quantized matrices of a published checkpoint, and reading those of fp8, AWQ and GPTQ."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from specjax.checkpoint.folder import Checkpoint, stored_dtype
from specjax.checkpoint.quantized.compressed_integers import compressed_integers
from specjax.checkpoint.quantized.config import quantization_format
from specjax.checkpoint.quantized.float4 import compressed_float4, gpt_oss_experts, modelopt_float4
from specjax.checkpoint.quantized.forms import Awq, CompressedIntegers, Float4, Float8, Form, Gptq, forms_in, scheme_of
from specjax.checkpoint.quantized.pieces import BYTES, FLOAT8, SIGNED_BYTES, WORDS, Pieces
from specjax.checkpoint.quantized.tensor import Codes, QuantizedTensor, fields_of
from specjax.checkpoint.tensor import FLOATS
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import Scheme, Unpacked
from specjax.kernels.matmul.rounding import SCHEMES

# They are for engines that quantize activations, or keys and values, by scales fixed beforehand.
_UNUSED = (
    *(f".{of}_{part}" for of in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point", "global_scale")),
    ".kv_scale",
    ".prob_scale",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
)
_AWQ_FIELDS = (0, 4, 1, 5, 2, 6, 3, 7)  # where in a word each of eight neighbouring outputs lies
_BLOCKS = "_blocks"


def with_quantized_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """The checkpoint with one tensor, under its unquantized name, in place of the pieces of each quantized matrix."""
    if (form := quantization_format(checkpoint.config)) is None:
        return checkpoint
    tensors = {name: tensor for name, tensor in checkpoint.tensors.items() if not name.endswith(_UNUSED)}
    dtype = stored_dtype(checkpoint)
    for name, tensor in checkpoint.tensors.items():
        prefix, _, leaf = name.rpartition(".")
        forms = [own for own in forms_in(form) if _keeps_codes_in(own, leaf, tensor.dtype)]
        if forms:
            unquantized = name.removesuffix(_BLOCKS) if leaf.endswith(_BLOCKS) else f"{prefix}.weight"
            if unquantized != name and unquantized in tensors:
                raise CheckpointError(f"{checkpoint.name} holds both {unquantized!r} and its codes, {name!r}")
            tensors[unquantized] = _matrix(Pieces(checkpoint.name, tensors, prefix, dtype), leaf, forms)
    return dataclasses.replace(checkpoint, tensors=tensors)


def stored_scheme(checkpoint: Checkpoint) -> Scheme | None:
    """The coarsest scheme that its matrices load as. While they are still on the hub, its config has to say."""
    if checkpoint.on_hub is None:
        tensors = with_quantized_tensors(checkpoint).tensors.values()
        schemes = [tensor.scheme for tensor in tensors if isinstance(tensor, QuantizedTensor)]
    else:
        form = quantization_format(checkpoint.config)
        schemes = [] if form is None else [scheme_of(own) for own in forms_in(form)]
    return min(schemes, key=SCHEMES.index, default=None)


def _keeps_codes_in(form: Form, leaf: str, dtype: np.dtype) -> bool:
    match form:
        case Float8():
            return leaf == "weight" and dtype in FLOAT8
        case CompressedIntegers(packed=True):
            return leaf == "weight_packed" and dtype in WORDS
        case CompressedIntegers():
            return leaf == "weight" and dtype in SIGNED_BYTES
        case Float4(writer="compressed-tensors"):
            return leaf == "weight_packed" and dtype in BYTES
        case Float4(writer="modelopt"):
            return leaf == "weight" and dtype in BYTES
        case Float4():
            return leaf.endswith(_BLOCKS)
    return leaf == "qweight"


def _matrix(pieces: Pieces, leaf: str, forms: Sequence[Form]) -> QuantizedTensor:
    """`forms` all keep their codes alike, so they are of one class."""
    match forms[0]:
        case Float8() as form:
            return _float8(pieces, form)
        case Awq() as form:
            return _awq(pieces, form)
        case Gptq() as form:
            return _gptq(pieces, form)
        case Float4(writer="compressed-tensors"):
            return compressed_float4(pieces, [form.scheme for form in forms if isinstance(form, Float4)])
        case Float4(writer="modelopt"):
            return modelopt_float4(pieces)
        case Float4():
            return gpt_oss_experts(pieces, leaf.removesuffix(_BLOCKS))
    return compressed_integers(pieces, [form for form in forms if isinstance(form, CompressedIntegers)])


def _float8(pieces: Pieces, form: Float8) -> QuantizedTensor:
    codes = pieces.take("weight", FLOAT8)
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


def _awq(pieces: Pieces, form: Awq) -> QuantizedTensor:
    codes = pieces.take("qweight", WORDS)
    inputs, words = codes.shape
    groups = _even_groups(inputs, form.group_size or inputs)
    zeros = pieces.take("qzeros", WORDS, (groups[-1] + 1, words))
    scales = pieces.take("scales", FLOATS, (groups[-1] + 1, 8 * words))

    def read() -> Codes:
        return Codes(_unpack_awq(codes.read(), scales.read()[groups], zeros.read()[groups]))

    return pieces.matrix((8 * words, inputs), "int4", len(groups), read)


@jax.jit
def _unpack_awq(codes: Int[Array, "K N/8"], scales: Array, zeros: Int[Array, "G N/8"]) -> Unpacked:
    def by_output(words: Array) -> Array:
        return fields_of(words[..., None], 4)[..., _AWQ_FIELDS].reshape(len(words), -1).T

    return by_output(codes), scales.T.astype(jnp.float32), by_output(zeros).astype(jnp.float32)


def _gptq(pieces: Pieces, form: Gptq) -> QuantizedTensor:
    codes, in_word = pieces.take("qweight", WORDS), 32 // form.bits
    rows, inputs = codes.shape[1], codes.shape[0] * in_word
    size = form.group_size or inputs
    groups = _even_groups(inputs, size)
    zeros = pieces.take("qzeros", WORDS, (groups[-1] + 1, math.ceil(rows / in_word)))
    scales = pieces.take("scales", FLOATS, (groups[-1] + 1, rows))
    order = pieces.act_order("g_idx", inputs, size)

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


def _even_groups(inputs: int, size: int) -> Int[np.ndarray, " G"]:
    """Groups must be equal, so a short last one divides them all. This is the stored group that each is part of."""
    return np.arange(0, inputs, math.gcd(inputs, size)) // size
