"""One sample of one prompt, on its way through the engine."""

import dataclasses
import hashlib
from collections.abc import Callable, Hashable, Sequence

import numpy as np

from specjax.decode.sampling.logprobs import Logprobs
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.beams import BeamSearch
from specjax.engine.requests.drafting import Drafting
from specjax.engine.requests.loras import Adapter
from specjax.engine.requests.media import MediaItem
from specjax.engine.requests.output import Output, token_logprobs
from specjax.engine.requests.prompts import Vectors
from specjax.engine.requests.results import Result, TokenLogprob
from specjax.engine.scheduler.prefix_cache import page_keys, pinned_salt
from specjax.errors import GenerationError
from specjax.grammar import Automaton

_AS_THE_ENGINE = Drafting()


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    prompt: list[int]
    params: SamplingParams
    seed: int
    limit: int  # prompt and output together end at this length
    output: Output
    index: int = 0
    stop_tokens: tuple[int, ...] = ()
    bad_words: tuple[tuple[int, ...], ...] = ()
    prediction: tuple[int, ...] = ()  # it fits in the context beside the prompt
    drafting: Drafting = _AS_THE_ENGINE
    recalls: bool = False  # whether it drafts from the earlier replies under its salt, and joins them
    recalled: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int32))  # set as it starts
    automaton: Automaton | None = None
    # Why the controls allow no token after this output, if they are the cause.
    dead_end: Callable[[list[int]], GenerationError | None] = lambda tokens: None
    salt: bytes | None = None  # what its prefix is cached under, if it is cached
    vectors: Vectors | None = None
    media: tuple[MediaItem, ...] = ()
    context: int = 0  # how many of its first tokens attend both ways
    adapter: Adapter | None = None
    pin: bool = False
    search: BeamSearch | None = None  # then the row only holds the prompt, and `output` stays empty
    group: tuple[Hashable, ...] = ()  # whose share of the batch it runs on, the widest first

    streaming: bool = False
    notify: Callable[["Request"], None] = lambda request: None  # called when it has news, and when it is done
    done: bool = False
    error: GenerationError | None = None
    cached_tokens: int | None = None  # known once it has started
    waiting_keys: list[bytes] | None = None  # of its pages, from when they are first needed until it starts

    _scored: int = 0
    _prompt_logprobs: list[TokenLogprob] = dataclasses.field(default_factory=list)
    _logits: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.output.tokens)

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output.tokens

    @property
    def stop_tokens_anywhere(self) -> tuple[int, ...]:
        """Where the output may hold thoughts, its own stop tokens, which come last, are among the `answer_stops`."""
        own = len(self.params.stop_token_ids or ()) if self.params.reasoning_end else 0
        return self.stop_tokens[: len(self.stop_tokens) - own]

    @property
    def answer_stops(self) -> list[Sequence[int]]:
        tokens = self.stop_tokens[len(self.stop_tokens_anywhere) :]
        return [*(self.params.stop_token_sequences or ()), *([token] for token in tokens)]

    @property
    def uses_shapers(self) -> bool:
        params = self.params
        lists = params.logit_bias, params.allowed_token_ids, self.bad_words
        numbers = params.presence_penalty, params.frequency_penalty, params.no_repeat_ngram_size, params.min_tokens
        return any((*lists, *numbers, params.repetition_penalty != 1))

    @property
    def uses_controls(self) -> bool:
        params = self.params
        others = params.stop_token_sequences, params.top_p_decay != 1, params.logprobs is not None, self.automaton
        return self.uses_shapers or any(others)

    def page_keys(self, length: int) -> list[bytes]:
        """For the prefix cache, of its first `length` tokens."""
        if self.pin:
            return self.pinned_keys(length)
        if self.salt is None:
            return []
        return page_keys(self.tokens[:length], self._context_salt() + self.salt, self.vectors, self.media)

    def pinned_keys(self, length: int) -> list[bytes]:
        """What those pages are cached under if they are pinned, whatever its salt."""
        if self.salt is None:
            return []
        salt = pinned_salt(self._context_salt() + (self.adapter.salt if self.adapter else b""))
        return page_keys(self.tokens[:length], salt, self.vectors, self.media)

    def _context_salt(self) -> bytes:
        """Every page depends on all of the context."""
        if not self.context:
            return b""
        digest = hashlib.sha256(np.array(self.prompt[: self.context], np.int32))
        if self.vectors:
            digest.update(self.vectors.between(0, self.context).tobytes())
        return digest.digest()

    @property
    def wants_logits(self) -> bool:
        return self.params.return_prompt_logits or self.params.return_generation_logits

    @property
    def unscored(self) -> range:
        """The positions, among those that it has so far, whose logits it still needs from `rescore`."""
        if self.params.return_generation_logits:
            end = self.length - 1
        else:
            end = min(len(self.prompt), self.length - 1) if self._scores_prompt else 0
        return range(self._first_scored + self._scored, end)

    @property
    def _scores_prompt(self) -> bool:
        return self.params.prompt_logprobs is not None or self.params.return_prompt_logits

    @property
    def _first_scored(self) -> int:
        return 0 if self._scores_prompt else len(self.prompt) - 1

    def add_scores(self, logits: np.ndarray | None, logprobs: Logprobs, cached: int) -> None:
        """For the first positions of `unscored`, of which only those below `cached` mean anything."""
        positions = self.unscored[: min(len(logprobs.chosen), cached - self.unscored.start)]
        if self.params.prompt_logprobs is not None:
            tokens = self.prompt[positions.start + 1 : positions.stop + 1]
            self._prompt_logprobs += token_logprobs(tokens, logprobs, self.params.prompt_logprobs)
        if logits is not None:
            self._logits.append(logits[: len(positions)])
        self._scored += len(positions)

    def result(self, backend: str, fidelity: str) -> Result:
        output, params = self.output, self.params
        assert output.finish_reason is not None
        scored = not self.unscored  # a cancelled request is not
        logits = np.concatenate(self._logits) if scored and self._logits else None
        return Result(
            text=output.text.whole if output.text else None,
            token_ids=output.tokens,
            prompt_token_ids=self.prompt,
            finish_reason=output.finish_reason,
            stop_reason=output.stop_reason,
            index=self.index,
            logprobs=output.logprobs,
            cumulative_logprob=None if output.logprobs is None else sum(each.logprob for each in output.logprobs),
            prompt_logprobs=[None, *self._prompt_logprobs] if scored and params.prompt_logprobs is not None else None,
            prompt_logits=logits[: len(self.prompt)] if logits is not None and params.return_prompt_logits else None,
            generation_logits=(
                logits[len(self.prompt) - 1 - self._first_scored :][: len(output.tokens)]
                if logits is not None and params.return_generation_logits
                else None
            ),
            cached_tokens=self.cached_tokens or 0,
            stats=output.stats,
            seed=self.seed,
            backend=backend,
            fidelity=fidelity,
        )
