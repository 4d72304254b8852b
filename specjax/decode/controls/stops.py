"""Stop sequences of several tokens."""

from jaxtyping import Array, Bool, Int

from specjax.decode.controls.base import Stopper, ends_with
from specjax.decode.controls.history import History


class StopSequences(Stopper):
    """A sequence counts if it lies wholly in the answer, and ends past the first `min_tokens`."""

    sequences: Int[Array, "B S L"]  # last token first, padded with -1
    min_tokens: Int[Array, " B"]

    def __call__(self, history: History) -> Bool[Array, "B N"]:
        sizes = (self.sequences >= 0).sum(axis=-1)[:, None]
        found = ends_with(history.last(self.sequences.shape[-1]), self.sequences)
        fits = (sizes > 0) & (sizes <= history.answered[..., None])
        return (found & fits).any(axis=-1) & (history.generated > self.min_tokens[:, None])
