"""What the kinds of drafter share: at each depth, match the target's distribution over the draft vocabulary."""

import abc
from pathlib import Path
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from specjax.kernels.invariant import stored
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.config import ModelConfig
from specjax.model.target import Target, soft_cap
from specjax.model.weight_map import Names
from specjax.pytree import Struct, static
from specjax.train.data.batches import Batch
from specjax.train.data.teacher import States
from specjax.train.settings import Plan

RANKS = 10  # accuracy is counted for this many of a drafter's best guesses
_DEPTH_DECAY = 0.8
# Matching the target's final state too keeps a head from learning scarce data by heart. With plenty it only
# constrains the head, which is why EAGLE-3 dropped it. So its weight falls as the data grows past this size.
_STATE_WEIGHT, _SCARCE_TOKENS = 30.0, 50_000


class Tally(Struct):
    """Sums over slots, so that tallies add up across batches."""

    slots: Float[Array, " depth"]
    loss: Float[Array, " depth"]  # the KL divergence from the target
    hits: Float[Array, "depth RANKS"]  # how often the target's best token was the drafter's first, second... guess

    @property
    def mean_loss(self) -> float:
        return float(self.loss.sum()) / max(float(self.slots.sum()), 1)

    @property
    def accuracy(self) -> Float[np.ndarray, "depth RANKS"]:
        return np.asarray(self.hits) / np.maximum(self.slots, 1)[:, None]


class Guess(Struct):
    logits: Float[Array, "B T D"]  # best in the target's dtype: moving them is most of a small model's step
    state: Float[Array, "B T H"] | None = None  # what the target's own output rows made them from, if they did


class Recipe[N: nnx.Module](Struct, abc.ABC):
    """How one kind of network is made, run on whole sequences, and saved."""

    trained: ClassVar[nnx.filterlib.Filter] = nnx.Param
    fits_its_tree: ClassVar[bool] = False  # so the program that decodes with it is known only at the end

    target: Target
    token_ids: Int[Array, " D"]
    num_tokens: Float[Array, ""] | float  # how many the data has to teach
    depth: int = static()

    @staticmethod
    @abc.abstractmethod
    def taps(target: ModelConfig) -> tuple[int, ...]:
        """The states that it reads. The last is the final state."""

    @abc.abstractmethod
    def create(self, plan: Plan, key: Array, batch: Batch, states: States) -> N:
        """A new float32 network. The batch shows the scale of the target's states."""

    @abc.abstractmethod
    def guess(self, network: N, tokens: Int[Array, "B T"], states: States) -> list[Guess]:
        """At depth j, counted from 0, slot t predicts the token at t + j + 2."""

    @abc.abstractmethod
    def export(self, network: N, held_out: Tally, folder: Path) -> None: ...

    @abc.abstractmethod
    def tensor_names(self, network: N) -> Names:
        """What each of its variables is called in a checkpoint."""

    def output_rows(self) -> Float[Array, "D H"]:
        """With the scale of the target's logits folded in."""
        matrix = self.target.output_head.matrix()
        rows = (matrix.dense(self.target.dtype) if isinstance(matrix, QuantizedMatrix) else matrix)[self.token_ids]
        return rows * self.target.config.logit_scale

    def loss(self, network: N, batch: Batch, states: States) -> tuple[Float[Array, ""], Tally]:
        """Summed over slots. One whose token cannot be drafted counts as a miss, and has no divergence."""
        wanted = jnp.einsum("bth,dh->btd", states[:, :, -1], self.output_rows(), preferred_element_type=jnp.float32)
        wanted = soft_cap(wanted, self.target.config.logit_cap)
        log_wanted = jax.nn.log_softmax(wanted)
        chances, best = jnp.exp(log_wanted), wanted.argmax(axis=-1)
        entropy = -(chances * log_wanted).sum(axis=-1)
        chances = stored(chances.astype(self.target.dtype))  # every depth reads them twice
        known = jnp.zeros(self.target.config.vocab_size, bool).at[self.token_ids].set(True)[batch.tokens]

        rows, total = [], jnp.zeros(())
        for depth, guess in enumerate(self.guess(network, jnp.asarray(batch.tokens), states)):
            # The target chose the token at t + depth + 2 from its state one place before.
            slot, source, token = np.s_[:, : -depth - 2], np.s_[:, depth + 1 : -1], np.s_[:, depth + 2 :]
            logits, taught = guess.logits[slot].astype(jnp.float32), batch.taught[token]
            counted = taught & known[token]
            divergence = jax.nn.logsumexp(logits, axis=-1) - (chances[source] * logits).sum(axis=-1) - entropy[source]
            rank = _rank(guess.logits[slot], best[source][..., None])
            hits = (counted[..., None] & (rank[..., None] == jnp.arange(RANKS))).sum(axis=(0, 1))
            rows.append((taught.sum(), loss := divergence.sum(where=counted), hits))
            if guess.state is not None:
                final = states[source][:, :, -1].astype(jnp.float32)
                error = jnp.square(guess.state[slot] - final).sum(axis=-1) / jnp.square(final).sum(axis=-1).clip(1e-6)
                loss += _STATE_WEIGHT * jnp.minimum(_SCARCE_TOKENS / self.num_tokens, 1) * error.sum(where=taught)
            total += _DEPTH_DECAY**depth * loss
        return total, Tally(*(jnp.stack(column).astype(jnp.float32) for column in zip(*rows, strict=True)))


def _rank(logits: Float[Array, "B T D"], index: Int[Array, "B T 1"]) -> Int[Array, "B T"]:
    """Of equal logits, the first ranks highest."""
    own = jnp.take_along_axis(logits, index, axis=-1)
    return jnp.where(jnp.arange(logits.shape[-1]) < index, logits >= own, logits > own).sum(axis=-1)


def cast[T](tree: T, dtype: jnp.dtype) -> T:
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)
