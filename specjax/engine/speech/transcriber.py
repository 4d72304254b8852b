"""A recording of any length, a window at a time. Each window starts where the last whole segment ended."""

import dataclasses
import itertools
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from specjax.checkpoint.transformers_import import whisper_languages
from specjax.engine.params.limits import MAX_LOGPROBS
from specjax.engine.params.sampling import SamplingParams
from specjax.engine.params.transcription import TranscriptionParams
from specjax.engine.requests.prompts import Prompt
from specjax.engine.requests.results import Result
from specjax.engine.requests.sources import Sources
from specjax.engine.speech.tokens import SpeechTokens
from specjax.errors import RequestError
from specjax.media.audio import Recording, open_recording
from specjax.media.transcription import Segment, Transcription
from specjax.text.tokenizer import Tokenizer

type Run = Callable[[Prompt, SamplingParams], Result]

# These are the defaults of Radford et al., "Robust Speech Recognition via Large-Scale Weak Supervision", 2022.
_TEMPERATURES = (0.0, 0.2, 0.4, 0.6, 0.8, 1.0)
_MOST_COMPRESSION = 2.4  # a text that compresses better is stuck in a loop
_NO_SPEECH = 0.6
_LEAST_LOGPROB = -1.0

_SHORTEST_TAIL = 0.1  # seconds
_CHARACTERS_PER_TOKEN = 32  # more than a text has on average


@dataclasses.dataclass(frozen=True)
class Progress:
    """After a window."""

    so_far: Transcription
    seconds: float  # of the recording that are done


