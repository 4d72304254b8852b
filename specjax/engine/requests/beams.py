"""A beam search as the host knows it: a tree of tokens, which the device's choices grow, and its live ends."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from specjax.cache.layout import Window
from specjax.decode.beam.choice import Beams, Picks
from specjax.decode.sampling.logprobs import Logprobs
from specjax.engine.params.beam import Beam, BeamSearchParams
from specjax.engine.requests.beam_pages import own_pages
from specjax.engine.requests.beam_stops import StopStrings
from specjax.engine.requests.output import Output
from specjax.engine.requests.results import FinishReason, TokenLogprob


@dataclasses.dataclass(frozen=True, eq=False, repr=False, slots=True)
class Node:
    parent: "Node | None"
    entry: TokenLogprob
    depth: int

    def entries(self, start: int = 0) -> list[TokenLogprob]:
        """Of the tokens that lead to it, from this one on."""
        found = []
        node: Node | None = self
        while node and node.depth > start:
            found.append(node.entry)
            node = node.parent
        return found[::-1]


@dataclasses.dataclass(frozen=True)
class Hypothesis:
    last: Node | None  # None before the first token
    score: float
    finish_reason: FinishReason | None = None

    def entries(self, start: int = 0) -> list[TokenLogprob]:
        return self.last.entries(start) if self.last else []

    @property
    def token_ids(self) -> list[int]:
        return [entry.token_id for entry in self.entries()]


class BeamSearch:
    """It is all that the device's state is rebuilt from after a preemption. Lists have an entry for each beam."""

    def __init__(
        self,
        params: BeamSearchParams,
        prompt_length: int,
        max_tokens: int,
        new_output: Callable[[], Output],
        stop_strings: StopStrings | None,
    ) -> None:
        self.params = params
        self.width = int(params.beam_width)
        self.n = int(params.n or self.width)
        self.max_tokens = max_tokens
        self.new_output = new_output
        self.stop_strings = stop_strings
        self._prompt_length = prompt_length
        self._size = self.width // int(params.num_beam_groups)
        self.steps = 0
        # Only one beam of a group runs at first, or all would choose the same token.
        self.running = [None if place % self._size else Hypothesis(None, 0.0) for place in range(self.width)]
        self.ended: list[Hypothesis | None] = [None] * self.width
        self.done = [False] * self.width
        self.furthest = Hypothesis(None, 0.0)  # the best that ran at the last step at which any did

    def pages(self, window: Window | None, growth: int = 0) -> int:
        """The most that its beams hold in one table, beside the prompt's full pages, in the next `growth + 1` steps."""
        steps = self.steps + growth + (self.stop_strings is not None)  # a choice may be waiting
        return own_pages(self.width, self._prompt_length, min(steps + 1, self.max_tokens), window)

    def advance(self, beams: Beams, likeliest: Logprobs) -> None:
        """Take in one choice."""
        self.steps += 1
        tops = self._tops(likeliest)
        ending = list(self._picked(beams.ending, tops, ends=True))
        self.running = list(self._picked(beams.running, tops, ends=False))
        self.done = beams.done[: self.width].tolist()
        self.furthest = next(filter(None, self.running), self.furthest)
        for first in range(0, self.width, self._size):
            group = slice(first, first + self._size)
            best = _ranked([*self.ended[group], *ending[group]])
            self.ended[group] = [*best, *[None] * self._size][: self._size]
        if self.stop_strings:
            self.stop_strings.follow(
                *(each[: self.width].tolist() for each in (beams.running.parents, beams.running.tokens))
            )

    def best(self) -> list[Hypothesis]:
        """So far. A running beam has the score that it would have if it ended here."""
        factor = max(self.steps, 1) ** -float(self.params.length_penalty)
        running = [dataclasses.replace(each, score=each.score * factor) for each in self._live]
        return _ranked([*self.ended, *running])[: self.n]

    def settled(self) -> Node | None:
        """The last token that every beam that may yet be returned has, and that ends none of them."""
        ended = [each.last and each.last.parent for each in _ranked(self.ended)[: self.n]]
        nodes = {*ended, *(each.last for each in self._live)}
        while len(nodes) > 1 and None not in nodes:
            deepest = max(node.depth for node in nodes if node)
            nodes = {node.parent if node and node.depth == deepest else node for node in nodes}
        return nodes.pop() if len(nodes) == 1 else None

    def beam(self, hypothesis: Hypothesis) -> Beam:
        """Any thread may call it."""
        entries = hypothesis.entries()
        output = self.new_output()
        output.add_plain(entries)
        if hypothesis.finish_reason:
            output.end(hypothesis.finish_reason)
        else:
            output.settle()
        return Beam(
            text=output.text.take() if output.text else None,
            token_ids=output.tokens,
            score=hypothesis.score,
            cumulative_logprob=sum(entry.logprob for entry in entries[: len(output.tokens)]),
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            logprobs=entries[: len(output.tokens)],
        )

    @property
    def _live(self) -> list[Hypothesis]:
        return [each for each, done in zip(self.running, self.done, strict=True) if each and not done]

    def _tops(self, likeliest: Logprobs) -> list[dict[int, float]]:
        count = self.params.logprobs or 0
        ids, values = (array[: self.width, 0, :count].tolist() for array in (likeliest.top_ids, likeliest.top))
        return [
            {token: value for token, value in zip(*pair, strict=True) if value > -np.inf}
            for pair in zip(ids, values, strict=True)
        ]

    def _picked(self, picks: Picks, tops: list[dict[int, float]], *, ends: bool) -> Iterator[Hypothesis | None]:
        columns = picks.parents, picks.tokens, picks.logprobs, picks.stops, picks.scores
        for parent, token, logprob, stops, score in zip(
            *(each[: self.width].tolist() for each in columns), strict=True
        ):
            if score == -math.inf:
                yield None
                continue
            before = self.running[parent]
            assert before is not None
            node = Node(before.last, TokenLogprob(token, logprob, tops[parent]), self.steps)
            yield Hypothesis(node, score, ("stop" if stops else "length") if ends else None)


def _ranked(hypotheses: list[Hypothesis | None]) -> list[Hypothesis]:
    """Ties go to the earlier, as on the device."""
    return sorted(filter(None, hypotheses), key=lambda each: -each.score)
