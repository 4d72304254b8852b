"""A request while it is on the device."""

import dataclasses

import numpy as np

from specjax.engine.requests.request import Request
from specjax.paged_attention.pages import PAGE_SIZE


@dataclasses.dataclass(eq=False)
class RunningSequence:
    request: Request
    slot: int
    keys: list[bytes]  # of the pages that it began with
    offered: int  # its pages up to here have been offered to the prefix cache
    cached: int
    drafter_cached: int
    filling: bool = True  # until its last chunk has been queued, which for a prompt of one token is empty
    ahead: int = 0  # the most tokens that the bursts in flight can add
    drafter_paused: bool = False
    passed_over: int = 0  # tokens prefilled for other groups while it was filling
    snapshots_due: list[int] = dataclasses.field(default_factory=list)  # after this many pages, in order
    beam_slots: list[int] = dataclasses.field(default_factory=list)  # for a search's further recurrent states
    has_forked: bool = False  # whether its beams are on the device
    stopped: np.ndarray | None = None  # which of their candidates complete a stop string
    first_length: int = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.first_length = self.request.length

    @property
    def unfilled(self) -> int:
        """The tokens left to prefill, while it is filling."""
        return self.request.length - 1 - self.cached

    @property
    def until_stop(self) -> int:
        """Those of them that may go in one chunk."""
        return self.snapshots_due[0] * PAGE_SIZE - self.cached if self.snapshots_due else self.unfilled

    def outside_blocks(self, end: int) -> int:
        """Where a chunk can end that would cut a block: before that, or if it starts there or within, after it."""
        if end < self.request.context:
            return self.request.context
        for item in self.request.media:
            for start, rows, columns in item.blocks:
                if start < end < start + rows * columns:
                    return start if start > self.cached else start + rows * columns
        return end
