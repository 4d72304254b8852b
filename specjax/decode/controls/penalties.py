"""The repetition penalty counts the prompt too, as in transformers. Presence and frequency count only the output."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.controls.base import Lean, Shaper, penalise
from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits


class Penalties(Shaper):
    repetition: Float[Array, " B"]  # off at 1
    presence: Float[Array, " B"]
    frequency: Float[Array, " B"]

    def __call__(self, logits: Logits, history: History) -> Logits:
        repetition, offset = self._terms(history, logits.shape[-1])
        return penalise(logits, repetition) + offset

    def lean(self, lean: Lean, history: History) -> Lean:
        repetition, offset = self._terms(history, lean.offset.shape[-1])
        return Lean(repetition[:, 0], lean.offset + offset[:, 0])

    def _terms(self, history: History, width: int) -> tuple[Logits, Logits]:
        counts = _counts(history, width)
        own = sum(history.drafts[..., step, None] == jnp.arange(width) for step in range(history.drafts.shape[-1]))
        prompt, output = counts[:, :1], counts[:, 1:] + own
        repetition, presence, frequency = (x[:, None, None] for x in (self.repetition, self.presence, self.frequency))
        return jnp.where(prompt + output > 0, repetition, 1), -frequency * output - presence * (output > 0)


def _counts(history: History, width: int) -> Int[Array, "B 2 V"]:
    """Of the prompt, and of the committed output. Counting afresh in each round leaves nothing to roll back."""
    batch, slots = history.tokens.shape
    position = jnp.arange(slots)
    in_output = (position >= history.prompt_lengths[:, None]).astype(jnp.int32)
    tokens = jnp.where(position < history.committed[:, None], history.tokens, width)
    return jnp.zeros((batch, 2, width), jnp.int32).at[jnp.arange(batch)[:, None], in_output, tokens].add(1, mode="drop")
