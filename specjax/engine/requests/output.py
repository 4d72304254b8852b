"""A sample's tokens as they come from the device, cut back to where plain decoding would have ended them."""

import numpy as np

from specjax.decode.sampling.logprobs import Logprobs
from specjax.decode.token_log import TREE_DRAFTS, TREE_HEIGHT, WAS_DRAFTED
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.results import Delta, FinishReason, Metrics, Result, Stats, TokenLogprob
from specjax.text.output_text import Text


class Output:
    """Tokens that may begin a stop sequence are held back until it is known whether they belong to the text."""

    def __init__(self, params: SamplingParams, stop_tokens: tuple[int, ...], text: Text | None) -> None:
        self.tokens: list[int] = []
        self.logprobs: list[TokenLogprob] | None = None if params.logprobs is None else []
        self.text = text
        self.finish_reason: FinishReason | None = None
        self.stop_reason: str | int | list[int] | None = None
        self._params, self._stop_tokens = params, stop_tokens
        self._sequences = [list(sequence) for sequence in params.stop_token_sequences or ()]
        self._origins: list[list[int]] = []
        self._settled = self._sent = 0
        self._counted = 0

    @property
    def has_news(self) -> bool:
        return self._settled > self._sent

    def extend(self, tokens: list[int], origins: list[list[int]], logprobs: Logprobs | None) -> None:
        self.tokens += tokens
        self._origins += origins
        if self.logprobs is not None and logprobs is not None:
            self.logprobs += token_logprobs(tokens, logprobs, self._params.logprobs or 0)

    def add_plain(self, entries: list[TokenLogprob]) -> None:
        """Tokens that each took a round with no drafts."""
        self.extend([entry.token_id for entry in entries], [[0, 0, 0] for _ in entries], None)
        if self.logprobs is not None:
            self.logprobs += entries

    def settle(self) -> None:
        """Turn into text the tokens that are sure to be part of it. A stop string may end the output here."""
        begun = (size for each in self._sequences for size in range(1, len(each)) if self.tokens[-size:] == each[:size])
        self._speak(len(self.tokens) - max(begun, default=0))

    def end(self, reason: FinishReason) -> None:
        if self.finish_reason is None:
            size, stop = self._final_stop() if reason == "stop" else (0, None)
            self._speak(len(self.tokens) - size)
        if self.finish_reason is None:
            self.finish_reason, self.stop_reason, self._settled = reason, stop, len(self.tokens)
        if self.text:
            self.text.end()

    def take(self, index: int, result: Result | None = None) -> Delta:
        new, self._sent = slice(self._sent, self._settled), self._settled
        return Delta(
            index=index,
            text=self.text.take() if self.text else None,
            token_ids=self.tokens[new],
            drafted=[bool(origin[WAS_DRAFTED]) for origin in self._origins[new]],
            logprobs=None if self.logprobs is None else self.logprobs[new],
            result=result,
        )

    def count_into(self, totals: Metrics) -> None:
        """Add the tokens that have become sure since the last call, so that no total ever falls."""
        new = self._origins[self._counted : self._settled]
        self._counted = self._settled
        trees = [origin[TREE_DRAFTS] for origin in new if origin[TREE_DRAFTS] >= 0]
        totals.generated_tokens += len(new)
        totals.rounds += len(trees)
        totals.drafted += sum(trees)
        totals.accepted += sum(origin[WAS_DRAFTED] for origin in new)

    @property
    def stats(self) -> Stats:
        if not self._origins:
            return Stats()
        origins = np.array(self._origins)
        [firsts] = np.nonzero(origins[:, TREE_DRAFTS] >= 0)
        heights, accepted = origins[firsts, TREE_HEIGHT], np.add.reduceat(origins[:, WAS_DRAFTED], firsts)
        return Stats(
            rounds=len(firsts),
            drafted=int(origins[firsts, TREE_DRAFTS].sum()),
            accepted=int(accepted.sum()),
            tokens_per_round=len(origins) / len(firsts),
            acceptance_by_depth=tuple(float((accepted > d).sum() / (heights > d).sum()) for d in range(heights.max())),
            run_lengths=tuple(np.bincount(np.diff(firsts, append=len(origins)))[1:].tolist()),
        )

    def _final_stop(self) -> tuple[int, int | list[int] | None]:
        """How many of the last tokens give no text, and the request's own stop that they are."""
        shown, last = self._params.include_stop_str_in_output, self.tokens[-1]
        if last in (self._params.stop_token_ids or ()):
            return int(not shown), last
        if found := [each for each in self._sequences if self.tokens[-len(each) :] == each]:
            return 0 if shown else len(max(found, key=len)), max(found, key=len)
        return int(last in self._stop_tokens), None

    def _speak(self, until: int) -> None:
        while self._settled < until:
            token, self._settled = self.tokens[self._settled], self._settled + 1
            if self.text and (stop := self.text.push(token, may_stop=self._settled > self._params.min_tokens)):
                for each in (self.tokens, self._origins, self.logprobs or []):
                    del each[self._settled :]
                self.finish_reason, self.stop_reason = "stop", stop
                return


def token_logprobs(tokens: list[int], logprobs: Logprobs, top: int) -> list[TokenLogprob]:
    """From one row's arrays, which may run on past its tokens."""
    count = len(tokens)
    columns = logprobs.chosen[:count], logprobs.top_ids[:count, :top], logprobs.top[:count, :top]
    return [
        TokenLogprob(token, chosen, {id_: value for id_, value in zip(ids, values, strict=True) if value > -np.inf})
        for token, chosen, ids, values in zip(tokens, *(column.tolist() for column in columns), strict=True)
    ]
