"""Controls that together leave no token. What is sure is refused before it runs, and the rest is named when met."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Bool

from specjax.engine.params.sampling import SamplingParams
from specjax.errors import GenerationError, RequestError
from specjax.grammar import Automaton, GrammarCompiler, Job

type Mask = Bool[np.ndarray, " V"]  # the tokens that a control allows


class DeadEndError(GenerationError, RequestError):
    """A request failed while it ran, through its own controls."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Bans:
    """What one request's controls rule out, as `decode/controls/` does on the device."""

    params: SamplingParams
    prompt: Sequence[int]
    room: int  # the most tokens that the output can have
    eos: Sequence[int]
    stop_tokens: Sequence[int]
    bad_words: Sequence[Sequence[int]]
    token_map: Mask | None
    vocab_size: int
    has_criteria: bool

    def check(self) -> None:
        if not (self._any_fixed and self.room):
            return
        masks = self._fixed() | self._early()
        if names := _culprits(masks):
            raise RequestError(f"No token is allowed by {names}.")
        size = self.params.no_repeat_ngram_size
        choices = int(_all_of(masks).sum())
        can_stop = self._has_own_stops or (_all_of(self._fixed()) & _mask(self.stop_tokens, self.vocab_size)).any()
        needed = min(self.params.min_tokens, self.room) if can_stop else self.room
        if size and needed - size + 1 > choices**size:
            raise RequestError(
                f"no_repeat_ngram_size={size} cannot hold for {needed} tokens, "
                f"with a choice of {choices} left by {_listed(masks)}."
            )

    def narrowed(self, job: Job, grammars: GrammarCompiler) -> Automaton:
        """The grammar, less the paths on which the other controls would leave it stuck."""
        automaton = grammars.compile(job, self.params.cache_salt)
        if not (job.format and (self._any_fixed or self.params.min_tokens) and self.room):
            return automaton
        fixed = self._fixed()
        others = fixed | self._early()
        usable = _all_of({"all": np.ones(self.vocab_size, bool)} | fixed)
        found = grammars.narrowed(
            job, usable, _all_of(others), self.params.min_tokens, self.room, self.params.cache_salt
        )
        if found:
            return found
        can_end = (usable & _mask(self.eos, self.vocab_size)).any()
        if not can_end and (self._has_own_stops or self.params.stop_token_ids):
            return automaton  # one of its stops may come in time
        advice = "" if can_end else " A grammar ends with the EOS, which must be allowed."
        raise RequestError(f"No output fits both {self._grammar} and {_listed(others)}.{advice}")

    def dead_end(self, automaton: Automaton | None, output: list[int]) -> DeadEndError | None:
        """The error for an output after which they allow nothing."""
        tokens = [*self.prompt, *output]
        masks = self._fixed() | (self._early() if len(output) < self.params.min_tokens else {})
        masks["bad_words"] = self._without_ends_of(
            [word for word in self.bad_words if len(word) <= len(tokens)], tokens
        )
        if size := self.params.no_repeat_ngram_size:
            ngrams = (tokens[start : start + size] for start in range(len(tokens) - size + 1))
            masks["no_repeat_ngram_size"] = self._without_ends_of(ngrams, tokens)
        if automaton and (position := automaton.after(output)):
            masks[self._grammar] = automaton.allowed(position)
            if not masks[self._grammar].any():
                return DeadEndError(f"After {len(output)} tokens, the text is nested too deeply for its grammar.")
        names = _culprits(masks)
        return DeadEndError(f"After {len(output)} tokens, no token was allowed by {names}.") if names else None

    @property
    def _grammar(self) -> str:
        return f"the grammar ({self.params.grammar_kind})"

    @property
    def _has_own_stops(self) -> bool:
        return bool(self.params.stop_strings or self.params.stop_token_sequences or self.has_criteria)

    @property
    def _any_fixed(self) -> bool:
        return self.token_map is not None or self.params.allowed_token_ids is not None or bool(self._bad_tokens)

    @property
    def _bad_tokens(self) -> list[int]:
        return [word[0] for word in self.bad_words if len(word) == 1]

    def _fixed(self) -> dict[str, Mask]:
        """The controls that rule out the same tokens everywhere."""
        masks = {} if self.token_map is None else {"token_map": self.token_map}
        if self.params.allowed_token_ids is not None:
            masks["allowed_token_ids"] = _mask(self.params.allowed_token_ids, self.vocab_size)
        if self._bad_tokens:
            masks["bad_words"] = ~_mask(self._bad_tokens, self.vocab_size)
        return masks

    def _early(self) -> dict[str, Mask]:
        name = "min_tokens with stop_token_ids" if self.params.stop_token_ids else "min_tokens"
        return {name: ~_mask(self.stop_tokens, self.vocab_size)} if self.params.min_tokens else {}

    def _without_ends_of(self, sequences: Iterable[Sequence[int]], tokens: list[int]) -> Mask:
        """All but the tokens that would complete one of these sequences."""
        ends = [each[-1] for each in sequences if tokens[len(tokens) - len(each) + 1 :] == list(each[:-1])]
        return ~_mask(ends, self.vocab_size)


def _mask(ids: Sequence[int], vocab_size: int) -> Mask:
    """A model's configuration may name an EOS outside its vocabulary."""
    return np.isin(np.arange(vocab_size), ids)


def _all_of(masks: dict[str, Mask]) -> Mask:
    return np.logical_and.reduce(list(masks.values()))


def _culprits(masks: dict[str, Mask]) -> str:
    """The controls that together allow nothing, without any that play no part in it; or none."""
    if _all_of(masks).any():
        return ""
    for name in list(masks):
        others = {other: mask for other, mask in masks.items() if other != name}
        if not _all_of(others).any():
            masks = others
    return _listed(masks)


def _listed(names: Iterable[str]) -> str:
    return " together with ".join(names)
