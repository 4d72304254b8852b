"""The controls of a batch, in the order in which they act."""

import jax.numpy as jnp
from jaxtyping import Array, Bool

from specjax.decode.controls.base import Shaper, Stopper
from specjax.decode.controls.decay import TopPDecay
from specjax.decode.controls.grammar import Grammar
from specjax.decode.controls.history import History
from specjax.decode.sampling.cutoffs import Logits
from specjax.decode.sampling.logprobs import Scoring
from specjax.pytree import Struct


class Controls(Struct):
    """The parts that are present decide the program, and their arrays decide what each row gets."""

    used: Bool[Array, " B"]  # a round in which no running row uses a part skips them all
    shapers: tuple[Shaper, ...] = ()
    shaped: Bool[Array, " B"] | None = None  # the same for the shapers alone, which a grammar should not pay for
    grammar: Grammar | None = None
    decay: TopPDecay | None = None
    stoppers: tuple[Stopper, ...] = ()
    scoring: Scoring | None = None

    def shape(self, logits: Logits, history: History) -> Logits:
        """The grammar comes after this, so that nothing can undo it, and then the temperature and the cut-offs."""
        for shaper in self.shapers:
            logits = shaper(logits, history)
        return logits

    def any_shaped(self, rows: Bool[Array, " B"]) -> Bool[Array, ""]:
        return (rows & (self.used if self.shaped is None else self.shaped)).any()

    def stops(self, history: History) -> Bool[Array, "B N"]:
        stops = jnp.zeros(history.depths.shape, bool)
        for stopper in self.stoppers:
            stops |= stopper(history)
        return stops
