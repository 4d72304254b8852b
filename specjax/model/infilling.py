"""GLM's blank infilling. A context with a mask token in it attends both ways, and the answer stands for that mask."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Bool, Int

from specjax.errors import RequestError
from specjax.model.row_media import RowMedia

type Tokens = Int[Array | np.ndarray, "B T"]


@dataclasses.dataclass(frozen=True)
class Infilling:
    start_token: int  # of the answer. All before the first is the context
    generation_mask: int  # [gMASK]. The first of these is the blank, or else the first `mask`
    mask: int

    def row_media(self, tokens: Tokens) -> RowMedia:
        """The context is one block. It is all of a row that has no start token."""
        xp = tokens.__array_namespace__()
        context = self._in_context(tokens).sum(axis=1, dtype=np.int32)
        blocks = xp.stack([0 * context, 0 * context + 1, context], axis=1)[:, None]
        blank = xp.asarray(self._candidates(tokens).argmax(axis=1), np.int32)
        return RowMedia(blocks=blocks, both_ways=True, blank=blank)

    def has_blank(self, tokens: Tokens) -> Bool[Array | np.ndarray, " B"]:
        return self._candidates(tokens).any(axis=1) & (tokens == self.start_token).any(axis=1)

    def context_length(self, prompt: Sequence[int]) -> int:
        self.check(np.array([prompt]))
        return prompt.index(self.start_token)

    def check(self, tokens: Int[np.ndarray, "B T"]) -> None:
        if not self.has_blank(tokens).all():
            raise RequestError(
                f"This model fills a blank, so a prompt needs the id {self.generation_mask} ([gMASK]) or {self.mask} "
                f"([MASK]), and after it {self.start_token} (<sop>). A usual prompt ends with [gMASK] and <sop>."
            )

    def _in_context(self, tokens: Tokens) -> Bool[Array | np.ndarray, "B T"]:
        return (tokens == self.start_token).cumsum(axis=1) == 0

    def _candidates(self, tokens: Tokens) -> Bool[Array | np.ndarray, "B T"]:
        in_context = self._in_context(tokens)
        preferred = in_context & (tokens == self.generation_mask)
        return preferred | (in_context & (tokens == self.mask) & ~preferred.any(axis=1, keepdims=True))
