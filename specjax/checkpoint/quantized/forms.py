"""The ways in which a published checkpoint may store its quantized matrices."""

import dataclasses
from typing import Literal

from specjax.kernels.matmul.quantized import Scheme


@dataclasses.dataclass(frozen=True)
class Float8:
    block: tuple[int, int] | None = None  # the outputs and inputs that share a scale, unless a row or the matrix does


@dataclasses.dataclass(frozen=True)
class Awq:
    group_size: int | None  # None if a row is one group


@dataclasses.dataclass(frozen=True)
class Gptq:
    group_size: int | None
    bits: int
    zero_offset: int  # the first version of the format stores each zero less one


@dataclasses.dataclass(frozen=True)
class CompressedIntegers:
    bits: int
    packed: bool  # into int32, or else a code to a byte
    symmetric: bool
    group_size: int | None  # None if a row or the matrix has one scale


@dataclasses.dataclass(frozen=True)
class Float4:
    writer: Literal["compressed-tensors", "modelopt", "gpt-oss"]
    scheme: Literal["mxfp4", "nvfp4"]


type Form = Float8 | Awq | Gptq | CompressedIntegers | Float4


@dataclasses.dataclass(frozen=True)
class Mixed:
    """Each layer has the form that its tensors fit.

    The config's lists of layers are not needed for that. They name modules as the writer's transformers did, which is
    not always as the tensors are named.
    """

    forms: tuple[Form, ...]


def forms_in(form: Form | Mixed) -> tuple[Form, ...]:
    return form.forms if isinstance(form, Mixed) else (form,)


def scheme_of(form: Form) -> Scheme:
    """What such a matrix loads as."""
    match form:
        case Float8():
            return "fp8"
        case Float4():
            return form.scheme
        case CompressedIntegers(bits=8, symmetric=False):
            return "int8-asym"
        case CompressedIntegers(bits=8) | Gptq(bits=8):
            return "int8"
    return "int4"
