"""Which of the target's tokens a row of logits is for: all, a drafter's reduced set, or one device's share."""

from typing import Any, Self, cast

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.select import likeliest, top_k
from specjax.kernels.choice import Backend
from specjax.model.parallel.mesh import EVERY_AXIS, gather_logits
from specjax.model.target import Target
from specjax.pytree import Struct, static


class Vocabulary(Struct):
    token_ids: Int[Array, " D"] | None = None  # None if the logits are in the target's order

    @classmethod
    def of(cls, model: Target) -> tuple[Target, "Vocabulary"]:
        """The model to take logits from, and what they are for."""
        if model.output_head.spec.devices == 1:
            return model, cls()
        own = _OwnTokens(model)
        return cast(Target, own), _Share(jnp.minimum(own.token_ids(), model.config.vocab_size - 1))

    @classmethod
    def of_head(cls, target: Target, token_ids: Int[Array, " D"] | None, *, own: bool) -> tuple[Target, "Vocabulary"]:
        """For a drafter's network, which has an output head of its `own` or uses the target's."""
        return (target, cls(token_ids)) if own else cls.of(target)

    @property
    def is_split(self) -> bool:
        return isinstance(self, _Share)

    def tokens(self, index: Int[Array, "..."]) -> Int[Array, "..."]:
        return index if self.token_ids is None else self.token_ids[index]

    def top(self, scores: Float[Array, "... D"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
        """The k best scores, best first, and their tokens."""
        best, index = top_k(scores, k)
        return best, self.tokens(index)

    def drafts(
        self, scores: Float[Array, "... D"], k: int, *, exact: bool
    ) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
        """`top`, with log-probabilities. Unless it is `exact`, a token after the first may now and then be missed."""
        if exact and k > 1:
            return self._exact_drafts(scores, k)
        log_probs, index = likeliest(scores, k)
        return jnp.minimum(log_probs, 0), self.tokens(index)

    def logsumexp(self, scores: Float[Array, "... D"]) -> Float[Array, "... 1"]:
        return jax.nn.logsumexp(scores, axis=-1, keepdims=True)

    def whole(self, logits: Float[Array, "B N D"], size: int) -> Logits:
        """Under the target's ids, with -inf for the tokens that they lack."""
        if self.token_ids is None:
            return jnp.pad(logits, [(0, 0), (0, 0), (0, size - logits.shape[-1])], constant_values=-jnp.inf)
        return jnp.full((*logits.shape[:2], size), -jnp.inf, logits.dtype).at[..., self.token_ids].set(logits)

    def _exact_drafts(self, scores: Float[Array, "... D"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
        best, tokens = self.top(scores, k)
        return jnp.minimum(best - self.logsumexp(scores), 0), tokens


class _OwnTokens:
    """A split model whose logits are only for this device's tokens, with -inf past the end of the vocabulary."""

    def __init__(self, model: Target) -> None:
        self._model = model

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def token_ids(self) -> Int[Array, " D"]:
        count = -(-self._model.config.vocab_size // self._model.output_head.spec.devices)
        return count * lax.axis_index(EVERY_AXIS) + jnp.arange(count)

    def logits(self, final: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... D"]:
        known = self.token_ids() < self._model.config.vocab_size
        return jnp.where(known, self._model.local_logits(final, backend), -jnp.inf)


class _Share(Vocabulary):
    """Devices trade their few best, and gather all logits only for `whole`."""

    def top(self, scores: Float[Array, "... D"], k: int) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
        own = super().top(scores, min(k, scores.shape[-1]))
        finalists, tokens = lax.all_gather(own, EVERY_AXIS, axis=scores.ndim - 1, tiled=True)
        best, index = top_k(finalists, k)
        return best, jnp.take_along_axis(tokens, index, axis=-1, mode="promise_in_bounds")

    def drafts(
        self, scores: Float[Array, "... D"], k: int, *, exact: bool
    ) -> tuple[Float[Array, "... k"], Int[Array, "... k"]]:
        return self._exact_drafts(scores, k)

    def logsumexp(self, scores: Float[Array, "... D"]) -> Float[Array, "... 1"]:
        own = super().logsumexp(scores)
        return super().logsumexp(lax.all_gather(own, EVERY_AXIS, axis=scores.ndim - 1, tiled=True))

    def whole(self, logits: Float[Array, "B N D"], size: int) -> Logits:
        return gather_logits(logits, size)


class Scores(Struct):
    """The target's logits for the nodes of a tree."""

    logits: Float[Array, "B N D"]
    vocabulary: Vocabulary
    size: int = static()  # of the whole vocabulary

    @classmethod
    def of(cls, logits: Logits) -> Self:
        return cls(logits, Vocabulary(), logits.shape[-1])

    @property
    def is_split(self) -> bool:
        return self.vocabulary.is_split

    def whole(self) -> Logits:
        return self.vocabulary.whole(self.logits, self.size)