class Transcriber:
    def __init__(self, sources: Sources, tokenizer: Tokenizer, params: TranscriptionParams, run: Run) -> None:
        assert sources.speech is not None
        self._sources = sources
        self._tokens: SpeechTokens = sources.speech
        self._tokenizer = tokenizer
        self._params = params
        self._run = run
        self._sampling = SamplingParams(
            temperature=params.temperature, seed=params.seed, lora=params.lora, cache_salt=params.cache_salt
        )
        self._language = self._code_of(params.language)
        tasks = list(dict(self._tokens.tasks)) or ["transcribe"]
        if params.task not in tasks:
            raise RequestError(f"This model's task can be {' or '.join(tasks)}, not {params.task!r:.40}")
        self._context = self._context_of(params.prompt)
        self._results: list[Result] = []

    def windows(self, audio: Any) -> Iterator[Progress]:
        """The last has the whole transcription."""
        extractor = self._sources.extractor
        segments: list[Segment] = []
        start = 0
        with open_recording(audio, extractor.sampling_rate, self._params.max_seconds) as recording:
            samples = recording.read(0, extractor.n_samples)
            while True:
                found, used = self._window(samples, start / recording.rate)
                segments += found
                start += used
                samples = recording.read(start, extractor.n_samples)
                is_last = len(samples) < _SHORTEST_TAIL * recording.rate
                seconds = recording.seconds if is_last else start / recording.rate
                yield Progress(self._transcription(segments, recording), seconds)
                if is_last:
                    return

    def _window(self, samples: np.ndarray, offset: float) -> tuple[list[Segment], int]:
        """Its whole segments, and how many of its samples are done with."""
        source = {"multi_modal_data": {"audio": self._sources.heard(samples)}}
        language, no_speech = self._listen(source)
        may_be_silent = no_speech > _NO_SPEECH
        result, temperature = self._decode(source, language, logprobs=self._params.logprobs or may_be_silent)
        average = None if result.cumulative_logprob is None else result.cumulative_logprob / len(result.token_ids)
        if not samples.any() or (may_be_silent and average is not None and average < _LEAST_LOGPROB):
            return [], len(samples)
        self._language = language

        rate = self._sources.extractor.sampling_rate
        step = 2 * self._sources.extractor.hop_length
        tokens = [token for token in result.token_ids if token != self._tokens.end]
        spans, used = split_at_timestamps(tokens, self._tokens.first_timestamp, -(-len(samples) // step))
        shared: dict[str, Any] = {
            "window_start": offset,
            "temperature": temperature,
            "compression_ratio": _compression(self._text(tokens)),
            "no_speech_prob": no_speech,
            "avg_logprob": average,
        }

        def time(steps: int) -> float:
            return round(offset + min(steps * step, len(samples)) / rate, 3)

        segments = [
            Segment(start=time(first), end=time(last), text=self._text(own), token_ids=own, **shared)
            for first, last, own in spans
        ]
        return [segment for segment in segments if segment.text.strip()], min(used * step, len(samples))

    def _listen(self, source: dict[str, Any]) -> tuple[str, float]:
        """The language, and the chance that nobody speaks. The first token tells both."""
        tokens = self._tokens
        codes = {token: code for code, token in tokens.languages}
        options: dict[str, Any] = {"allowed_token_ids": list(codes) or None, "logprobs": MAX_LOGPROBS}
        params = dataclasses.replace(self._sampling, temperature=0, max_tokens=1, **options)
        result = self._run(source | {"prompt_token_ids": [tokens.start]}, params)
        assert result.logprobs is not None
        no_speech = math.exp(result.logprobs[0].top.get(tokens.no_speech, -math.inf))
        return self._language or codes.get(result.token_ids[0], "en"), no_speech

    def _decode(self, source: dict[str, Any], language: str, *, logprobs: bool) -> tuple[Result, float]:
        """At rising temperatures, until the text is not stuck in a loop."""
        tokens = self._tokens
        named = [dict(tokens.languages).get(language), dict(tokens.tasks).get(self._params.task)]
        prompt = [*self._context, tokens.start, *(token for token in named if token is not None)]
        first = self._params.temperature
        options: dict[str, Any] = {"max_tokens": None, "logprobs": 0 if logprobs else None}
        for temperature in (first, *(each for each in _TEMPERATURES if each > first)):
            params = dataclasses.replace(self._sampling, temperature=temperature, **options)
            result = self._run(source | {"prompt_token_ids": prompt}, params)
            self._results.append(result)
            if _compression(self._text(result.token_ids)) <= _MOST_COMPRESSION:
                break
        return result, temperature

    def _transcription(self, segments: Sequence[Segment], recording: Recording) -> Transcription:
        language = self._language or "en"
        return Transcription(
            segments=list(segments),
            language=language,
            language_name=whisper_languages().get(language, language),
            task=self._params.task,
            duration=recording.seconds,
            tokens=sum(len(result.token_ids) for result in self._results),
            rounds=sum(result.stats.rounds for result in self._results),
        )

    def _text(self, ids: Sequence[int]) -> str:
        return self._tokenizer.backend.decode([token for token in ids if token < self._tokens.end])

    def _code_of(self, language: str | None) -> str | None:
        """A language is given by its code, such as "de" or "de-AT", or by its name in English."""
        if language is None:
            return None
        names = whisper_languages()
        wanted = str(language).lower().partition("-")[0]
        for code in dict(self._tokens.languages) or ["en"]:
            if wanted in (code, names.get(code)):
                return code
        raise RequestError(f"This model knows no language {language!r:.40}; give a code such as 'en', or leave it out")

    def _context_of(self, prompt: str | None) -> list[int]:
        """It may take half of the decoder's context, and its end is what counts."""
        if not isinstance(prompt, str | None):
            raise RequestError(f"prompt must be text, not {prompt!r:.60}")
        if not prompt or not prompt.strip():
            return []
        room = self._sources.context // 2 - 1
        ids = self._tokenizer.encode_as_text(" " + prompt.strip()[-_CHARACTERS_PER_TOKEN * room :])
        return [self._tokens.previous, *[token for token in ids if token < self._tokens.end][-room:]]


def split_at_timestamps(tokens: list[int], zero: int, steps: int) -> tuple[list[tuple[int, int, list[int]]], int]:
    """Each whole segment's start, end and tokens, and the step at which the next window starts.

    `zero` is the first timestamp's id, and the window has `steps`. Two timestamps in a row lie between segments. One
    alone at the end means that nothing more is said; without it, the last segment was cut off and is left for the next.
    """
    is_time = [token >= zero for token in tokens]
    cuts = [index for index in range(1, len(tokens)) if is_time[index - 1] and is_time[index]]
    is_complete = is_time[-2:] == [False, True]
    if not cuts:
        start = tokens[0] - zero if is_time[:1] == [True] else 0
        return [(start, tokens[-1] - zero if is_complete else steps, tokens)], steps
    bounds = itertools.pairwise([0, *cuts, *([len(tokens)] if is_complete else [])])
    spans = [(tokens[first] - zero, tokens[stop - 1] - zero, tokens[first:stop]) for first, stop in bounds]
    return spans, steps if is_complete else spans[-1][1] or steps


def _compression(text: str) -> float:
    return len(text.encode()) / len(zlib.compress(text.encode()))
