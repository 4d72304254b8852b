"""The time to the first token, as a user of `LLM` waits for it."""

import functools
from collections.abc import Mapping

from specjax.bench.measure.timing import Timing, seconds_of
from specjax.decode.state import Speculator
from specjax.engine.llm import LLM
from specjax.engine.params.sampling import SamplingParams

_REPEATS = 3
_ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1)


class FirstToken:
    """Making one compiles all that these prompts need, which are given by their lengths."""

    def __init__(self, speculator: Speculator, prompts: Mapping[int, list[int]], gpu_weights_percent: float) -> None:
        llm = LLM(
            speculator.target,
            speculator.drafter,
            adaptive=False,
            backend=speculator.backend,
            max_model_len=max(prompts) + 1,
            max_num_seqs=1,
            gpu_weights_percent=gpu_weights_percent,
            enable_prefix_caching=False,
        )
        self._calls = {length: functools.partial(llm.generate, [ids], _ONE_TOKEN) for length, ids in prompts.items()}
        for call in self._calls.values():
            call()

    def time(self, length: int) -> Timing:
        return Timing.of([seconds_of(self._calls[length]) for _ in range(_REPEATS)])
