"""Matmuls that follow each other, as one kernel where that can run. Either way they have the same bits."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.alone import activated, normalize
from specjax.kernels.choice import Backend, Choice, choose_kernel
from specjax.kernels.matmul.fused import choose_matmul, matmul
from specjax.kernels.matmul.link import COUNTER_WORDS, Link
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight

type Counters = Int[Array, " C"]  # zeros, by which a kernel's blocks wait for each other. It returns new ones

MOST_TOKENS = 32  # with 64, separate kernels measured faster
_WIDEST_NORM = 16_384


def no_counts() -> Counters:
    return jnp.zeros(COUNTER_WORDS, jnp.int32)


def multiply_chain(
    x: Float[Array, "... K"],
    stream: Float[Array, "... H"],
    links: Sequence[Link],
    backend: Backend,
    counters: Counters,
    upcoming: tuple[Array, ...] = (),
) -> tuple[list[Float[Array, "... _"]], Counters]:
    """Each link's result. Some rows of the `upcoming` weights may be brought into the card's cache meanwhile."""
    if choose_chain(backend, x.dtype, x.size // x.shape[-1], links).backend == "xla":
        results = []
        for link in links:
            x = multiply_link(x, link, backend, stream)
            stream = x if link.residual else stream
            results.append(x)
        return results, counters

    from specjax.kernels.matmul.sm90.persistent.kernel import chain  # Pallas takes a second to import

    flat = (each.reshape(-1, each.shape[-1]) for each in (x, stream))
    results, counters = chain(*flat, tuple(links), counters, upcoming)
    return [each.reshape(*x.shape[:-1], -1) for each in results], counters


def multiply_link(x: Float[Array, "... K"], link: Link, backend: Backend, stream: Array) -> Float[Array, "... M"]:
    residual = stream if link.residual else None
    if link.layer_norm is not None:
        x = normalize(x, link.layer_norm, backend)
    y = matmul(x, link.weight, backend, norm=link.norm, bias=link.bias, gate=link.gate, residual=residual)
    return y if link.activation is None else activated(link.activation, y, backend)


def choose_chain(backend: Backend, dtype: DTypeLike, tokens: int, links: Sequence[Link]) -> Choice:
    """Where the choice is "xla", each link is a `matmul` by itself, and may still take a kernel."""
    return choose_kernel(backend, _objection(dtype, tokens, links) if backend == "mosaic" else None)


def _objection(dtype: DTypeLike, tokens: int, links: Sequence[Link]) -> str | None:
    if tokens > MOST_TOKENS or (tokens > 8 and tokens % 8):  # padding them measured as dear as a chain saves
        return f"it takes up to 8 tokens, or a multiple of 8 up to {MOST_TOKENS}, not {tokens}"
    if dtype != jnp.bfloat16:
        return f"it needs bfloat16, since {jnp.dtype(dtype)} takes its norms in XLA"
    for link in links:
        if reason := choose_matmul("mosaic", dtype, link.weight, gated=link.gate is not None).reason:
            return reason
        if link.norm is not None and link.inputs > _WIDEST_NORM:
            return f"it takes norms of up to {_WIDEST_NORM} inputs, not {link.inputs}"
    forms = {_form(link.weight) for link in links}
    if len(forms) > 1:
        return "it needs all of a layer's weights in one format"
    if forms & {("int4", False), ("int8", True), ("fp8", True)}:
        return "it needs 4-bit weights in groups, and 8-bit ones with a scale for each row"

    from specjax.kernels.matmul.sm90.persistent import plan, residency

    if (chosen := plan.choose(tokens, links)) is None:
        return f"it has no room for {tokens} tokens"
    if not chosen.is_single and any(link.layer_norm or link.activation for link in links):
        return "it takes LayerNorm and a plain MLP only for one token, and small weights in bfloat16"
    return residency.objection()


def _form(weight: Weight) -> tuple[Any, bool]:
    return (weight.kind, weight.scales.shape[0] > 1) if isinstance(weight, QuantizedMatrix) else (weight.dtype, False)
