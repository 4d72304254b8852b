"""Which rows and columns of each matrix a device gets (Shoeybi et al., "Megatron-LM", 2019)."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Int

from specjax.errors import ConfigError
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.config import LlamaConfig
from specjax.model.families.llama import Llama
from specjax.model.layers.block import Linear
from specjax.model.parallel.mesh import is_stacked, replicate, stack
from specjax.model.parallel.sharded import ShardedLlama
from specjax.model.quantize import ReorderedLinear, linears, replace_linear
from specjax.pytree import rebuilt

_ALL = slice(None)


@dataclasses.dataclass(frozen=True)
class Split:
    """A model's division among `size` devices. If they outnumber the key heads, several hold each."""

    config: LlamaConfig  # of the whole model
    size: int

    def __post_init__(self) -> None:
        config = self.config
        if not self._divides(self.size):
            sizes = ", ".join(str(size) for size in range(1, config.num_heads + 1) if self._divides(size))
            raise ConfigError(
                f"{config.num_heads} heads, {config.num_kv_heads} key heads and an MLP of {config.intermediate_size} "
                f"do not divide among {self.size} devices; tensor_parallel_size can be {sizes}"
            )

    @property
    def local(self) -> LlamaConfig:
        return dataclasses.replace(
            self.config,
            num_heads=self.config.num_heads // self.size,
            num_kv_heads=max(self.config.num_kv_heads // self.size, 1),
            intermediate_size=self.config.intermediate_size // self.size,
        )

    def part(self, path: str, index: int) -> tuple[Int[np.ndarray, " N"] | slice, slice]:
        """The outputs and the inputs that device `index` has of the `Linear` at this path."""
        whole, local, dim = self.config, self.local, self.config.head_dim
        queries, hidden = local.num_heads * dim, local.intermediate_size
        match path.rpartition(".")[2]:
            case "qkv":
                keys = (whole.num_heads + index * whole.num_kv_heads // self.size) * dim
                runs = [index * queries + np.arange(queries)]
                runs += [
                    start + np.arange(local.num_kv_heads * dim) for start in (keys, keys + whole.num_kv_heads * dim)
                ]
                return np.concatenate(runs), _ALL
            case "gate_up":
                return (index * hidden + np.arange(hidden) + [[0], [whole.intermediate_size]]).ravel(), _ALL
            case "out":
                return _ALL, slice(index * queries, (index + 1) * queries)
            case "down":
                return _ALL, slice(index * hidden, (index + 1) * hidden)
        count = -(-whole.vocab_size // self.size)
        return np.minimum(index * count + np.arange(count), whole.vocab_size - 1), _ALL

    def _divides(self, size: int) -> bool:
        config = self.config
        keys_fit = config.num_kv_heads % size == 0 or size % config.num_kv_heads == 0
        return keys_fit and config.num_heads % size == 0 and config.intermediate_size % size == 0


def shard_linear(mesh: Mesh, config: LlamaConfig, path: str, linear: Linear) -> Linear:
    """Its arrays may be on the host, or abstract."""
    cut = functools.partial(_cut, Split(config, mesh.size), path)
    if isinstance(jax.tree.leaves(linear)[0], jax.ShapeDtypeStruct):
        return stack(mesh, lambda index: jax.eval_shape(functools.partial(cut, index), linear))
    return stack(mesh, lambda index: cut(index, linear))


def shard(mesh: Mesh, model: Llama) -> ShardedLlama:
    """The matrices that `shard_linear` has split while they were loaded stay as they are."""
    model = rebuilt(model)
    for path, linear in linears(model):
        if not is_stacked(jax.tree.leaves(linear)[0]):
            replace_linear(model, path, shard_linear(mesh, model.config, path, linear))
    return ShardedLlama(replicate(mesh, model), Split(model.config, mesh.size).local)


def _cut(split: Split, path: str, index: int, linear: Linear) -> Linear:
    (rows, columns), part = split.part(path, index), rebuilt(linear)
    if isinstance(linear, ReorderedLinear) and columns != _ALL:
        raise ConfigError("A GPTQ checkpoint with act-order (desc_act) cannot be split; use one without, or one device")
    matrix: Any = linear.weight.get_value()
    part.weight.set_value(
        _cut_quantized(matrix, rows, columns) if isinstance(matrix, QuantizedMatrix) else matrix[rows, columns]
    )
    if part.bias is not None:
        bias = part.bias.get_value()[rows]
        part.bias.set_value(bias if columns == _ALL or index == 0 else 0 * bias)  # the sum takes it once
    return part


def _cut_quantized(matrix: QuantizedMatrix, rows: Any, columns: slice) -> Any:
    """Groups are cut finer where a device's inputs begin inside one."""
    codes, scales, zeros = matrix.unpack()
    start, stop, _ = columns.indices(codes.shape[1])
    group = codes.shape[1] // scales.shape[1]
    groups = np.arange(start, stop, np.gcd(group, stop - start)) // group
    return QuantizedMatrix.of(
        codes[rows, columns], scales[rows][:, groups], None if zeros is None else zeros[rows][:, groups]
    )
