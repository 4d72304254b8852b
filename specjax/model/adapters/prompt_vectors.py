"""Vectors in place of tokens. Ids past the vocabulary name the rows of a second table, so no loop knows of them."""

from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.model.layers.linear import Embedding
from specjax.model.target import Target
from specjax.pytree import rebuilt


def with_vectors(model: Target, vectors: Float[Array, "N F"], *, deep: bool = False) -> Target:
    """A model over the same arrays, which reads the id `vocab_size + i` as `vectors[i]`.

    They may be several times its width. It then embeds the first part, and if `deep` has the rest as `deep_features`.
    """
    model = rebuilt(model)
    model.embedding = _Extended(model.embedding, vectors, model.config.vocab_size, deep)
    return model


def deep_features(model: Target, tokens: Int[Array, "B Q"]) -> list[Float[Array, "B Q H"]]:
    """What is added after each of the first layers. It is zero for a token."""
    table = model.embedding
    if not (isinstance(table, _Extended) and table.deep):
        return []
    given = jnp.where((tokens >= table.first)[..., None], table.given(tokens), 0)
    return jnp.split(given, given.shape[-1] // table.spec.inputs, axis=-1)[1:]


class _Extended(Embedding):
    def __init__(self, base: Embedding, vectors: Float[Array, "N F"], first: int, deep: bool) -> None:
        self.spec = base.spec
        self.base = base
        self.vectors = nnx.data(vectors)
        self.first = first
        self.deep = deep

    def __call__(self, x: Float[Array, "... H"], backend: Backend, **options: Any) -> Float[Array, "... V"]:
        return self.base(x, backend, **options)

    def given(self, tokens: Array) -> Float[Array, "... F"]:
        return self.vectors.at[tokens - self.first].get(mode="clip")

    def lookup(self, tokens: Array, scale: float = 1.0) -> Float[Array, "... H"]:
        given = self.given(tokens)[..., : self.spec.inputs]
        return jnp.where((tokens >= self.first)[..., None], given, self.base.lookup(tokens, scale))
