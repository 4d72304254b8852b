"""Vectors in place of tokens. Ids past the vocabulary name the rows of a second table, so no loop knows of them."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from specjax.kernels.choice import Backend
from specjax.model.layers.linear import Embedding
from specjax.model.target import Target
from specjax.pytree import rebuilt


def with_vectors(model: Target, vectors: Float[Array, "N H"]) -> Target:
    """A model over the same arrays, which reads the id `vocab_size + i` as `vectors[i]`."""
    model = rebuilt(model)
    model.embedding = _Extended(model.embedding, vectors, model.config.vocab_size)
    return model


class _Extended(Embedding):
    def __init__(self, base: Embedding, vectors: Float[Array, "N H"], first: int) -> None:
        self.spec = base.spec
        self.base = base
        self.vectors = nnx.data(vectors)
        self.first = first

    def __call__(self, x: Float[Array, "... H"], backend: Backend, **options: Any) -> Float[Array, "... V"]:
        return self.base(x, backend, **options)

    def lookup(self, tokens: Array, scale: float = 1.0) -> Float[Array, "... H"]:
        given = self.vectors.at[tokens - self.first].get(mode="clip")
        return jnp.where((tokens >= self.first)[..., None], given, self.base.lookup(tokens, scale))
