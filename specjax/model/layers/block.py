"""The parts of a Llama layer, shared by the target and by the drafters built from the same parts."""

from typing import Protocol, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend
from specjax.kernels.matmul.fused import matmul
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.kernels.norm import Norm
from specjax.model.config import LlamaConfig
from specjax.model.layers.rope import Rotation
from specjax.paged_attention.heads import Heads

_INITIAL_SCALE = 0.02


class Cache(Protocol):
    """Where a forward pass keeps its keys and values, and how it attends to them. Decoding passes a `PagedCache`."""

    @property
    def backend(self) -> Backend: ...

    def attend(self, layer: int, heads: Heads) -> tuple[Float[Array, "B Q H D"], Self]: ...


class RMSNorm(nnx.Module):
    def __init__(self, width: int, eps: float, dtype: DTypeLike) -> None:
        self.weight = nnx.Param(jnp.ones(width, dtype))
        self.eps = eps

    def __call__(self, x: Float[Array, "... H"]) -> Float[Array, "... H"]:
        return Norm(self.weight[...], self.eps)(x)


class Linear(nnx.Module):
    """The weight is `[out, in]`, as checkpoints store it and as a decode step reads it fastest."""

    def __init__(self, inputs: int, outputs: int, dtype: DTypeLike, rngs: nnx.Rngs, *, bias: bool = False) -> None:
        self.weight = nnx.Param(_INITIAL_SCALE * jax.random.normal(rngs.params(), (outputs, inputs), dtype))
        self.bias = nnx.Param(jnp.zeros(outputs, dtype)) if bias else None

    def matrix(self) -> Float[Array, "N K"] | QuantizedMatrix:
        return self.weight[...]

    def __call__(
        self,
        x: Float[Array, "... K"],
        backend: Backend,
        *,
        norm: RMSNorm | None = None,
        gated: bool = False,
        residual: Float[Array, "... M"] | None = None,
        dtype: DTypeLike | None = None,
        shift: Float[Array, "... N"] | None = None,
    ) -> Float[Array, "... M"]:
        """`shift` is a further bias, for each token."""
        if self.bias is not None:
            shift = self.bias[...] if shift is None else shift + self.bias[...]
        return matmul(
            x,
            self.matrix(),
            backend,
            norm=None if norm is None else Norm(norm.weight[...], norm.eps),
            bias=shift,
            gate="silu" if gated else None,
            residual=residual,
            dtype=dtype,
        )


class Embedding(Linear):
    """One row per token. Called, it is an output head, which is all that tying the two takes."""

    def lookup(self, tokens: Array) -> Float[Array, "... H"]:
        return self.weight[...].at[tokens].get(mode="clip")


class Attention(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs, *, inputs: int | None = None) -> None:
        self.heads, self.kv_heads, self.head_dim = config.num_heads, config.num_kv_heads, config.head_dim
        fused = (self.heads + 2 * self.kv_heads) * self.head_dim
        self.qkv = Linear(inputs or config.hidden_size, fused, dtype, rngs, bias=config.qkv_bias)
        self.out = Linear(self.heads * self.head_dim, config.hidden_size, dtype, rngs, bias=config.out_bias)
        self.q_norm = RMSNorm(self.head_dim, config.norm_eps, dtype) if config.qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, config.norm_eps, dtype) if config.qk_norm else None

    def heads_of(self, x: Float[Array, "B Q K"], norm: RMSNorm | None, rotation: Rotation, backend: Backend) -> Heads:
        fused = self.qkv(x, backend, norm=norm).reshape(*x.shape[:-1], -1, self.head_dim)
        if self.q_norm is not None and self.k_norm is not None:
            queries, keys, values = jnp.split(fused, [self.heads, self.heads + self.kv_heads], axis=-2)
            fused = jnp.concatenate([self.q_norm(queries), self.k_norm(keys), values], axis=-2)
        return Heads(fused, rotation.cos, rotation.sin, self.kv_heads)

    def __call__[C: Cache](
        self,
        x: Float[Array, "B Q K"],
        rotation: Rotation,
        cache: C,
        layer: int,
        *,
        norm: RMSNorm | None,
        residual: Float[Array, "B Q H"],
    ) -> tuple[Float[Array, "B Q H"], C]:
        mixed, cache = cache.attend(layer, self.heads_of(x, norm, rotation, cache.backend))
        return self.out(mixed.reshape(*x.shape[:-1], -1), cache.backend, residual=residual), cache


class MLP(nnx.Module):
    """The feed-forward half of a layer, with its norm and its residual connection."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.gate_up = Linear(config.hidden_size, 2 * config.intermediate_size, dtype, rngs, bias=config.mlp_bias)
        self.down = Linear(config.intermediate_size, config.hidden_size, dtype, rngs, bias=config.mlp_bias)

    def __call__(self, x: Float[Array, "B Q H"], backend: Backend) -> Float[Array, "B Q H"]:
        return self.down(self.gate_up(x, backend, norm=self.norm, gated=True), backend, residual=x)


class Block(nnx.Module):
    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs, *, input_norm: bool = True) -> None:
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype) if input_norm else None
        self.attention = Attention(config, dtype, rngs)
        self.mlp = MLP(config, dtype, rngs)

    def __call__[C: Cache](
        self, x: Float[Array, "B Q H"], rotation: Rotation, cache: C, layer: int
    ) -> tuple[Float[Array, "B Q H"], C]:
        with jax.named_scope("attention"):
            x, cache = self.attention(x, rotation, cache, layer, norm=self.norm, residual=x)
        with jax.named_scope("mlp"):
            return self.mlp(x, cache.backend), cache
