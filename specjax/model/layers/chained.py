"""Running layers so that all the matmuls between one attention and the next are one kernel."""

from typing import Self

import jax
from jaxtyping import Array, Float

from specjax.cache.spec import Cache
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.chain import Counters, choose_chain, multiply_chain, multiply_link, no_counts
from specjax.kernels.matmul.link import Link
from specjax.model.layers.block import Chains, Hidden, Layer
from specjax.model.layers.rope import Rotation
from specjax.pytree import Struct


class Stream(Struct):
    """What passes from one layer to the next."""

    x: Hidden  # the residual stream
    projected: Float[Array, "B Q N"] | None = None  # the next layer's first matmul of it, if that is done
    counters: Counters | None = None

    def only_x(self, x: Hidden) -> Self:
        return self.replace(x=x, projected=None)


def run_layer[C: Cache](
    layer: Layer, following: Layer | None, stream: Stream, rotation: Rotation, cache: C, index: int
) -> tuple[Stream, C]:
    """`following` must be the layer that is run next, on the same back end."""
    backend = cache.backend
    # On the other back end nothing is chained, and all layers of a kind are to share one trace.
    return _run_layer(layer, following if backend == "mosaic" else None, stream, rotation, cache, index)


@jax.jit
def _run_layer[C: Cache](
    layer: Layer, following: Layer | None, stream: Stream, rotation: Rotation, cache: C, index: int
) -> tuple[Stream, C]:
    """Layers of one kind differ only in their weights and their index, so one trace serves them all."""
    backend = cache.backend
    x = stream.x
    own = _chains(layer, x, backend)
    if own is None:
        x, cache = layer(x, rotation, cache, index)
        return stream.only_x(x), cache

    [first], *chains = own
    later = None if following is None else _chains(following, x, backend)
    is_joined = later is not None and _is_one_kernel(chains[-1] + later[0], x, backend)
    upcoming = [*chains[1:], ()]
    if later is not None and is_joined:
        chains[-1] += later[0]
        upcoming[-1] = later[1]

    y = multiply_link(x, first, backend, x) if stream.projected is None else stream.projected
    counters = no_counts() if stream.counters is None else stream.counters
    for mix, links, next_links in zip(layer.mixes(), chains, upcoming, strict=True):
        mixed, cache = mix(y, rotation, cache, index)
        weights = tuple(link.stored for link in next_links[:2])
        results, counters = multiply_chain(mixed, x, links, backend, counters, weights)
        for link, result in zip(links, results, strict=True):
            if link.residual:
                x = result
        y = results[-1]
    return Stream(x, y if is_joined else None, counters), cache


def _chains(layer: Layer, x: Hidden, backend: Backend) -> Chains | None:
    chains = layer.chains() if backend == "mosaic" else None
    return chains if chains is not None and all(_is_one_kernel(links, x, backend) for links in chains[1:]) else None


def _is_one_kernel(links: tuple[Link, ...], x: Hidden, backend: Backend) -> bool:
    return choose_chain(backend, x.dtype, x.size // x.shape[-1], links).backend == "mosaic"
