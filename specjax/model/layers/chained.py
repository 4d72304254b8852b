"""Running layers so that all the matmuls between one attention and the next are one kernel."""

from typing import Self

import jax
from jaxtyping import Array, Float

from specjax.cache.spec import Cache
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.chain import Counters, choose_chain, multiply_chain, multiply_link, no_counts
from specjax.kernels.matmul.link import Link
from specjax.model.layers.block import Hidden, Layer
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
    links = _chained_links(layer, stream.x, backend)
    if links is None:
        x, cache = layer(stream.x, rotation, cache, index)
        return stream.only_x(x), cache

    first, *own = links
    projected = multiply_link(stream.x, first, backend, stream.x) if stream.projected is None else stream.projected
    mixed, cache = layer.mix(projected, rotation, cache, index)
    later = None if following is None else _chained_links(following, stream.x, backend)
    counters = no_counts() if stream.counters is None else stream.counters
    if later is None or not _is_one_kernel([*own, later[0]], stream.x, backend):
        results, counters = multiply_chain(mixed, stream.x, own, backend, counters)
        return Stream(results[-1], None, counters), cache
    results, counters = multiply_chain(
        mixed, stream.x, [*own, later[0]], backend, counters, tuple(link.stored for link in later[1:3])
    )
    return Stream(results[-2], results[-1], counters), cache


def _chained_links(layer: Layer, x: Hidden, backend: Backend) -> tuple[Link, ...] | None:
    links = layer.links() if backend == "mosaic" else None
    return links if links is not None and _is_one_kernel(list(links[1:]), x, backend) else None


def _is_one_kernel(links: list[Link], x: Hidden, backend: Backend) -> bool:
    return choose_chain(backend, x.dtype, x.size // x.shape[-1], links).backend == "mosaic"
