"""How large a grammar may be. Limits count work and never time, so every machine accepts the same grammars."""

from specjax.errors import RequestError

MAX_CHARACTERS = 500_000
MAX_STEPS = 5_000_000
MAX_STATES = 2**17
MAX_CELLS = 2**23
MAX_NESTING = 256  # the frames of a row's stack

# A token that would go past one of these is not allowed, and the model spells its text with shorter ones.
MAX_PUSHES = 3
MAX_POPS = 4
MAX_ACTIONS = 512  # in one state


class Budget:
    """The work that is left for one grammar. A step is about a microsecond of Python."""

    def __init__(self) -> None:
        self.left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self.left -= steps
        if self.left < 0:
            raise too_large(f"compiling it takes more than {MAX_STEPS:,} steps")


def too_large(cause: str) -> RequestError:
    return RequestError(f"The grammar is too large: {cause}. Use fewer alternatives, or smaller counts in patterns.")


def check_length(text: str, what: str) -> None:
    if len(text) > MAX_CHARACTERS:
        raise too_large(f"{what} has more than {MAX_CHARACTERS:,} characters")
