"""The heads with which DSpark and DFlash2 score a draft by the token before it.

Each makes a short query from that token. A candidate's logit then gains the product of the query and its own code.
"""

import abc
import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.kernels.choice import Backend
from specjax.model.layers.linear import Embedding, Linear

type Codes = Float[Array, "B W R"]


@dataclasses.dataclass(frozen=True)
class SuccessorConfig:
    kind: Literal["vanilla", "gated", "rnn", "selector"]  # DSpark's three Markov heads, and DFlash2's
    rank: int
    top_k: int | None = None  # how many of a slot's best tokens it was trained to choose from, if not from all


class SuccessorHead(nnx.Module, abc.ABC):
    """Any token can come before a draft, but only the `drafted` ones have a logit to add to."""

    def __init__(self, rank: int, vocab_size: int, drafted: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.predecessor_codebook = Embedding(rank, vocab_size, dtype, rngs)
        self.successor_codebook = Embedding(rank, drafted, dtype, rngs)

    def prepare(self, final: Float[Array, "B depth H"], backend: Backend) -> Float[Array, "B depth F"]:
        """What `query` needs of the slots' states, for all depths at once."""
        return final

    @abc.abstractmethod
    def query(
        self, prepared: Float[Array, "B 1 F"], previous: Int[Array, "B W"], carried: Codes, backend: Backend
    ) -> tuple[Codes, Codes]:
        """The query for the children of each `previous` token, and what they carry on. The root carries zeros."""


class Markov(SuccessorHead):
    def query(
        self, prepared: Float[Array, "B 1 H"], previous: Int[Array, "B W"], carried: Codes, backend: Backend
    ) -> tuple[Codes, Codes]:
        return self.predecessor_codebook.lookup(previous), carried


class GatedMarkov(SuccessorHead):
    def __init__(self, width: int, rank: int, vocab_size: int, drafted: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(rank, vocab_size, drafted, dtype, rngs)
        self.gate = Linear(width + rank, rank, dtype, rngs, split="replicated", bias=True, quantization="never")

    def query(
        self, prepared: Float[Array, "B 1 H"], previous: Int[Array, "B W"], carried: Codes, backend: Backend
    ) -> tuple[Codes, Codes]:
        codes = self.predecessor_codebook.lookup(previous)
        states = jnp.repeat(prepared, previous.shape[1], axis=1)
        return jax.nn.sigmoid(self.gate(jnp.concatenate([states, codes], axis=-1), backend)) * codes, carried


class RecurrentMarkov(SuccessorHead):
    """Its state sums up a node's whole path from the root."""

    def __init__(self, width: int, rank: int, vocab_size: int, drafted: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(rank, vocab_size, drafted, dtype, rngs)
        self.cell = Linear(2 * rank + width, 3 * rank, dtype, rngs, split="replicated", bias=True, quantization="never")

    def query(
        self, prepared: Float[Array, "B 1 H"], previous: Int[Array, "B W"], carried: Codes, backend: Backend
    ) -> tuple[Codes, Codes]:
        states = jnp.repeat(prepared, previous.shape[1], axis=1)
        joined = jnp.concatenate([carried, self.predecessor_codebook.lookup(previous), states], axis=-1)
        gate, update, output = jnp.split(self.cell(joined, backend), 3, axis=-1)
        kept = jax.nn.sigmoid(gate)
        return jnp.tanh(output), kept * carried + (1 - kept) * jnp.tanh(update)


class Selector(SuccessorHead):
    def __init__(self, width: int, rank: int, vocab_size: int, drafted: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(rank, vocab_size, drafted, dtype, rngs)
        self.projection = Linear(width, rank, dtype, rngs, split="replicated", quantization="int8")

    def prepare(self, final: Float[Array, "B depth H"], backend: Backend) -> Float[Array, "B depth R"]:
        return self.projection(final, backend)

    def query(
        self, prepared: Float[Array, "B 1 R"], previous: Int[Array, "B W"], carried: Codes, backend: Backend
    ) -> tuple[Codes, Codes]:
        return self.predecessor_codebook.lookup(previous) * prepared, carried


def successor_head(
    config: SuccessorConfig, width: int, vocab_size: int, drafted: int, dtype: DTypeLike, rngs: nnx.Rngs
) -> SuccessorHead:
    if config.kind == "vanilla":
        return Markov(config.rank, vocab_size, drafted, dtype, rngs)
    if config.kind == "gated":
        return GatedMarkov(width, config.rank, vocab_size, drafted, dtype, rngs)
    if config.kind == "rnn":
        return RecurrentMarkov(width, config.rank, vocab_size, drafted, dtype, rngs)
    return Selector(width, config.rank, vocab_size, drafted, dtype, rngs)
