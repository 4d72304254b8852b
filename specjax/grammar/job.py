"""What there is to compile."""

from typing import NamedTuple


class Thoughts(NamedTuple):
    """The tags around a model's thoughts. With no `start`, the output begins inside them."""

    start: str | None
    end: str


class Job(NamedTuple):
    format: str | None  # as JSON. With none, the answer is free, and the automaton only follows the thoughts
    thoughts: Thoughts | None = None
    prefix: str = ""  # of the text, which the automaton starts after
    stack: bool = True  # without one, counts are states and recursion is cut off
