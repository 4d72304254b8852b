"""Keeps one client's flood of long prompts from slowing other clients' streams.

A client is a request's group without its last name, which is the call's. As groups nest, so do clients.
"""

import collections
import time
from collections.abc import Callable, Iterable

from specjax.engine.params.fields import is_number
from specjax.engine.scheduler.fairness import Group
from specjax.errors import ConfigError

ALLOWANCE = 2.0  # the seconds of prefill that a client may have at full speed
_HEAVY = ALLOWANCE / 2  # one that is being held back never falls to this


class PrefillThrottle:
    """A leaky bucket for each client. It fills with the time of the steps that prefill for it, and leaks `share`."""

    def __init__(self, share: float = 1, clock: Callable[[], float] = time.perf_counter) -> None:
        if not is_number(share, 0, 1) or not share:
            raise ConfigError(f"max_prefill_share must be above 0 and at most 1, not {share!r}")
        self._share = share
        self._clock = clock
        self._levels: dict[Group, float] = {}
        self._served = collections.Counter[Group]()  # the tokens that each call has had in this step
        self._began = clock()

    def begin_step(self) -> None:
        self._drain()

    def note_prefill(self, group: Group, tokens: int) -> None:
        if self._share < 1:
            self._served[group] += tokens

    def end_step(self) -> None:
        """A step may have compiled, so none counts for more than the allowance. No debt builds up past one step's."""
        seconds = min(self._clock() - self._began, ALLOWANCE)
        tokens = collections.Counter[Group]()
        for group, count in self._served.items():
            tokens.update(dict.fromkeys(_clients(group), count))
        for client, count in tokens.items():
            self._levels[client] = min(self._levels.get(client, 0), ALLOWANCE) + seconds * count / self._served.total()
        self._served.clear()
        self._drain()

    def holds_back(self, group: Group, streams: Iterable[Group]) -> bool:
        """A stream is spared the prompts of the widest client that is not its own, unless its own are heavy too."""
        for stream in streams:
            pairs = zip(_clients(group), _clients(stream), strict=False)
            own, other = next((pair for pair in pairs if pair[0] != pair[1]), ((), ()))
            if self._levels.get(own, 0) > ALLOWANCE and self._levels.get(other, 0) <= _HEAVY:
                return True
        return False

    def _drain(self) -> None:
        """Heavy clients of one depth divide the share, so that several floods cost no more than one."""
        now = self._clock()
        drained = self._share * (now - self._began)
        self._began = now
        heavy = collections.Counter(len(client) for client, level in self._levels.items() if level > _HEAVY)
        levels = {client: level - drained / (heavy[len(client)] or 1) for client, level in self._levels.items()}
        self._levels = {client: level for client, level in levels.items() if level > 0}


def _clients(group: Group) -> list[Group]:
    """The widest first."""
    return [group[:depth] for depth in range(1, len(group))]
