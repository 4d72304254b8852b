"""What a control is."""

import abc

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits
from specjax.pytree import Struct


class Lean(Struct):
    """The part of the shaping that all of a row's nodes share, in a form that costs a drafter next to nothing."""

    repetition: Float[Array, "B V"]
    offset: Float[Array, "B V"]

    def __call__(self, logits: Logits) -> Logits:
        return penalise(logits, self.repetition[:, None]) + self.offset[:, None]


class Shaper(Struct, abc.ABC):
    """Its arrays have the batch as their first axis. A row that does not use it must get its logits back exactly."""

    @abc.abstractmethod
    def __call__(self, logits: Logits, history: History) -> Logits: ...

    def lean(self, lean: Lean, history: History) -> Lean:
        return lean


class Stopper(Struct, abc.ABC):
    @abc.abstractmethod
    def __call__(self, history: History) -> Bool[Array, "B N"]:
        """Whether the output ends with each node."""


def penalise(logits: Logits, repetition: Float[Array, "B #N V"]) -> Logits:
    return jnp.where(logits > 0, logits / repetition, logits * repetition)


def ban(logits: Logits, tokens: Int[Array, "B #N K"], where: Bool[Array, "B #N #K"]) -> Logits:
    """Rule out the chosen tokens. An id of -1 stands for none."""
    batch, nodes, width = logits.shape
    index = (
        jnp.arange(batch)[:, None, None],
        jnp.arange(nodes)[:, None],
        jnp.where(where & (tokens >= 0), tokens, width),
    )
    return logits.at[index].set(-jnp.inf, mode="drop")


def ends_with(recent: Int[Array, "B N L"], sequences: Int[Array, "B S L"]) -> Bool[Array, "B N S"]:
    """Both are newest first, and sequences are padded with -1."""
    return ((sequences[:, None] == recent[:, :, None]) | (sequences[:, None] < 0)).all(axis=-1)
