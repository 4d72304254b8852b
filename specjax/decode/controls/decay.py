"""Top-p that narrows with each token (Lee et al., "Factuality Enhanced Language Models", 2022)."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Cutoffs
from specjax.pytree import Struct


class TopPDecay(Struct):
    factor: Float[Array, " B"]  # off at 1
    least: Float[Array, " B"]
    reset_token: Int[Array, " B"]  # after it, as at the start of the output, top-p has its full value; -1 for none

    def __call__(self, cutoffs: Cutoffs, history: History) -> Cutoffs:
        position, back = jnp.arange(history.tokens.shape[1]), jnp.arange(history.drafts.shape[-1])
        committed = (history.tokens == self.reset_token[:, None]) & (position < history.committed[:, None])
        start = jnp.maximum(jnp.where(committed, position + 1, 0).max(axis=1), history.prompt_lengths)
        drafted = (history.drafts == self.reset_token[:, None, None]) & (history.drafts >= 0)
        steps = jnp.where(drafted, back, (history.lengths - start[:, None])[..., None]).min(axis=-1)
        decayed = jnp.maximum(cutoffs.top_p * self.factor[:, None] ** steps, self.least[:, None])
        return cutoffs.replace(top_p=jnp.where(self.factor[:, None] < 1, decayed, cutoffs.top_p))
