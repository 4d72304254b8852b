"""One streamed reply, and how fast it came."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from specjax.cli.compiling import CompileClock

if TYPE_CHECKING:
    from specjax.engine.requests.results import Delta, Result


class Reply:
    """Iterate over it for the pieces. Its times leave out compiling."""

    result: Result
    wait: float  # for the first piece
    speed: float  # in tokens a second, from the first piece on

    def __init__(self, deltas: Iterable[Delta], clock: CompileClock) -> None:
        self._deltas = deltas
        self._clock = clock

    def __iter__(self) -> Iterator[Delta]:
        began = self._clock.now()
        later = 0
        for number, delta in enumerate(self._deltas):
            elapsed = self._clock.now() - began
            if number == 0:
                self.wait = elapsed
            else:
                later += len(delta.token_ids)
            if delta.result:
                self.result = delta.result
                timed = later > 0 and elapsed > self.wait
                self.speed = later / (elapsed - self.wait) if timed else len(self.result.token_ids) / elapsed
            self._clock.note_output(mid_line=not delta.result)
            yield delta
