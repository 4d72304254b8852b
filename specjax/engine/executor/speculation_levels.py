"""The ways to run a round: the whole drafter, its smaller forms, no drafts, and then each form again, packed.

Each is a program. In a packed round, the rows share fewer nodes than their trees have.
"""

from typing import NamedTuple

from specjax.decode.drafting.drafter import Drafter
from specjax.decode.drafting.matching import Lookup
from specjax.kernels.device import device_profile

NO_STOP_LOSS = (0.0, 1.0)  # the price and the allowance of a burst that is never cut short

_BATCH_BUCKETS = (1, 4, 16, 32, 64, 128, 256)
_FORMS = 3
_FORMS_PER_BUCKET = 2
# In the trees of a batch. Well before this a pass is bound by arithmetic, and drafts cost their share.
_MOST_NODES = 1024
_LARGEST_TREE_ON_A_CPU = 16  # there every node costs its share
_DRAFTING_STEPS = 0.25  # a guess at what a drafter's own network adds to a round


class Level(NamedTuple):
    """What the adaptive controller is told of a level, at one batch size."""

    depth: int
    nodes: int  # that the target verifies for each row
    guess: float  # at the time of a round, in plain steps


class SpeculationLevels:
    def __init__(
        self, drafter: Drafter, max_num_seqs: int, *, adaptive: bool, may_pack: bool = False, slowness: float = 1
    ) -> None:
        """Where a step is `slowness` times as long as the device could make it, that many more nodes come free."""
        self._tokens_per_step = round(device_profile().tokens_per_step * slowness)
        self._slowness = slowness
        self._may_pack = may_pack
        self.adaptive = adaptive and drafter.size > 1
        self.max_num_seqs = max_num_seqs
        self.use(drafter)
        self.plain = len(self.drafters) if drafter.size > 1 else 0

    def use(self, drafter: Drafter) -> None:
        """After the first, a drafter may differ only in its weights."""
        drafters = [drafter]
        while self.adaptive and len(drafters) < _FORMS and (smaller := drafters[-1].smaller()):
            drafters.append(smaller)
        self.drafters = drafters
        self.lookup = drafter if isinstance(drafter, Lookup) else None

    def pauses(self, level: int) -> bool:
        """Whether there is a drafter, and this level does not use it."""
        return level == len(self.drafters)

    def drafter(self, level: int) -> Drafter:
        """A paused level has the whole drafter, to keep it informed."""
        return self.drafters[0 if self.pauses(level) else level % (len(self.drafters) + 1)]

    def depth(self, level: int) -> int:
        return 0 if self.pauses(level) else self.drafter(level).depth

    def packed_nodes(self, bucket: int, level: int) -> int | None:
        """For each row, on average, if the level is packed."""
        return max(self._tokens_per_step // bucket, 2) if level > len(self.drafters) else None

    def describe(self, bucket: int, level: int) -> Level:
        if level == self.plain:
            return Level(0, 1, 1.0)
        nodes = self.packed_nodes(bucket, level) or self.drafter(level).size
        step = self._tokens_per_step
        verifying = (step + bucket * nodes) / (step + bucket)
        return Level(self.depth(level), nodes, verifying + (0 if self.lookup else _DRAFTING_STEPS / self._slowness))

    def bucket(self, rows: int) -> int:
        """The batch size of the program that runs this many rows."""
        return min(size for size in (*_BATCH_BUCKETS, self.max_num_seqs) if size >= rows)

    @property
    def buckets(self) -> list[int]:
        return sorted({self.bucket(rows) for rows in range(1, self.max_num_seqs + 1)})

    def choices(self, bucket: int) -> tuple[int, ...]:
        """The levels worth having at this batch size, largest first."""
        if not self.adaptive:
            return (0,)
        fitting = [level for level in range(self.plain) if bucket * self.drafters[level].size <= _MOST_NODES]
        if device_profile().is_cpu:
            small = [level for level in fitting if self.drafters[level].size <= _LARGEST_TREE_ON_A_CPU]
            fitting = small or fitting[-1:]
        packed = [self.plain + 1 + level for level in fitting[:1] if self._is_worth_packing(bucket, level)]
        return (*fitting[:_FORMS_PER_BUCKET], *packed, self.plain)

    def _is_worth_packing(self, bucket: int, form: int) -> bool:
        nodes = self.packed_nodes(bucket, self.plain + 1 + form)
        return self._may_pack and bucket > 1 and nodes is not None and self.drafters[form].size > 2 * nodes

    def first(self, bucket: int) -> int:
        """The level to compile first. A short job meets no other, so it is one that is unlikely to lose."""
        choices = self.choices(bucket)
        return choices[-1] if self.lookup or device_profile().is_cpu else choices[0]

    @property
    def most_nodes(self) -> int:
        """In any one round."""
        sizes = [drafter.size for drafter in self.drafters] + [1]
        return max(bucket * sizes[self.choices(bucket)[0]] for bucket in self.buckets)
