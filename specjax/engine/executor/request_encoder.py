"""A request as a row of the device's arrays. Every row has every control, so all rows have one shape."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from specjax.decode.controls.bans import BadWords, MinTokens, NoRepeat
from specjax.decode.controls.bias import Bias
from specjax.decode.controls.custom import Criterion, LogitsProcessor, Processor, StoppingCriterion
from specjax.decode.controls.decay import TopPDecay
from specjax.decode.controls.grammar import Grammar
from specjax.decode.controls.penalties import Penalties
from specjax.decode.controls.pipeline import Controls
from specjax.decode.controls.stops import StopSequences
from specjax.decode.rows import DraftSettings, Rows
from specjax.decode.sampling.cutoffs import Cutoffs
from specjax.decode.sampling.logprobs import Scoring
from specjax.decode.sampling.sampler import Sampling, seed_words
from specjax.engine.params import limits
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.media import MediaItem, addresses
from specjax.engine.requests.output import Output
from specjax.engine.requests.request import Request
from specjax.errors import ConfigError, brief
from specjax.model.adapters.lora import NO_ADAPTER
from specjax.model.infilling import Infilling
from specjax.model.row_media import RowMedia
from specjax.paged_attention.pages import SPARE_PAGE

_PAST_ANY_TABLE = 2**30


@dataclasses.dataclass(frozen=True)
class RequestEncoder:
    max_model_len: int
    vocab_size: int
    num_eos: int
    processors: tuple[LogitsProcessor, ...] = ()
    criteria: tuple[StoppingCriterion, ...] = ()
    most_drafts: int = 0  # of the drafter's largest tree
    depth: int = 0
    first_feature: int = 0  # in the table of vectors
    source_pages: int = 0  # that the longest source takes, in an encoder-decoder model
    most_blocks: int = 0  # of features in a prompt, where the decoder has to know them; see `RowMedia`
    both_ways: bool = False
    rope_sections: tuple[int, ...] | None = None
    infilling: Infilling | None = None

    @property
    def top_logprobs(self) -> int:
        return min(limits.MAX_LOGPROBS, self.vocab_size)

    @property
    def has_functions(self) -> bool:
        return bool(self.processors or self.criteria)

    def check_functions(self) -> None:
        """Trace the user's functions, so that a fault in one shows at load and not in the first request."""

        def trace(row: dict[str, Any]) -> None:
            history = Rows.create(**row).history
            logits = jnp.zeros((1, 1, self.vocab_size))
            row["controls"].shape(logits, history)
            row["controls"].stops(history.replace(logits=logits))

        if self.has_functions:
            try:
                jax.eval_shape(trace, self.blank())
            except TypeError as error:
                raise ConfigError(
                    "logits_processors and stopping_criteria must be pure JAX functions, (logits, seen) -> logits "
                    f"and (seen) -> bool: {brief(error)}"
                ) from error

    def blank(self, params: SamplingParams | None = None) -> dict[str, Any]:
        """A row of no tokens."""
        params = params or SamplingParams()
        return self.row(Request(prompt=[], params=params, seed=0, limit=0, output=Output(params, (), None)), 0)

    def row(
        self,
        request: Request,
        fsm_table_offset: int,
        vector_offset: int = 0,
        media_pages: Sequence[Sequence[int] | None] = (),
    ) -> dict[str, Any]:
        """The arguments of `Rows.create`, as host arrays. The rest say where its automaton, vectors and media lie."""
        params, stop_tokens = request.params, _padded(request.stop_tokens, self.num_eos + limits.MAX_STOPS, -1)
        cutoffs = Cutoffs(_int(min(params.top_k, self.vocab_size)), _float([params.top_p]), _float(params.min_p))
        seed = _one(np.stack(seed_words(request.seed)), np.uint32)
        predicted_from = self.max_model_len - len(request.prediction)
        tokens = _padded((), self.max_model_len, 0)
        tokens[0, predicted_from:] = request.prediction
        recalled_from = predicted_from - len(request.recalled)
        tokens[0, recalled_from:predicted_from] = request.recalled
        tokens[0, : request.length] = request.tokens
        if vectors := request.vectors:
            tokens[0, vectors.positions] = self.vocab_size + vector_offset + np.arange(len(vectors.positions))
        placed = list(zip(request.media, media_pages, strict=True))
        for item, pages in placed:
            # Without pages its features are never looked up, and only need ids that no token has.
            rows = _PAST_ANY_TABLE + item.positions if pages is None else addresses(pages, len(item.positions))
            tokens[0, item.positions] = self.vocab_size + self.first_feature + rows
        return {
            "tokens": tokens,
            "lengths": _int(request.length),
            "prompt_lengths": _int(len(request.prompt)),
            # A request with no room to grow is cached too, to be scored or pinned. It never joins a burst.
            "limits": _int(max(request.limit, request.length + 1)),
            "stop_tokens": _padded(request.stop_tokens_anywhere, stop_tokens.shape[1], -1),
            "sampling": Sampling(_float(params.temperature), cutoffs, seed, _int(request.index)),
            "controls": self._controls(request, stop_tokens, fsm_table_offset),
            "priorities": _int(0),
            "speculate": _one(params.speculate, bool),
            "adapter": _int(request.adapter.slot if request.adapter else NO_ADAPTER),
            "predicted_from": _int(predicted_from),
            "recalled_from": _int(recalled_from),
            "draft_settings": self._draft_settings(request) if self.most_drafts else None,
            "media": self.infilling.row_media(tokens) if self.infilling else self._media(placed),
        }

    def _media(self, placed: Sequence[tuple[MediaItem, Sequence[int] | None]]) -> RowMedia | None:
        if not self.most_blocks:
            return self._source(placed[0][1] or (), placed[0][0].count) if placed else self._source((), 0)
        sizes = [number for item, _ in placed for block in item.blocks for number in block]
        blocks = _padded(sizes, 3 * self.most_blocks, 0).reshape(1, -1, 3)
        return RowMedia(blocks=blocks, both_ways=self.both_ways, rope_sections=self.rope_sections)

    def _source(self, pages: Sequence[int], length: int) -> RowMedia | None:
        return RowMedia(_padded(pages, self.source_pages, SPARE_PAGE), _int(length)) if self.source_pages else None

    def _draft_settings(self, request: Request) -> DraftSettings:
        choices: Any = np.full((1, self.most_drafts, self.depth + 1), -1, np.int32)
        for row, path in zip(choices[0], request.drafting.choices, strict=False):
            row[: len(path)] = path[::-1]
        most = request.params.num_speculative_tokens
        return DraftSettings(
            _int(self.most_drafts if most is None else most), choices, _float(request.drafting.thresholds)
        )

    def _controls(self, request: Request, stop_tokens: Any, fsm_table_offset: int) -> Controls:
        """The pipeline, in its order."""
        params = request.params
        args = _padded(params.processor_args or (), limits.MAX_PROCESSOR_ARGS, 0, np.float32)
        penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
        reset_token = -1 if params.top_p_reset_token_id is None else params.top_p_reset_token_id
        return Controls(
            used=_one(self.has_functions or request.uses_controls, bool),
            shaped=_one(bool(self.processors) or request.uses_shapers, bool),
            shapers=(
                self._bias(params),
                Penalties(*map(_float, penalties)),
                NoRepeat(_int(params.no_repeat_ngram_size), limits.MAX_NGRAM_SIZE),
                BadWords(_sequences(request.bad_words, limits.MAX_BAD_WORDS)),
                MinTokens(_int(params.min_tokens), stop_tokens),
                *(Processor(args, function) for function in self.processors),
            ),
            grammar=Grammar.of_row(
                request.automaton,
                fsm_table_offset,
                len(request.prompt),
                request.output.tokens,
                params.thinking_token_budget,
            ),
            decay=TopPDecay(_float(params.top_p_decay), _float(params.top_p_min), _int(reset_token)),
            stoppers=(
                StopSequences(_sequences(request.answer_stops, 2 * limits.MAX_STOPS), _int(params.min_tokens)),
                *(Criterion(args, function) for function in self.criteria),
            ),
            scoring=Scoring(
                _one(params.logprobs is not None, bool),
                _one(params.logprobs_mode == "processed_logprobs", bool),
                self.top_logprobs,
            ),
        )

    def _bias(self, params: SamplingParams) -> Bias:
        bias, room = params.logit_bias or {}, limits.MAX_LOGIT_BIASES
        allowed = np.full(self.vocab_size + -self.vocab_size % 32, params.allowed_token_ids is None)
        allowed[list(params.allowed_token_ids or ())] = True
        words = _one(np.packbits(allowed, bitorder="little").view("<u4"), np.uint32)
        return Bias(_padded(list(bias), room, 0), _padded(list(bias.values()), room, 0, np.float32), words)


def _one(value: Any, dtype: DTypeLike) -> Any:
    return np.array([value], dtype)


def _int(value: int) -> Any:
    return _one(value, np.int32)


def _float(value: Any) -> Any:
    return _one(value, np.float32)


def _padded(values: Sequence[float], width: int, fill: int, dtype: DTypeLike = np.int32) -> Any:
    padded = np.full((1, width), fill, dtype)
    padded[0, : len(values)] = values
    return padded


def _sequences(sequences: Iterable[Sequence[int]], room: int) -> Any:
    padded = np.full((1, room, limits.MAX_SEQUENCE_TOKENS), -1, np.int32)
    for row, sequence in zip(padded[0], sequences, strict=False):
        row[: len(sequence)] = sequence[::-1]
    return padded
