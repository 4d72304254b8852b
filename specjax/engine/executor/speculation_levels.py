"""The ways to run a round: the whole drafter, its smaller forms, and last of all no drafts. Each is a program."""

from specjax.decode.drafting.drafter import Drafter

_BATCH_BUCKETS = (1, 4, 16, 32, 64, 128, 256)
_FORMS = 3
_FORMS_PER_BUCKET = 2
# In the trees of a batch. Well before this a pass is bound by arithmetic, and drafts cost their share.
_MOST_NODES = 1024


class SpeculationLevels:
    def __init__(self, drafter: Drafter, max_num_seqs: int, *, adaptive: bool) -> None:
        self._adaptive = adaptive
        self.max_num_seqs = max_num_seqs
        self.use(drafter)
        self.plain = len(self.drafters) if drafter.size > 1 else 0

    def use(self, drafter: Drafter) -> None:
        """After the first, a drafter may differ only in its weights."""
        drafters = [drafter]
        while self._adaptive and len(drafters) < _FORMS and (smaller := drafters[-1].smaller()):
            drafters.append(smaller)
        self.drafters = drafters

    def pauses(self, level: int) -> bool:
        """Whether there is a drafter, and this level does not use it."""
        return level == len(self.drafters)

    def depth(self, level: int) -> int:
        return 0 if self.pauses(level) else self.drafters[level].depth

    def bucket(self, rows: int) -> int:
        """The batch size of the program that runs this many rows."""
        return min(size for size in (*_BATCH_BUCKETS, self.max_num_seqs) if size >= rows)

    @property
    def buckets(self) -> list[int]:
        return sorted({self.bucket(rows) for rows in range(1, self.max_num_seqs + 1)})

    def choices(self, bucket: int) -> tuple[int, ...]:
        """The levels worth having at this batch size, largest first."""
        if not self._adaptive:
            return (0,)
        fitting = [level for level in range(self.plain) if bucket * self.drafters[level].size <= _MOST_NODES]
        return (*fitting[:_FORMS_PER_BUCKET], self.plain)

    @property
    def most_nodes(self) -> int:
        """In any one round."""
        sizes = [drafter.size for drafter in self.drafters] + [1]
        return max(bucket * sizes[self.choices(bucket)[0]] for bucket in self.buckets)
