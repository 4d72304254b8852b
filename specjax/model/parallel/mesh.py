"""Arrays on several devices.

Programs run whole under `shard_map`, so each device sees a smaller model and its own pool. An array is either the same
on every device, or *stacked*: device i has the i-th block of its first axis, and a block means something only there.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from specjax.errors import ConfigError
from specjax.kernels.invariant import is_half, stored
from specjax.pytree import shapes_of

# Names that no mesh of a user's has. A layer is split along `AXIS`, within its stage, and the vocabulary over all.
STAGE = "specjax_stage"
AXIS = "specjax"
EVERY_AXIS = (STAGE, AXIS)
STACKED = PartitionSpec(EVERY_AXIS)
REPLICATED = PartitionSpec()


def make_mesh(size: int, stages: int = 1) -> Mesh:
    """`size` neighbouring devices for each stage: this host's if they are enough, and otherwise those of all hosts."""
    sizes = {"tensor_parallel_size": size, "pipeline_parallel_size": stages}
    for name, value in sizes.items():
        if type(value) is not int or value < 1:
            raise ConfigError(f"{name} must be an integer of at least 1, not {value!r}")
    count = size * stages
    if count > jax.local_device_count() and count != jax.device_count():
        asked = " times ".join(name for name, value in sizes.items() if value > 1)
        across = f", and {jax.device_count()} on all hosts together" if jax.process_count() > 1 else ""
        raise ConfigError(f"{asked} is {count}, and JAX sees {jax.local_device_count()} devices{across}")
    devices = jax.local_devices()[:count] if count <= jax.local_device_count() else jax.devices()
    return Mesh(np.array(devices).reshape(stages, size), EVERY_AXIS)


def stage_mesh(mesh: Mesh, stage: int) -> Mesh:
    return Mesh(mesh.devices[stage : stage + 1], EVERY_AXIS)


def is_stacked(array: Any) -> bool:
    return isinstance(sharding := getattr(array, "sharding", None), NamedSharding) and EVERY_AXIS in sharding.spec


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that a model is split over, if it is."""
    return next((leaf.sharding.mesh for leaf in jax.tree.leaves(tree) if is_stacked(leaf)), None)


def stack[T](mesh: Mesh | None, block: Callable[[int], T]) -> T:
    """Send `block(i)`, a pytree, to device i. Each host makes only its own devices' blocks, one at a time.

    On a host that has none of these devices the result is abstract.
    """
    if mesh is None:
        return replicate(None, block(0))
    places = list(mesh.devices.flat)
    blocks = [_send(block(places.index(device)), device) for device in mesh.local_devices] or [shapes_of(block(0))]
    return jax.tree.map(functools.partial(_join, NamedSharding(mesh, STACKED), mesh.size), *blocks)


def replicate[T](mesh: Mesh | None, tree: T) -> T:
    """Copy to every device the arrays that are not on the mesh yet. Without a mesh there is one device."""
    if mesh is None:
        return jax.device_put(tree, jax.local_devices()[0])

    def copy(array: Any) -> Any:
        if getattr(getattr(array, "sharding", None), "mesh", None) == mesh:
            return array
        return _join(NamedSharding(mesh, REPLICATED), 1, *(_send(array, device) for device in mesh.local_devices))

    return jax.tree.map(copy, tree)


def block_on(device: jax.Device, array: jax.Array) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


def sum_over_devices(own: Float[Array, "... H"]) -> Float[Array, "... H"]:
    """An all-reduce adds in an order that follows the array's size, which only a sum of two is safe from.

    So among more devices each adds up its share of the 16-bit entries in device order, and they trade the sums.
    """
    size = jax.lax.axis_size(AXIS)
    if size == 2 or not is_half(own.dtype):
        return stored(jax.lax.psum(own, AXIS))
    shares = jnp.pad(own.ravel(), (0, -own.size % size)).reshape(size, -1)
    terms = stored(jax.lax.all_to_all(shares, AXIS, 0, 0)).astype(jnp.float32)
    total = functools.reduce(jnp.add, jnp.unstack(terms)).astype(own.dtype)
    return stored(jax.lax.all_gather(stored(total), AXIS, tiled=True))[: own.size].reshape(own.shape)


@jax.named_scope("gather_logits")
def gather_logits(own: Float[Array, "... D"], vocab_size: int) -> Float[Array, "... V"]:
    return jax.lax.all_gather(own, EVERY_AXIS, axis=own.ndim - 1, tiled=True)[..., :vocab_size]


def _send[T](tree: T, device: jax.Device) -> T:
    return jax.tree.map(lambda x: x if isinstance(x, jax.ShapeDtypeStruct) else jax.device_put(x, device), tree)


def _join(sharding: NamedSharding, times: int, *blocks: Any) -> Any:
    first = blocks[0]
    shape = (times * first.shape[0], *first.shape[1:]) if first.shape else ()
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, first.dtype, sharding=sharding)
    return jax.make_array_from_single_device_arrays(shape, sharding, list(blocks))
