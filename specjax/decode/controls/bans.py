"""Controls that rule out a few tokens after each node."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from specjax.decode.controls.base import Shaper, ban, ends_with
from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits
from specjax.pytree import static

_BLOCK = 256


class MinTokens(Shaper):
    count: Int[Array, " B"]
    stop_tokens: Int[Array, "B E"]

    def __call__(self, logits: Logits, history: History) -> Logits:
        return ban(logits, self.stop_tokens[:, None], (history.generated < self.count[:, None])[..., None])


class BadWords(Shaper):
    """A word may begin in the prompt, as in transformers."""

    words: Int[Array, "B S L"]  # last token first, padded with -1

    def __call__(self, logits: Logits, history: History) -> Logits:
        begun = ends_with(history.last(self.words.shape[-1] - 1), self.words[..., 1:])
        # transformers also lets a word be if it would be the whole sequence, from the prompt's first token on.
        inside = (self.words >= 0).sum(axis=-1)[:, None] <= history.lengths[..., None]
        return ban(logits, self.words[:, None, :, 0], begun & inside)


class NoRepeat(Shaper):
    """No n-gram of the prompt or the output may occur again."""

    size: Int[Array, " B"]  # off at 0
    longest: int = static()

    def __call__(self, logits: Logits, history: History) -> Logits:
        back = jnp.arange(self.longest - 1)
        recent, ignored = history.last(len(back)), (back >= self.size[:, None] - 1)[:, None, None]

        # A block at a time, so that time follows the longest row that asks for it, and memory no length at all.
        def one_block(block: Int[Array, ""], logits: Logits) -> Logits:
            tokens = history.at(block * _BLOCK + jnp.arange(-len(back), _BLOCK))
            before = tokens[..., len(back) + jnp.arange(_BLOCK)[:, None] - 1 - back]
            same = (((before == recent[:, :, None]) & (before >= 0)) | ignored).all(axis=-1)
            return ban(logits, tokens[..., len(back) :], same & (self.size > 0)[:, None, None])

        end = jnp.where(self.size[:, None] > 0, history.lengths, 0).max()
        return lax.fori_loop(0, (end + _BLOCK - 1) // _BLOCK, one_block, logits)
