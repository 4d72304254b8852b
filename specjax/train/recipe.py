"""What the kinds of drafter share: at each depth, match the target's distribution over the draft vocabulary."""

import abc
from pathlib import Path
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.model.config import LlamaConfig
from specjax.model.llama import Llama
from specjax.pytree import Struct, static
from specjax.train.batches import Batch
from specjax.train.settings import Plan
from specjax.train.teacher import States

RANKS = 10  # accuracy is counted for this many of a drafter's best guesses
_DEPTH_DECAY = 0.8


class Tally(Struct):
    """Sums over slots, so that tallies add up across batches."""

    slots: Float[Array, " depth"]
    loss: Float[Array, " depth"]  # the KL divergence from the target
    hits: Float[Array, "depth RANKS"]  # how often the target's best token was the drafter's first, second... guess

    def __add__(self, other: Self) -> Self:
        return jax.tree.map(lambda a, b: a + b, self, other)

    @property
    def mean_loss(self) -> float:
        return float(self.loss.sum() / max(self.slots.sum(), 1))

    @property
    def accuracy(self) -> Float[np.ndarray, "depth RANKS"]:
        return np.asarray(self.hits) / np.maximum(self.slots, 1)[:, None]


class Recipe[N: nnx.Module](Struct, abc.ABC):
    """How one kind of network is made, run on whole sequences, and saved."""

    trained: ClassVar[nnx.filterlib.Filter] = nnx.Param

    target: Llama
    token_ids: Int[Array, " D"]
    depth: int = static()

    @staticmethod
    @abc.abstractmethod
    def taps(target: LlamaConfig) -> tuple[int, ...]:
        """The states that it reads. The last is the final state."""

    @abc.abstractmethod
    def create(self, plan: Plan, key: Array, batch: Batch, states: States) -> N:
        """A new float32 network. The batch shows the scale of the target's states."""

    @abc.abstractmethod
    def logits(self, network: N, tokens: Int[Array, "B T"], states: States) -> list[Float[Array, "B T D"]]:
        """At depth j, counted from 0, slot t predicts the token at t + j + 2."""

    @abc.abstractmethod
    def export(self, network: N, held_out: Tally, folder: Path) -> None: ...

    def output_rows(self) -> Float[Array, "D H"]:
        head = self.target.embedding if self.target.head is None else self.target.head
        return head.weight[...][self.token_ids]

    def loss(self, network: N, batch: Batch, states: States) -> tuple[Float[Array, ""], Tally]:
        """Summed over slots. One whose token is outside the draft vocabulary counts as a miss, and teaches nothing."""
        wanted = jnp.einsum("bth,dh->btd", states[:, :, -1], self.output_rows(), preferred_element_type=jnp.float32)
        log_wanted = jax.nn.log_softmax(wanted)
        chances, best = jnp.exp(log_wanted), wanted.argmax(axis=-1)
        entropy = -(chances * log_wanted).sum(axis=-1)
        known = jnp.zeros(self.target.config.vocab_size, bool).at[self.token_ids].set(True)[batch.tokens]

        rows = []
        for depth, logits in enumerate(self.logits(network, jnp.asarray(batch.tokens), states)):
            # The target chose the token at t + depth + 2 from its state one place before.
            logits, source, token = logits[:, : -depth - 2], np.s_[:, depth + 1 : -1], np.s_[:, depth + 2 :]
            counted = batch.taught[token] & known[token]
            divergence = jax.nn.logsumexp(logits, axis=-1) - (chances[source] * logits).sum(axis=-1) - entropy[source]
            rank = (logits > jnp.take_along_axis(logits, best[source][..., None], axis=-1)).sum(axis=-1)
            hits = (counted[..., None] & (rank[..., None] == jnp.arange(RANKS))).sum(axis=(0, 1))
            rows.append((batch.taught[token].sum(), jnp.where(counted, divergence, 0).sum(), hits))
        tally = Tally(*(jnp.stack(column).astype(jnp.float32) for column in zip(*rows, strict=True)))
        return (tally.loss * _DEPTH_DECAY ** np.arange(self.depth)).sum(), tally


def cast[T](tree: T, dtype: jnp.dtype) -> T:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)
