"""What `specjax generate` writes: results on stdout, and failures and a summary on stderr."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from specjax.cli.batch import Answer
from specjax.cli.failures import one_line
from specjax.errors import brief
from specjax.terminal import say, show

if TYPE_CHECKING:
    from specjax.engine.requests.results import Result


@dataclasses.dataclass
class Totals:
    """Running sums, so that no result is kept but the first."""

    first: Result | None = None
    tokens: int = 0
    rounds: int = 0
    cut_off: int = 0
    one_seed: bool = True

    def add(self, result: Result) -> None:
        self.first = self.first or result
        self.tokens += len(result.token_ids)
        self.rounds += result.stats.rounds
        self.cut_off += result.finish_reason == "length"
        self.one_seed &= result.seed == self.first.seed

    def summary(self, speed: float, compile_seconds: float, *, sampled: bool) -> str:
        assert self.first is not None
        parts = [
            f"{self.tokens} tokens at {speed:.1f} a second, apart from {compile_seconds:.1f} s of compiling",
            f"{self.tokens / max(self.rounds, 1):.2f} tokens a round",
            f"{self.first.backend} back end",
        ]
        if sampled and self.first.fidelity != "same text":
            parts.append(f"this acceptance rule gives other text than plain decoding: {self.first.fidelity}")
        if sampled and self.one_seed:
            parts.append(f"seed {self.first.seed}")
        if self.cut_off:
            parts.append(f"{self.cut_off} cut off by --max-tokens or the context")
        return "; ".join(parts)


class Transcript:
    def __init__(self, prompts: Sequence[str], samples: int, *, as_json: bool) -> None:
        self._prompts = prompts
        self._samples = samples
        self._as_json = as_json
        self._settled = bytearray(len(prompts))  # for each prompt, whether it is answered in full or has failed
        self.totals = Totals()
        self.failed = 0

    def write(self, answer: Answer) -> None:
        """In JSON a failed sample has a line too, so that lines and prompts stay in step."""
        results = {result.index: result for result in answer.results}
        cause = answer.error and one_line(answer.error)
        for index in range(self._samples):
            if index in results:
                self._write_result(answer.number, results[index])
            elif cause and self._as_json:
                show(_json_line(answer.number, {"index": index, "error": cause}))
        if cause:
            self.failed += 1
            say(f'error: Prompt {answer.number}, "{brief(self._prompts[answer.number - 1][:200], 40)}": {cause}')
        self._settled[answer.number - 1] = bool(cause) or len(results) == self._samples

    def unanswered(self) -> str:
        """The prompts' numbers, as in "3, 7-100"."""
        spans = []
        first = 1
        for settled, run in itertools.groupby(self._settled):
            last = first + sum(1 for _ in run) - 1
            if not settled:
                spans.append(str(first) if first == last else f"{first}-{last}")
            first = last + 1
        return ", ".join(spans)

    def _write_result(self, number: int, result: Result) -> None:
        if self._as_json:
            show(_json_line(number, dataclasses.asdict(result)))
        else:
            show(f"\n{result.text}" if self.totals.first else str(result.text))
        self.totals.add(result)


def _json_line(number: int, fields: dict[str, Any]) -> str:
    return json.dumps(fields | {"prompt_number": number}, ensure_ascii=False, default=lambda logits: logits.tolist())
