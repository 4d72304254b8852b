"""The model as one of several devices runs it, under `shard_map`: some heads, part of each MLP, some of the tokens."""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.model.config import LlamaConfig
from specjax.model.families.llama import Llama
from specjax.model.layers.block import Block, Cache, Embedding
from specjax.model.layers.rope import Rotation
from specjax.model.parallel.mesh import AXIS


class ShardedLlama(Llama):
    """Its config counts one device's heads. It takes over the parts of `model`, which are split already."""

    def __init__(self, model: Llama, config: LlamaConfig) -> None:
        self.config = config
        self.embedding = _ShardedEmbedding(model.embedding)
        self.layers = nnx.List([_ShardedBlock(layer, config) for layer in model.layers])
        self.norm, self.head = model.norm, model.head

    def logits(self, final: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... V"]:
        return gather_logits(super().logits(final, backend), self.config.vocab_size)


class OwnTokens(Llama):
    """A `ShardedLlama` whose logits are only for this device's tokens, with -inf past the end of the vocabulary."""

    def __init__(self, model: Llama) -> None:
        self.config, self.embedding, self.layers = model.config, model.embedding, model.layers
        self.norm, self.head = model.norm, model.head

    def token_ids(self) -> Int[Array, " D"]:
        count = -(-self.config.vocab_size // lax.axis_size(AXIS))
        return count * lax.axis_index(AXIS) + jnp.arange(count)

    def logits(self, final: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... D"]:
        return jnp.where(self.token_ids() < self.config.vocab_size, super().logits(final, backend), -jnp.inf)


@jax.named_scope("gather_logits")
def gather_logits(own: Float[Array, "... D"], vocab_size: int) -> Float[Array, "... V"]:
    return lax.all_gather(own, AXIS, axis=own.ndim - 1, tiled=True)[..., :vocab_size]


class _ShardedEmbedding(Embedding):
    def __init__(self, embedding: Embedding) -> None:
        self.weight, self.bias = embedding.weight, None

    def lookup(self, tokens: Array) -> Float[Array, "... H"]:
        count = len(self.weight[...])
        own = tokens - count * lax.axis_index(AXIS)
        return lax.psum(jnp.where(((own >= 0) & (own < count))[..., None], super().lookup(own), 0), AXIS)


class _ShardedBlock(Block):
    """Each half of a layer ends in a sum over the devices, to which the first one brings the residual."""

    def __init__(self, block: Block, config: LlamaConfig) -> None:
        self.norm, self.attention, self.mlp = block.norm, block.attention, block.mlp
        self.attention.heads, self.attention.kv_heads = config.num_heads, config.num_kv_heads

    def __call__[C: Cache](
        self, x: Float[Array, "B Q H"], rotation: Rotation, cache: C, layer: int
    ) -> tuple[Float[Array, "B Q H"], C]:
        first, mlp = lax.axis_index(AXIS) == 0, self.mlp
        with jax.named_scope("attention"):
            x, cache = self.attention(x, rotation, cache, layer, norm=self.norm, residual=jnp.where(first, x, 0))
            x = lax.psum(x, AXIS)
        with jax.named_scope("mlp"):
            hidden = mlp.gate_up(x, cache.backend, norm=mlp.norm, gated=True)
            return lax.psum(mlp.down(hidden, cache.backend, residual=jnp.where(first, x, 0)), AXIS), cache
