"""A compiled grammar: a pushdown automaton over tokens, in the arrays that the device reads."""

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Int, Int32

from specjax.grammar.limits import MAX_ACTIONS, MAX_CELLS, MAX_NESTING, MAX_POPS, MAX_PUSHES, too_large

# The columns of a state. It has a cell for each class from FIRST up to LAST, at CELLS plus the class.
CELLS, FIRST, LAST, ACTIONS, FORCED, CLOSER = range(6)
STATE_WIDTH = CLOSER + 1
# FORCED is the likeliest token where the coming text is determined, or -1. CLOSER is, in a model's thoughts, the next
# token of the tag that ends them, and elsewhere one of these:
IN_ANSWER = -1
BEFORE_ANSWER = -2

# The columns of an action. The top frame's counter must be from LOW to HIGH. Then, if EXIT is -1, that counter grows by
# the first of COUNTS, as many as PUSHES frames are pushed with SITES and the other COUNTS, and TARGET is the next
# state. Otherwise the frame is popped, and the state that it returns to reads the rest of the token, of class TARGET.
LOW, HIGH, EXIT, TARGET, PUSHES, SITES = range(6)
COUNTS = SITES + MAX_PUSHES
ACTION_WIDTH = COUNTS + 1 + MAX_PUSHES

type Transitions = Int32[np.ndarray, "S C"]  # for each state and class, the next state or -1


class Position(NamedTuple):
    state: int = 0
    frames: tuple[tuple[int, int], ...] = ((0, 0),)  # a site and a counter for each, from the bottom up


_START = Position()


@dataclasses.dataclass(frozen=True, eq=False)
class Automaton:
    """Which tokens may come next.

    An EOS is allowed exactly where the text is complete, and leads to a state that allows only EOS. Every position
    has a way to the end, unless that needs a deeper stack.
    """

    classes: Int32[np.ndarray, " V"]  # tokens that act alike in every state share a class
    states: Int32[np.ndarray, "S STATE_WIDTH"]
    # -1 if the class is not allowed; the number of one of the state's actions; or the next state plus MAX_ACTIONS
    cells: Int32[np.ndarray, " n"]
    actions: Int32[np.ndarray, "A ACTION_WIDTH"]
    returns: Int32[np.ndarray, " R"]  # at a frame's site plus an action's exit, the state that a pop leads to
    start: Position = _START
    single_bytes: tuple[int, ...] = ()  # the classes with which any of its texts can be spelled, a byte at a time
    warnings: tuple[str, ...] = ()  # where it allows much less than the grammar does

    def __post_init__(self) -> None:
        check_cells(self.size - len(self.classes))

    @classmethod
    def of_table(
        cls,
        classes: Int[np.ndarray, " V"],
        table: Transitions,
        forced: Int[np.ndarray, " S"],
        closers: Int[np.ndarray, " S"] | int = IN_ANSWER,
    ) -> Self:
        """One that needs no stack. It forces no token that the table does not allow."""
        count, width = table.shape
        rows = np.arange(count)
        states = np.zeros((count, STATE_WIDTH), np.int32)
        states[:, CELLS] = rows * width
        states[:, LAST] = width
        states[:, FORCED] = np.where(table[rows, classes[forced]] >= 0, forced, -1)
        closers = np.broadcast_to(closers, count)
        is_stuck = (closers >= 0) & (table[rows, classes[np.maximum(closers, 0)]] < 0)
        states[:, CLOSER] = np.where(is_stuck, BEFORE_ANSWER, closers)
        cells = np.where(table >= 0, table + MAX_ACTIONS, -1).astype(np.int32).ravel()
        return cls(
            classes.astype(np.int32), states, cells, np.zeros((0, ACTION_WIDTH), np.int32), np.zeros(0, np.int32)
        )

    @property
    def size(self) -> int:
        return sum(array.size for array in (self.classes, self.states, self.cells, self.actions, self.returns))

    @property
    def nbytes(self) -> int:
        return 4 * self.size

    def table(self) -> Transitions:
        """Of one that needs no stack."""
        assert not len(self.actions)
        columns = np.arange(self.classes.max() + 1)
        check_cells(len(self.states) * len(columns))
        cells, first, last = self.states[:, [CELLS, FIRST, LAST], None].swapaxes(0, 1)
        found = np.where((first <= columns) & (columns < last), self.cells.take(cells + columns, mode="clip"), -1)
        return np.where(found >= 0, found - MAX_ACTIONS, -1).astype(np.int32)

    def after(self, tokens: Iterable[int], position: Position | None = None) -> Position | None:
        """Where these tokens lead, by default from the start, or None if one of them is not allowed."""
        position = position or self.start
        for token in tokens:
            position = self.step(position, int(self.classes[token]))
            if position is None:
                break
        return position

    def allowed(self, position: Position) -> Bool[np.ndarray, " V"]:
        columns = range(self.classes.max() + 1)
        return np.array([self.step(position, column) is not None for column in columns])[self.classes]

    def step(self, position: Position, column: int) -> Position | None:
        """After a token of this class. `decode/controls/grammar.py` does the same on the device."""
        state, frames = position
        for _ in range(MAX_POPS + 1):
            row = self.states[state].tolist()
            cell = int(self.cells[row[CELLS] + column]) if row[FIRST] <= column < row[LAST] else -1
            if not 0 <= cell < MAX_ACTIONS:
                return None if cell < 0 else Position(cell - MAX_ACTIONS, frames)
            action = self.actions[row[ACTIONS] + cell].tolist()
            site, count = frames[-1]
            if not action[LOW] <= count <= action[HIGH] or len(frames) + action[PUSHES] > MAX_NESTING:
                return None
            if action[EXIT] < 0:
                pushed = [(action[SITES + index], action[COUNTS + 1 + index]) for index in range(action[PUSHES])]
                return Position(action[TARGET], (*frames[:-1], (site, count + action[COUNTS]), *pushed))
            state = int(self.returns[site + action[EXIT]])
            column = action[TARGET]
            frames = frames[:-1]
        return None

    def before_answer(self, tokens: Iterable[int]) -> int:
        """How many of these tokens, which must be allowed, come before the answer."""
        position: Position | None = self.start
        count = 0
        for token in tokens:
            position = self.after([token], position)
            if position is None or self.states[position.state, CLOSER] == IN_ANSWER:
                break
            count += 1
        return count


def check_cells(count: int) -> None:
    if count > MAX_CELLS:
        raise too_large(f"its tables would have more than {MAX_CELLS:,} cells")
