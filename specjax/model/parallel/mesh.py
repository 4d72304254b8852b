"""Arrays on several devices.

Programs run whole under `shard_map`, so each device sees a smaller model and its own pool. An array is either the same
on every device, or *stacked*: device i has the i-th block of its first axis, and a block means something only there.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Float

from specjax.errors import ConfigError
from specjax.kernels.invariant import is_half, stored

AXIS = "specjax"  # a name that no mesh of a user's has
STACKED, REPLICATED = PartitionSpec(AXIS), PartitionSpec()


def make_mesh(size: int) -> Mesh:
    """Over this host's devices if they are enough, and otherwise over those of all hosts."""
    if type(size) is not int or size < 1:
        raise ConfigError(f"tensor_parallel_size must be an integer of at least 1, not {size!r}")
    if size <= jax.local_device_count():
        return Mesh(jax.local_devices()[:size], (AXIS,))
    if size != jax.device_count():
        across = f", and {jax.device_count()} on all hosts together" if jax.process_count() > 1 else ""
        raise ConfigError(f"tensor_parallel_size is {size}, and JAX sees {jax.local_device_count()} devices{across}")
    return Mesh(jax.devices(), (AXIS,))


def is_stacked(array: Any) -> bool:
    return isinstance(sharding := getattr(array, "sharding", None), NamedSharding) and AXIS in sharding.spec


def mesh_of(tree: Any) -> Mesh | None:
    """The mesh that a model is split over, if it is."""
    return next((leaf.sharding.mesh for leaf in jax.tree.leaves(tree) if is_stacked(leaf)), None)


def stack[T](mesh: Mesh | None, block: Callable[[int], T]) -> T:
    """Send `block(i)`, a pytree, to device i. Each host makes only its own devices' blocks, one at a time."""
    if mesh is None:
        return replicate(None, block(0))
    places = list(mesh.devices.flat)
    blocks = [_send(block(places.index(device)), device) for device in mesh.local_devices]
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


def map_blocks[T](change: Callable[[T], T], tree: T) -> T:
    """Change each device's part of a model by itself, or the whole of one that is not split."""
    if (mesh := mesh_of(tree)) is None:
        return change(tree)
    return stack(mesh, lambda index: change(jax.tree.map(lambda x: _on(mesh.devices.flat[index], x), tree)))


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
    return jax.lax.all_gather(own, AXIS, axis=own.ndim - 1, tiled=True)[..., :vocab_size]


def _on(device: jax.Device, array: jax.Array) -> jax.Array:
    return next(shard.data for shard in array.addressable_shards if shard.device == device)


def _send[T](tree: T, device: jax.Device) -> T:
    return jax.tree.map(lambda x: x if isinstance(x, jax.ShapeDtypeStruct) else jax.device_put(x, device), tree)


def _join(sharding: NamedSharding, times: int, *blocks: Any) -> Any:
    first = blocks[0]
    shape = (times * first.shape[0], *first.shape[1:]) if first.shape else ()
    if isinstance(first, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(shape, first.dtype, sharding=sharding)
    return jax.make_array_from_single_device_arrays(shape, sharding, list(blocks))
