"""From a prompt and its parameters to requests. Whatever cannot be served is refused here, in the caller's thread."""

import dataclasses
import functools
import itertools
import logging
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from specjax.decode.drafting.prediction import CLEARANCE
from specjax.decode.sampling.accept import Fidelity
from specjax.engine.executor.runner import Runner
from specjax.engine.params import limits
from specjax.engine.params.beam import BeamSearchParams
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.requests.beam_pages import tokens_that_fit
from specjax.engine.requests.beam_stops import StopStrings
from specjax.engine.requests.beams import BeamSearch
from specjax.engine.requests.conflicts import Bans
from specjax.engine.requests.drafting import Drafting
from specjax.engine.requests.loras import Adapter, Loras
from specjax.engine.requests.media import MediaItem
from specjax.engine.requests.output import Output
from specjax.engine.requests.placeholders import expand
from specjax.engine.requests.prompts import VECTOR, Prompt, Vectors, ids_and_vectors, text_and_media
from specjax.engine.requests.request import Request
from specjax.engine.requests.sources import Sources
from specjax.engine.setup.drafters import recalls_replies
from specjax.engine.setup.loaded_model import LoadedModel
from specjax.engine.setup.media import Media
from specjax.errors import RequestError
from specjax.grammar import Automaton, GrammarCompiler, Job, Thoughts, format_text
from specjax.text import prompt_length
from specjax.text.messages import Message
from specjax.text.output_text import Text
from specjax.text.thoughts import ThoughtTracker
from specjax.text.tokenizer import Tokenizer


@functools.cache
def _warn_of_unused_prediction() -> None:
    """Once. It is no error, since clients send a prediction to any server that speaks OpenAI's API."""
    logging.getLogger("specjax").warning("A prediction is used only with a drafter, such as suffix, and shared noise.")


class _Read(NamedTuple):
    ids: list[int]
    vectors: Vectors | None = None
    media: tuple[MediaItem, ...] = ()
    source: Sequence[int] = ()  # the ids that an encoder-decoder model's encoder reads


