"""A compiled grammar, and the limits on its size."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int32

from specjax.errors import RequestError

MAX_CELLS = 2**23
MAX_CHARACTERS = 500_000

type Transitions = Int32[np.ndarray, "S C"]  # for each state and class of symbols, the next state or -1
type StateMask = Bool[np.ndarray, " S"]


@dataclasses.dataclass(frozen=True, eq=False)
class Automaton:
    """Which tokens may come next. State 0 is the start.

    An EOS is allowed exactly where the text is complete, and leads to a state that allows only EOS. Every state allows
    some token, and has a way to the end.
    """

    classes: Int32[np.ndarray, " V"]  # tokens that act alike in every state share a class
    table: Int32[np.ndarray, "S C"]  # the next state, or -1 if the class is not allowed
    forced: Int32[np.ndarray, " S"]  # the likeliest token where the coming text is determined, or -1

    @property
    def nbytes(self) -> int:
        return self.classes.nbytes + self.table.nbytes + self.forced.nbytes

    def state_after(self, tokens: Sequence[int], state: int = 0) -> int:
        """The state that `tokens` lead to, or -1 if one of them is not allowed."""
        for token in tokens:
            if state < 0:
                break
            state = int(self.table[state, self.classes[token]])
        return state


def too_large(cause: str) -> RequestError:
    return RequestError(f"The grammar is too large: {cause}. Use fewer or smaller length bounds, or less nesting.")


def check_length(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise too_large(f"{what} has more than {MAX_CHARACTERS:,} characters")
