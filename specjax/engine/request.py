"""One prompt on its way through the engine."""

import dataclasses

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
    stats: Stats = dataclasses.field(default_factory=Stats)
    cancelled: bool = False
    outcome: FinishReason | GenerationError | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output)
