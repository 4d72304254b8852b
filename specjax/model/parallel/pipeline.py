"""A pass through layers that lie on several stages.

Every device runs the same program, which has a loop for each stage. It goes round once on that stage's devices, and not
at all on the others. XLA updates a loop's pools in place, where it may copy those that a conditional passes through.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from specjax.cache.stages import ONE_STAGE, Stages
from specjax.kernels.invariant import stored
from specjax.model.parallel.mesh import STAGE

type Hidden = Float[Array, "B Q H"]
# As `Transformer.run_layers`, given the residual stream, the cache, and the layers at which to start and to stop.
type RunLayers[C] = Callable[[Hidden, C, int, int], tuple[list[Hidden], C]]
type _Carry = tuple[Hidden, dict[int, Hidden], list[Any]]


def stages_of(model: object) -> Stages:
    return getattr(model, "stages", ONE_STAGE)


def run_in_stages[C](
    runs: list[range], run_layers: RunLayers[C], x: Hidden, cache: C, taps: Collection[int]
) -> tuple[dict[int, Hidden], C]:
    """The residual stream at each of these taps, on every device, and the cache with this device's layers written."""
    leaves, structure = jax.tree.flatten_with_path(cache)
    paths = [path for path, _ in leaves]

    def run(layers: range, _: Array, carry: _Carry) -> _Carry:
        x, tapped, arrays = carry
        states, cache = run_layers(x, jax.tree.unflatten(structure, arrays), layers.start, layers.stop)
        # The cache has been made ready for the last layer, and a loop must give back the structure that it took.
        written = dict(jax.tree.leaves_with_path(cache))
        own = {tap: states[tap - layers.start] for tap in tapped if tap - 1 in layers}
        return states[-1], tapped | own, [written[path] for path in paths]

    entering = {0: stored(x)}
    tapped = {tap: jnp.zeros_like(x) for tap in taps if tap > 0}
    arrays = [array for _, array in leaves]
    for stage, layers in enumerate(runs):
        if stage > 0:
            x = lax.ppermute(x, STAGE, [(stage - 1, stage)])
        turns = jnp.int32(lax.axis_index(STAGE) == stage)
        with jax.named_scope(f"stage_{stage}"):
            x, tapped, arrays = lax.fori_loop(0, turns, functools.partial(run, layers), (x, tapped, arrays))
    # One stage has each state and the others have zeros, so the sum is exact.
    shared = jnp.unstack(stored(lax.psum(jnp.stack(list(tapped.values())), STAGE)))
    return entering | dict(zip(tapped, shared, strict=True)), jax.tree.unflatten(structure, arrays)


def from_stage(stages: Stages, layer: int, own: Array) -> Array:
    """On every device, what the stage that has this layer computed."""
    if stages.count == 1:
        return own
    return lax.psum(jnp.where(lax.axis_index(STAGE) == stages.of(layer), own, 0), STAGE)


def own_layers(stages: Stages, by_layer: Any) -> Any:
    """From an entry for each of a model's layers, one for each layer of this device's pool."""
    if stages.count == 1:
        return by_layer
    layers = np.array(stages.starts)[:, None] + np.arange(stages.depth(range(len(by_layer))))
    return jnp.take(by_layer, jnp.asarray(layers)[lax.axis_index(STAGE)], axis=0, mode="clip")
