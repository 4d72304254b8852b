"""Gemma 4's assistant: a few small layers that have only queries, and attend to the target's keys and values."""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cache.spec import Cache
from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.model.config import ModelConfig
from specjax.model.families.gemma4 import Gemma4Config, Gemma4Layer
from specjax.model.layers.block import Hidden
from specjax.model.layers.linear import Embedding, Linear, output_head
from specjax.model.layers.rope import Rotation
from specjax.model.layers.router import largest


@dataclasses.dataclass(frozen=True)
class Clusters:
    """The vocabulary in `count` equal parts, of which a step scores only the `top_k` likeliest."""

    count: int
    top_k: int


@dataclasses.dataclass(frozen=True)
class AssistantConfig:
    layers: Gemma4Config  # in which no layer has keys of its own
    target_hidden_size: int
    clusters: Clusters | None = None

    def sources(self, target: ModelConfig) -> tuple[int, ...]:
        """For each layer, the target's last one of that kind that keeps keys and values. Raises if they do not fit."""
        own = self.layers
        if not isinstance(target, Gemma4Config):
            raise DrafterError(f"A Gemma 4 assistant drafts only for Gemma 4, and not for {target.model_type}")
        last = {local: layer for layer, local in enumerate(target.local_layers) if target.sources[layer] is None}
        if not last.keys() >= set(own.local_layers):
            raise DrafterError("This assistant reads a layer with a sliding window, and the target has none")
        sources = tuple(last[local] for local in own.local_layers)
        sizes: list[tuple[str, object, object]] = [
            ("a hidden size of", self.target_hidden_size, target.hidden_size),
            ("a vocabulary size of", own.vocab_size, target.vocab_size),
        ]
        for layer, source in enumerate(sources):
            sizes.append(("key heads (number, size)", tuple(own.heads_of(layer)), tuple(target.heads_of(source))))
        for what, made_for, found in sizes:
            if made_for != found:
                raise DrafterError(
                    f"This assistant was made for a target with {what} {made_for}, and this one has {found}. "
                    "Use the assistant that was published with this model."
                )
        return sources


class ClusteredHead(nnx.Module):
    """An output head that reads only the rows of the likeliest clusters. The other tokens score below them all."""

    def __init__(self, config: ModelConfig, clusters: Clusters, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.top_k = clusters.top_k
        self.table = Embedding(config.hidden_size, config.vocab_size, dtype, rngs)
        self.centroids = Linear(config.hidden_size, clusters.count, dtype, rngs, split="replicated")
        self.order = nnx.Variable(jnp.arange(config.vocab_size, dtype=jnp.int32))  # the tokens, cluster by cluster

    def __call__(self, x: Hidden, backend: Backend, *, dtype: DTypeLike) -> Float[Array, "B Q V"]:
        chosen = largest(self.centroids(x, backend, dtype=jnp.float32), self.top_k)
        members = self.order[...].reshape(self.centroids.spec.outputs, -1)
        tokens = members[chosen].reshape(*x.shape[:-1], -1)
        scores = jnp.einsum("bqh,bqnh->bqn", x, self.table.lookup(tokens), preferred_element_type=dtype)
        floor = jnp.broadcast_to(scores.min(axis=-1, keepdims=True) - 1, (*x.shape[:-1], members.size))
        return jnp.put_along_axis(floor, tokens, scores, axis=-1, inplace=False)


class AssistantNetwork(nnx.Module):
    def __init__(self, config: AssistantConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        shape = config.layers
        self.join = Linear(2 * config.target_hidden_size, shape.hidden_size, dtype, rngs, split="replicated")
        self.layers = nnx.List([Gemma4Layer(shape, index, dtype, rngs) for index in range(shape.num_layers)])
        self.norm = shape.create_norm(dtype)
        self.widen = Linear(shape.hidden_size, config.target_hidden_size, dtype, rngs, split="replicated")
        self.head: Linear | ClusteredHead
        if config.clusters is None:
            self.head = output_head(shape.hidden_size, shape.vocab_size, dtype, rngs)
        else:
            self.head = ClusteredHead(shape, config.clusters, dtype, rngs)

    def __call__(
        self,
        embedded: Float[Array, "B Q target"],
        states: Float[Array, "B Q target"],
        positions: Int[Array, "B 1"],
        caches: Sequence[Cache],
    ) -> Hidden:
        """From the target's embedding of a token and the state before it, with a cache for each layer to read."""
        shape = self.config.layers
        x = self.join(jnp.concatenate([embedded, states], axis=-1), caches[0].backend)
        for index, (layer, cache) in enumerate(zip(self.layers, caches, strict=True)):
            rotation = Rotation.at(positions, shape.rope_of(index), shape.heads_of(index).size)
            x, _ = layer(x, rotation, cache, index)
        return self.norm(x)

    def logits(self, final: Hidden, backend: Backend) -> Float[Array, "B Q V"]:
        """transformers caps none of an assistant's, whatever its config says."""
        return self.head(final, backend, dtype=jnp.float32)
