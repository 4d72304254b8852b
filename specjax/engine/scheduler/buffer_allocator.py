"""Where on the device each grammar's automaton, or each prompt's vectors, lie. Idle ones stay while there is room."""

import collections
import dataclasses
import math
from collections.abc import Callable

import numpy as np

from specjax.grammar.limits import MAX_CELLS

BLOCK = 2**17  # cells are placed and sent in whole blocks, so that sending them is one program
VECTOR_BLOCK = 64


def fsm_table_cells(vocab_size: int) -> int:
    """Room for two of the largest grammars, or for dozens of usual ones."""
    return 2 * BLOCK * math.ceil((MAX_CELLS + vocab_size) / BLOCK)


@dataclasses.dataclass
class _Allocation:
    start: int
    size: int
    users: int = 0


class BufferAllocator[T]:
    """`contents` gives an item's cells along the first axis, and `write` sends one block of them."""

    def __init__(
        self, cells: int, block: int, contents: Callable[[T], np.ndarray], write: Callable[[int, np.ndarray], None]
    ) -> None:
        self._cells, self._block, self._contents, self._write = cells, block, contents, write
        self._allocations = collections.OrderedDict[T, _Allocation]()  # least recently used first

    def enter(self, item: T | None) -> int | None:
        """Its offset, until `leave`; or None if the items in use leave no room."""
        if item is None:
            return 0
        if item not in self._allocations:
            cells = self._contents(item)
            size = len(cells) + -len(cells) % self._block
            if self._gap(size, [allocation for allocation in self._allocations.values() if allocation.users]) is None:
                return None
            while (start := self._gap(size, list(self._allocations.values()))) is None:
                del self._allocations[
                    next(each for each, allocation in self._allocations.items() if not allocation.users)
                ]
            padded = np.concatenate([cells, np.zeros_like(cells, shape=(size - len(cells), *cells.shape[1:]))])
            for first in range(0, size, self._block):
                self._write(start + first, padded[first : first + self._block])
            self._allocations[item] = _Allocation(start, size)
        self._allocations.move_to_end(item)
        self._allocations[item].users += 1
        return self._allocations[item].start

    def leave(self, item: T | None) -> None:
        if item is not None:
            self._allocations[item].users -= 1

    def _gap(self, size: int, allocations: list[_Allocation]) -> int | None:
        start = 0
        for allocation in sorted(allocations, key=lambda allocation: allocation.start):
            if allocation.start - start >= size:
                break
            start = allocation.start + allocation.size
        return start if start + size <= self._cells else None
