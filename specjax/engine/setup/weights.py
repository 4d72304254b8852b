"""Weights that the caller already holds on the device."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix, Weight
from specjax.kernels.matmul.rounding import pack_like
from specjax.model.draft.eagle import EagleHead
from specjax.model.draft.eagle_loader import eagle_names
from specjax.model.draft.medusa import MedusaHeads
from specjax.model.draft.medusa_loader import medusa_names
from specjax.model.draft.mtp import MtpHead, mtp_names
from specjax.model.layers.linear import Float32Param
from specjax.model.loading.tensors import joined_tensors
from specjax.model.quantize import QuantizedEmbedding, is_quantized
from specjax.model.registry import weight_map_of
from specjax.model.target import Target

type NewWeights = nnx.Module | nnx.State | Mapping[str, Any]


def snapshot[T](module: T, dtype: DTypeLike | None = None) -> T:
    """A new module over the same arrays, which later changes to the caller's module do not reach.

    An array is copied only to cast it or to bring it to the default device. None is ever donated or written.
    """
    # Naming the device also pins an array to it, so that programs see new values as the same kind of argument.
    return jax.device_put(cast(module, dtype), jax.local_devices()[0])


def cast[T](module: T, dtype: DTypeLike | None) -> T:
    """Its arrays stay where they are. Quantized matrices are never cast, nor is a `Float32Param`."""

    def one(weight: Any) -> Any:
        if isinstance(weight, QuantizedEmbedding):
            return QuantizedEmbedding(weight.spec, weight.matrix(), weight.dtype if dtype is None else dtype)
        if isinstance(weight, Float32Param):
            return jax.tree.map(lambda array: array if array.dtype == np.float32 else array.astype(np.float32), weight)
        is_float = isinstance(weight, jax.Array | np.ndarray) and jnp.issubdtype(weight.dtype, jnp.floating)
        return weight.astype(dtype) if dtype is not None and is_float else weight

    whole = QuantizedMatrix, QuantizedEmbedding, Float32Param
    return jax.tree.map(one, module, is_leaf=lambda node: isinstance(node, whole))


def with_values[M](module: M, values: NewWeights, dtype: DTypeLike) -> M:
    """`module` with the arrays of `values`, which must match it name for name and shape for shape.

    Where `module` is quantized and `values` are not, they are quantized as it is.
    """
    graph, state = nnx.split(module)
    old = _by_name(state)
    if isinstance(values, nnx.Module | nnx.State):
        new = _by_name(nnx.state(values) if isinstance(values, nnx.Module) else values)
    elif isinstance(values, Mapping):
        new = _from_tensors(module, values)
    else:
        raise ConfigError(f"New weights must be an NNX model, its nnx.State or a dict, not {type(values).__name__}")
    if isinstance(module, Target) and module.config.tie_embeddings and "head.weight" in old:
        new.setdefault("head.weight", new.get("embedding.weight"))
    for name in sorted(old.keys() | new.keys()):
        have, want = new.get(name), old.get(name)
        if (
            isinstance(want, QuantizedMatrix)
            and have is not None
            and not is_quantized(have)
            and have.shape == want.shape
        ):
            have = new[name] = jax.block_until_ready(pack_like(have, want))
        if _form(have) != _form(want):
            raise ConfigError(
                f"The new weights do not fit the model: {name} is {_form(have)}, and should be {_form(want)}"
            )
    filled = jax.tree.unflatten(jax.tree.structure(state, is_leaf=is_quantized), [new[name] for name in old])
    return cast(nnx.merge(graph, filled), dtype)


def _from_tensors(module: Any, tensors: Mapping[str, Any]) -> dict[str, Any]:
    """They have the names that a checkpoint would give them."""
    match module:
        case Target(config=config):
            weight_map = weight_map_of(config)
            tensors = weight_map.completed(tensors)
            root = weight_map.root_in(tensors)
            names = weight_map.names(config.num_layers, root, tensors)
            spare = [name for name in tensors if str(name).startswith(weight_map.ignored)]
            if config.tie_embeddings:
                names["head.weight"] = names["embedding.weight"]
                spare.append(root.head_weight)
            return joined_tensors(module, names, tensors, spare, transposed_experts=weight_map.transposed_experts)
        case MtpHead():
            return joined_tensors(module, mtp_names(module, tensors), tensors, [])
        case EagleHead():
            return joined_tensors(module, eagle_names(module.config), tensors, ["t2d", "d2t"])
        case MedusaHeads():
            return joined_tensors(module, medusa_names(module.config), tensors, [])
    raise ConfigError(f"The new weights of a {type(module).__name__} must be a network or its nnx.State")


def _by_name(state: nnx.State) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(nnx.to_pure_dict(state), is_leaf=is_quantized)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _form(weight: Weight | None) -> str:
    if isinstance(weight, QuantizedMatrix):
        scales = jax.eval_shape(QuantizedMatrix.unpack, weight)[1]
        return f"{list(weight.shape)} in {weight.kind} with {list(scales.shape)} scales"
    return "absent" if weight is None else str(list(weight.shape))
