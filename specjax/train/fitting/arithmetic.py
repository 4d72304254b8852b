"""How much of an accelerator's arithmetic a training step uses."""

import functools
import math
import statistics
import timeit
from collections.abc import Iterable, Mapping
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, jaxprs_in_params
from jaxtyping import Array, Float

from specjax.train.programs import COMPILER_OPTIONS

_SIDE, _PRODUCTS, _REPEATS = 8192, 8, 10


class TimedStep(NamedTuple):
    widths: list[int]  # of its batches
    seconds: float


def arithmetic_share(steps: Iterable[TimedStep], operations: Mapping[int, int], best_rate: float) -> float:
    """That of the median step, from the operations of a batch of each width."""
    rates = (sum(operations[width] for width in step.widths) / step.seconds for step in steps)
    return statistics.median(rates) / best_rate


def matmul_operations(jaxpr: Jaxpr) -> int:
    """Multiplications and additions. Those inside a library's kernel, such as cuDNN's attention, are not seen."""
    total = 0
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            left, product = (cast(ShapedArray, each[0].aval) for each in (equation.invars, equation.outvars))
            total += 2 * math.prod(left.shape[axis] for axis in summed) * product.size
        passes = equation.params["length"] if equation.primitive.name == "scan" else 1
        total += passes * sum(map(matmul_operations, jaxprs_in_params(equation.params)))
    return total


def matmul_rate(dtype: jnp.dtype, side: int = _SIDE) -> float:
    """Operations a second in a large product on one device, which is as near its peak as a program gets."""
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype) / math.sqrt(side)
    seconds = min(timeit.repeat(lambda: jax.block_until_ready(_power(matrix)), number=1, repeat=_REPEATS))
    return _PRODUCTS * 2 * side**3 / seconds


@functools.partial(jax.jit, compiler_options=COMPILER_OPTIONS)
def _power(matrix: Float[Array, "N N"]) -> Float[Array, "N N"]:
    return jax.lax.fori_loop(0, _PRODUCTS, lambda _, product: product @ matrix.T, matrix, unroll=True)
