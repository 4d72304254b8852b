"""The runs of layers that different devices hold. Each numbers its own layers from 0 in its pools."""

import bisect
import collections
import dataclasses
import itertools
from collections.abc import Iterable


@dataclasses.dataclass(frozen=True)
class Stages:
    starts: tuple[int, ...] = (0,)  # the first layer of each

    @property
    def count(self) -> int:
        return len(self.starts)

    def runs(self, num_layers: int) -> list[range]:
        return list(itertools.starmap(range, itertools.pairwise((*self.starts, num_layers))))

    def of(self, layer: int) -> int:
        return bisect.bisect_right(self.starts, layer) - 1

    def index(self, layer: int, among: Iterable[int] | None = None) -> int:
        """How many of these layers, or of all, come before it in its stage."""
        start = self.starts[self.of(layer)]
        return layer - start if among is None else sum(start <= other < layer for other in among)

    def depth(self, layers: Iterable[int]) -> int:
        """The most of these layers that one stage has. A pool has that many on every device."""
        return max(collections.Counter(map(self.of, layers)).values(), default=0)


ONE_STAGE = Stages()