class InputProcessor:
    def __init__(
        self,
        model: LoadedModel,
        runner: Runner,
        loras: Loras,
        media: Media,
        sources: Sources | None,
        *,
        prefix_caching: bool,
    ) -> None:
        self._media = media
        self._sources = sources
        self.prefix_caching, self._tokenizer, self._eos = prefix_caching, model.tokenizer, model.eos
        self._runner, self._loras, self._width = runner, loras, model.abstract.config.hidden_size
        self._vocab_size, self._max_model_len = runner.request_encoder.vocab_size, runner.capacity.max_model_len
        self._token_map = None if model.token_map is None else np.isin(np.arange(self._vocab_size), model.token_map)
        # Under the other rules, what came before would change a seed's text.
        keeps_text = runner.speculator.rule.fidelity is Fidelity.TEXT
        self._recalls = prefix_caching and keeps_text and recalls_replies(runner.speculator.drafter)

    def requests(self, prompt: Prompt, params: SamplingParams) -> list[Request]:
        """One for each sample."""
        self._check(params)
        ids, vectors, media, source = self._read(prompt)
        drafting = Drafting.of(params, self._runner.speculator.drafter, self._runner.speculator.rule)
        if vectors and params.prompt_logprobs is not None:
            raise RequestError("A vector has no logprob, so prompt_logprobs needs a prompt of tokens alone")
        if VECTOR in ids and media and (params.prompt_logprobs is not None or params.return_prompt_logits):
            raise RequestError("prompt_logprobs and return_prompt_logits need a prompt without images or audio")
        if (
            source
            and params.prompt_logprobs is not None
            and len(ids) <= len(self._sources.start if self._sources else ())
        ):
            raise RequestError("An encoder's tokens have no logprobs; prompt_logprobs is for a 'decoder_prompt'")
        adapter = None if params.lora is None else self._loras.find(params.lora)
        stop_tokens = (*(() if params.ignore_eos else self._eos), *(params.stop_token_ids or ()))
        limit = min(len(ids) + (params.max_tokens or self._max_model_len), self._max_model_len)
        bad_words = self._bad_words(params.bad_words or ())
        bans = Bans(
            params=params,
            prompt=ids,
            room=limit - len(ids),
            eos=self._eos,
            stop_tokens=stop_tokens,
            bad_words=bad_words,
            token_map=self._token_map,
            vocab_size=self._vocab_size,
            has_criteria=bool(self._runner.request_encoder.criteria),
        )
        bans.check()
        automaton = self._automaton(params, bans)
        shared: dict[str, Any] = {
            "prompt": ids,
            "params": params,
            "seed": secrets.randbits(53)
            if params.seed is None
            else int(params.seed),  # 53 bits survive any JSON reader
            "limit": limit,
            "stop_tokens": stop_tokens,
            "bad_words": bad_words,
            "prediction": self._prediction(params.prediction, source, self._max_model_len - len(ids)),
            "drafting": drafting,
            "recalls": self._recalls,
            "automaton": automaton,
            "dead_end": functools.partial(bans.dead_end, automaton),
            "salt": self._salt(params, adapter),
            "vectors": vectors,
            "media": media,
            "context": self._context(ids, params),
            "adapter": adapter,
        }
        return [
            Request(index=index, output=Output(params, stop_tokens, self._text(ids, params)), **shared)
            for index in range(params.n)
        ]

    def search(self, prompt: Prompt, params: BeamSearchParams) -> Request:
        """A beam search is one request, whose row holds the prompt and the controls."""
        if not isinstance(params, BeamSearchParams):
            raise RequestError(f"params must be a BeamSearchParams, not {type(params).__name__}")
        controls = SamplingParams(**params.controls(), temperature=0, speculate=False)
        [request] = self.requests(prompt, controls)
        ids = request.prompt
        stop_tokens = request.stop_tokens
        max_tokens = tokens_that_fit(len(ids), params, self._runner.capacity)
        stop_strings = None
        if params.stop_strings and self._tokenizer and (text := self._text(ids, controls)):
            stop_strings = StopStrings(params.stop_strings, text, self._tokenizer, params.beam_width)

        def new_output() -> Output:
            return Output(controls, stop_tokens, self._text(ids, controls))

        search = BeamSearch(params, len(ids), max_tokens, new_output, stop_strings)
        return dataclasses.replace(request, search=search, limit=len(ids) + max_tokens, recalls=False)

    def need_tokenizer(self, otherwise: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"This model has no tokenizer. Pass tokenizer= to LLM, or {otherwise}.")
        return self._tokenizer

    def chat_ids(self, messages: Sequence[Message], tools: Any, template_kwargs: dict[str, Any]) -> list[int]:
        tokenizer = self.need_tokenizer("give prompts as ids")
        return tokenizer.chat_ids(messages, tools, template_kwargs, limit=self._max_model_len)

    def _read(self, prompt: Prompt) -> _Read:
        if self._sources is not None:
            ids, item, source = self._sources.read(prompt, self._read_ids)
            prompt_length.check_count(len(ids), "tokens", self._max_model_len)
            return _Read(ids, media=(item,), source=source)
        text, data = text_and_media(prompt) if isinstance(prompt, Mapping) else (prompt, {})
        ids, vectors = self._read_text(text)
        if not data:
            return _Read(ids, vectors)
        if vectors:
            raise RequestError("A prompt takes vectors or multi_modal_data, not both")
        tokenizer = self.need_tokenizer("leave out multi_modal_data")
        pages = self._runner.extras.encoder_pages
        ids, media = expand(ids, data, self._media, tokenizer, limit=self._max_model_len, pages=pages)
        prompt_length.check_count(len(ids), "tokens", self._max_model_len)
        self._check_ids("the prompt", (token for token in ids if token != VECTOR))
        return _Read(ids, media=media)

    def _read_ids(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        ids, vectors = self._read_text(prompt, add_special_tokens=add_special_tokens)
        if vectors:
            raise RequestError("An encoder-decoder model takes no prompt vectors")
        return ids

    def _read_text(self, prompt: Prompt, *, add_special_tokens: bool = True) -> tuple[list[int], Vectors | None]:
        if isinstance(prompt, str):
            tokenizer = self.need_tokenizer("give prompts as ids")
            ids = tokenizer.encode(prompt, add_special_tokens=add_special_tokens, limit=self._max_model_len)
            vectors = None
        else:
            if isinstance(prompt, list | tuple) or getattr(prompt, "shape", None):
                prompt_length.check_count(len(prompt), "tokens", self._max_model_len)  # type: ignore[arg-type]
            ids, vectors = ids_and_vectors(prompt, self._width)
        if not ids:
            raise RequestError("The prompt is empty")
        prompt_length.check_count(len(ids), "tokens", self._max_model_len)
        if vectors and len(vectors.values) > (most := self._runner.extras.max_vectors):
            raise RequestError(f"The prompt has {len(vectors.values)} vectors, and max_prompt_vectors is {most}")
        self._check_ids("the prompt", np.delete(np.array(ids, object), vectors.positions) if vectors else ids)
        return ids, vectors

    def _check(self, params: SamplingParams) -> None:
        for name in ("logit_bias", "allowed_token_ids", "stop_token_ids"):
            self._check_ids(name, getattr(params, name) or ())
        self._check_ids("stop_token_sequences", itertools.chain(*params.stop_token_sequences or ()))
        self._check_ids("top_p_reset_token_id", [params.top_p_reset_token_id or 0])
        if params.stop_strings:
            self.need_tokenizer("use stop_token_ids in place of stop")
        for tag in filter(None, (params.reasoning_start, params.reasoning_end)):
            self._check_tag(tag)
        if params.processor_args and not self._runner.request_encoder.has_functions:
            raise RequestError("processor_args are for logits_processors and stopping_criteria, and this LLM has none")

    def _context(self, ids: list[int], params: SamplingParams) -> int:
        infilling = self._runner.request_encoder.infilling
        if infilling is None:
            return 0
        if params.prompt_logprobs is not None or params.return_prompt_logits:
            raise RequestError(
                "This model's prompt attends both ways, so it has no prompt_logprobs or return_prompt_logits. "
                "token_logprobs scores an answer."
            )
        return infilling.context_length(ids)

    def _check_tag(self, tag: str) -> None:
        tokenizer = self.need_tokenizer("leave out reasoning_end")
        if tag.strip() not in tokenizer.backend.decode(tokenizer.encode(tag, add_special_tokens=False)):
            raise RequestError(f"The tag {tag!r} cannot show in this model's text: it is special, or has no tokens")

    def _check_ids(self, where: str, ids: Iterable[int]) -> None:
        if (bad := next((token for token in ids if not 0 <= token < self._vocab_size), None)) is not None:
            raise RequestError(
                f"In {where}, the token id {bad} is outside the vocabulary of 0 to {self._vocab_size - 1}"
            )

    def _bad_words(self, words: Sequence[str | Sequence[int]]) -> tuple[tuple[int, ...], ...]:
        found = []
        for word in words:
            if not isinstance(word, str):
                found.append(tuple(word))
                continue
            tokenizer = self.need_tokenizer("give bad_words as ids")
            usable = word.strip() and not prompt_length.exceeds(tokenizer.backend, word, limits.MAX_SEQUENCE_TOKENS)
            texts = (word.lstrip(), " " + word.lstrip()) if usable else ()
            forms = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
            if not forms or max(map(len, forms)) > limits.MAX_SEQUENCE_TOKENS:
                raise RequestError(
                    f"A bad word must be 1 to {limits.MAX_SEQUENCE_TOKENS} tokens of text, not {word!r:.60}"
                )
            found += map(tuple, forms)
        if len(distinct := tuple(dict.fromkeys(found))) > limits.MAX_BAD_WORDS:
            raise RequestError(f"bad_words come to {len(distinct)} forms, and the most is {limits.MAX_BAD_WORDS}")
        self._check_ids("bad_words", itertools.chain(*distinct))
        return distinct

    def _prediction(self, prediction: str | Sequence[int] | None, source: Sequence[int], room: int) -> tuple[int, ...]:
        """As much of it as the context has room for. By default it is the source, from which a summary copies."""
        room = max(room - CLEARANCE, room // 2)
        speculator = self._runner.speculator
        is_used = speculator.drafter.size > 1 and speculator.rule.fidelity is Fidelity.TEXT
        if not prediction:
            return tuple(source[:room]) if is_used else ()
        if not is_used:
            _warn_of_unused_prediction()
            return ()
        if isinstance(prediction, str):
            tokenizer = self.need_tokenizer("give the prediction as ids")
            while prompt_length.exceeds(tokenizer.backend, prediction, room):
                prediction = prediction[: len(prediction) * 3 // 4]
            prediction = tokenizer.encode(prediction, add_special_tokens=False)
        self._check_ids("prediction", prediction[:room])
        return tuple(prediction[:room])

    def _automaton(self, params: SamplingParams, bans: Bans) -> Automaton | None:
        """With no grammar, one is needed only if the device has to know where thoughts end."""
        kind = params.grammar_kind
        thoughts = Thoughts(params.reasoning_start, params.reasoning_end) if params.reasoning_end else None
        has_token_stops = params.stop_token_ids or params.stop_token_sequences
        if not (kind or (thoughts and (has_token_stops or params.thinking_token_budget is not None))):
            return None
        format_ = format_text(kind, getattr(params, kind)) if kind else None
        return bans.narrowed(Job(format_, thoughts, params.grammar_prefix), self._grammars)

    @functools.cached_property
    def _grammars(self) -> GrammarCompiler:
        return GrammarCompiler(self.need_tokenizer("leave out the grammar").backend, self._vocab_size, self._eos)

    def _salt(self, params: SamplingParams, adapter: Adapter | None) -> bytes | None:
        """With prefix caching off, samples still share their prompt, under a salt that nothing else has."""
        if self.prefix_caching:
            return (adapter.salt if adapter else bytes(16)) + (params.cache_salt or "").encode(errors="surrogatepass")
        return secrets.token_bytes(16) if params.n > 1 else None

    def _text(self, prompt: list[int], params: SamplingParams) -> Text | None:
        if self._tokenizer is None:
            return None
        tokens = [token for token in prompt if token != VECTOR]
        detokenizer = self._tokenizer.detokenizer(tokens, skip_special=params.skip_special_tokens)
        thoughts = ThoughtTracker(params.reasoning_start, params.reasoning_end) if params.reasoning_end else None
        return Text(detokenizer, params.stop_strings, include_stop=params.include_stop_str_in_output, thoughts=thoughts)
