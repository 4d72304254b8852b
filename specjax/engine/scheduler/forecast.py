"""How many tokens a round each speculation level would give a request, judged by its latest text.

A token is a *hit* if the drafter proposed it, or would have. Hits say where rounds of any depth would have begun.
"""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np

from specjax.engine.executor.speculation_levels import Level

LATEST_TOKENS = 48  # of a burst, that are looked at

_REQUEST_MEMORY, _ENGINE_MEMORY = 32, 512  # in tokens
_PRIOR_TOKENS = 8  # what an expectation weighs against the evidence
_WIDTH_EXPONENT = 0.05  # at first, hits are taken to grow as this power of the nodes at each depth
_WIDTH_INERTIA = 150  # tokens
_MOST_WIDTH = 1.4
_LONGEST_SEARCH = 4  # tokens; a longer match seldom leads anywhere else
_CHARACTERS = 0x110000


@dataclasses.dataclass
class _Tally:
    tokens: float = 0
    rounds: float = 0


class Forecast:
    """Recent evidence, drawn toward a prior: a request's toward the engine's, and that toward a guess."""

    def __init__(self, prior: "Forecast | float", memory: int = _ENGINE_MEMORY) -> None:
        """A number is the chance of a hit."""
        self._prior = prior
        self._memory = memory
        self._tallies: dict[Level, _Tally] = {}
        self._streak = 0
        self._source: Level | None = None
        self._widths: dict[Level, float] = prior._widths if isinstance(prior, Forecast) else {}

    def for_request(self, chance: float | None = None) -> Self:
        """One with a `chance` of its own neither goes by this one nor adds to it."""
        return type(self)(self if chance is None else chance, _REQUEST_MEMORY)

    def tokens_per_round(self, level: Level) -> float:
        if isinstance(self._prior, Forecast):
            expected = self._prior.tokens_per_round(level)
        else:
            expected = sum(self._prior**depth for depth in range(level.depth + 1))
        tally = self._tallies.get(level) or _Tally()
        return (tally.tokens + _PRIOR_TOKENS) / (tally.rounds + _PRIOR_TOKENS / expected)

    def learn(self, levels: Sequence[Level], hits: Sequence[bool], source: Level) -> None:
        """From the hits at one level, or of a `ShadowLookup` at the plain one, to all of these levels.

        A wider tree has more hits at the same depth. How many more is learnt from the errors at changes of level.
        """
        streaks = list(itertools.accumulate(hits, lambda streak, hit: streak + 1 if hit else 0, initial=self._streak))
        self._streak = streaks.pop()
        # The tokens that would have needed no round of their own.
        saved = {level: sum(streak % (level.depth + 1) > 0 for streak in streaks) for level in levels}
        if source in saved and self._source not in (None, source):
            expected = len(hits) * (1 - 1 / self.tokens_per_round(source))
            corrected = self._width(source) * (1 + (saved[source] - expected) / (expected + _WIDTH_INERTIA))
            self._widths[source] = min(max(corrected, 1 / _MOST_WIDTH), _MOST_WIDTH)
        self.age(len(hits))
        self._source = source
        rounds = {}
        for level, count in saved.items():
            most = max(count, len(hits) * level.depth / (level.depth + 1))
            rounds[level] = len(hits) - min(count * self._width(level) / self._width(source), most)
        self._add(len(hits), rounds)

    def age(self, tokens: int) -> None:
        """As tokens pass. If they teach nothing, it falls back toward its prior."""
        self._source = None
        kept = math.exp(-tokens / self._memory)
        for tally in self._tallies.values():
            tally.tokens *= kept
            tally.rounds *= kept

    def _width(self, level: Level) -> float:
        return self._widths.get(level) or (level.nodes / (level.depth + 1)) ** _WIDTH_EXPONENT

    def _add(self, tokens: int, rounds: Mapping[Level, float]) -> None:
        for level, count in rounds.items():
            tally = self._tallies.setdefault(level, _Tally())
            tally.tokens += tokens
            tally.rounds += count
        if isinstance(self._prior, Forecast):
            self._prior.age(tokens)
            self._prior._add(tokens, rounds)


def hits_of_rounds(drafted: Sequence[int], depth: int) -> list[bool]:
    """From whether each token was a draft. The target's own token counts too, where the tree had no room for it."""
    hits = []
    run = 0
    for was_drafted in drafted:
        hits.append(bool(was_drafted) or run == depth)
        run = run + 1 if was_drafted else 0
    return hits


class ShadowLookup:
    """A lookup on the host, which follows a request while its drafter is paused. So a lookup needs no blind trials."""

    def __init__(self, sources: Sequence[int], min_match: int) -> None:
        """`sources` are what it may copy from beside the request's own tokens."""
        self._text = _as_text(sources)
        self._start = len(sources)
        self._sizes = range(min_match, max(min_match, _LONGEST_SEARCH) + 1)
        self._source: int | None = None

    def hits(self, tokens: Sequence[int], count: int) -> list[bool]:
        """For the last `count` of the request's tokens."""
        seen = len(self._text) - self._start
        self._text = text = self._text + _as_text(tokens[seen:])
        if seen != len(tokens) - count:
            self._source = None
        hits = []
        for place in range(len(text) - count, len(text)):
            source = self._search(place) if self._source is None else self._source
            self._source = source + 1 if source is not None and text[source] == text[place] else None
            hits.append(self._source is not None)
        return hits

    def _search(self, place: int) -> int | None:
        """The place after the longest, and then the latest, earlier match of what comes before this one."""
        source = None
        for size in self._sizes:
            found = self._text.rfind(self._text[place - size : place], 0, source or place - 1) if size < place else -1
            if found < 0:
                break
            source = found + size
        return source


def _as_text(tokens: Sequence[int]) -> str:
    """Python searches a string far faster than a list."""
    return (np.array(tokens, np.int64) % _CHARACTERS).astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
