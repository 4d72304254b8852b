"""Where on the device each grammar's automaton lies. Those that are not in use stay until their room is needed."""

import collections
import dataclasses
from collections.abc import Callable

import numpy as np

from specjax.engine.grammar import MAX_CELLS, Automaton

BLOCK = 2**17  # cells are placed and sent in whole blocks, so that sending them is one program


def arena_cells(vocab_size: int) -> int:
    """Room for two of the largest grammars, or for dozens of usual ones."""
    return 2 * _whole_blocks(MAX_CELLS + vocab_size)


def cells_of(automaton: Automaton) -> np.ndarray:
    """In the layout that `decode/controls/grammar.py` reads."""
    return np.concatenate([automaton.classes, np.column_stack([automaton.table, automaton.forced]).ravel()])


@dataclasses.dataclass
class _Place:
    start: int
    size: int
    users: int = 0


class ArenaMap:
    def __init__(self, cells: int, write: Callable[[int, np.ndarray], None]) -> None:
        self._cells, self._write = cells, write
        self._places = collections.OrderedDict[Automaton, _Place]()  # least recently used first

    def enter(self, automaton: Automaton) -> int | None:
        """Its offset, until `leave`; or None if the automata in use leave no room."""
        if automaton not in self._places:
            size = _whole_blocks(automaton.classes.size + automaton.table.size + automaton.forced.size)
            if self._gap(size, [place for place in self._places.values() if place.users]) is None:
                return None
            while (start := self._gap(size, list(self._places.values()))) is None:
                del self._places[next(each for each, place in self._places.items() if not place.users)]
            cells = cells_of(automaton)
            for index, block in enumerate(np.pad(cells, (0, size - len(cells))).reshape(-1, BLOCK)):
                self._write(start + index * BLOCK, block)
            self._places[automaton] = _Place(start, size)
        self._places.move_to_end(automaton)
        self._places[automaton].users += 1
        return self._places[automaton].start

    def leave(self, automaton: Automaton) -> None:
        self._places[automaton].users -= 1

    def _gap(self, size: int, places: list[_Place]) -> int | None:
        start = 0
        for place in sorted(places, key=lambda place: place.start):
            if place.start - start >= size:
                break
            start = place.start + place.size
        return start if start + size <= self._cells else None


def _whole_blocks(cells: int) -> int:
    return cells + -cells % BLOCK
