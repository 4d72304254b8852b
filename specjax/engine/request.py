"""One prompt on its way through the engine."""

import dataclasses

import numpy as np

from specjax.decode.rows import Counts
from specjax.engine.params import SamplingParams
from specjax.engine.results import FinishReason, Stats
from specjax.errors import GenerationError


@dataclasses.dataclass(eq=False)
class Request:
    prompt: list[int]
    params: SamplingParams
    seed: int
    limit: int  # prompt and output together end at this length
    stop_tokens: tuple[int, ...]
    streaming: bool = False

    output: list[int] = dataclasses.field(default_factory=list)
    counts: Counts | None = None  # of one row, on the host
    cancelled: bool = False
    outcome: FinishReason | GenerationError | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)

    @property
    def stats(self) -> Stats:
        if (counts := self.counts) is None:
            return Stats()
        offered = np.trim_zeros(np.asarray(counts.offered_by_depth), "b")
        return Stats(
            rounds=int(counts.rounds),
            drafted=int(counts.drafted),
            accepted=int(counts.accepted),
            tokens_per_round=len(self.output) / max(int(counts.rounds), 1),
            acceptance_by_depth=tuple((counts.accepted_by_depth[: len(offered)] / offered).tolist()),
            run_lengths=tuple(np.trim_zeros(np.asarray(counts.run_lengths), "b").tolist()),
        )
