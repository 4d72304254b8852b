"""The prompt of an encoder-decoder model: a source for the encoder, and the tokens that the decoder starts with."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np

from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.settings import Json
from specjax.checkpoint.transformers_import import transformers_class
from specjax.engine.requests.media import MediaItem
from specjax.engine.requests.prompts import text_and_media
from specjax.engine.setup.loaded_model import FoundTarget
from specjax.engine.speech.tokens import SPEECH_KEYS, SpeechTokens
from specjax.errors import RequestError
from specjax.media.audio import read_audio
from specjax.model.encoder_decoder import EncoderDecoderConfig, checked_token, text_piece
from specjax.model.encoders import speech
from specjax.model.encoders.encoder import Piece
from specjax.model.loading.media_encoders import read_processor
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

type ReadIds = Callable[[Any, bool], list[int]]  # of a text or of ids, with or without the tokenizer's special tokens

_EXTRACTOR = "WhisperFeatureExtractor"
_FRAMES_A_SECOND = 100


@dataclasses.dataclass(frozen=True)
class Sources:
    start: tuple[int, ...]
    context: int
    most_pages: int  # of one
    extractor: Any = None  # of a model that hears
    speech: SpeechTokens | None = None

    @classmethod
    def of(cls, target: FoundTarget, max_model_len: int | None) -> Self | None:
        config = target.config
        if not isinstance(config, EncoderDecoderConfig):
            return None
        settings = target.generation_config
        defaults = {"decoder_start_token_id": config.start_token, "forced_bos_token_id": config.forced_token}
        given = {key: default if settings.get(key) is None else settings[key] for key, default in defaults.items()}
        start = tuple(checked_token(key, each, config.vocab_size) for key, each in given.items() if each is not None)
        context = max_model_len or config.max_positions
        pages = pages_for(config.longest_source(context), PAGE_SIZE)
        if config.audio_shape is None:
            return cls(start, context, pages)
        bins, frames = config.audio_shape
        extractor = (
            read_processor(target.model, "audio", _EXTRACTOR, {}) if isinstance(target.model, Checkpoint) else None
        )
        extractor = extractor or transformers_class(_EXTRACTOR)(bins, chunk_length=frames // _FRAMES_A_SECOND)
        speech.check_extractor(extractor, config.audio_shape)
        return cls(start, context, pages, extractor, SpeechTokens.of(config, settings))

    def not_applied(self, settings: Json) -> Json:
        """What is left of generation_config.json for the sampling defaults."""
        applied = {"forced_bos_token_id", *(SPEECH_KEYS if self.speech else ())}
        return {key: value for key, value in settings.items() if key not in applied}

    def read(self, prompt: Any, read_ids: ReadIds) -> tuple[list[int], MediaItem, list[int]]:
        """The decoder's ids, the source, and the source's ids if it is a text."""
        if self.extractor is not None:
            return self._read_audio(prompt, read_ids)
        opening = []
        if isinstance(prompt, Mapping) and "encoder_prompt" in prompt:
            if not prompt.keys() <= {"encoder_prompt", "decoder_prompt"}:
                raise RequestError("Beside 'encoder_prompt', a prompt may have only 'decoder_prompt'")
            if prompt.get("decoder_prompt") is not None:
                opening = read_ids(prompt["decoder_prompt"], False)
            prompt = prompt["encoder_prompt"]
        text, data = text_and_media(prompt) if isinstance(prompt, Mapping) else (prompt, {})
        if data:
            raise RequestError("This model reads only text, and takes no multi_modal_data")
        ids = read_ids(text, True)
        start = [] if opening[:1] == [self.start[0]] else self.start
        return [*start, *opening], MediaItem.of(0, [text_piece(ids)]), ids

    def heard(self, samples: np.ndarray) -> MediaItem:
        """Of one window. It can stand for the audio of several prompts."""
        mel = speech.spectrogram(self.extractor, samples)
        return MediaItem.of(0, [Piece({"mel": mel}, mel.shape[1] // 2)])

    def _read_audio(self, prompt: Any, read_ids: ReadIds) -> tuple[list[int], MediaItem, list[int]]:
        text, data = text_and_media(prompt) if isinstance(prompt, Mapping) else (prompt, {})
        audio = data.get("audio")
        recordings = audio if isinstance(audio, list) else [audio]
        if data.keys() != {"audio"} or len(recordings) != 1:
            raise RequestError(
                "This model reads one recording. Use LLM.transcribe, `specjax transcribe` or /v1/audio/transcriptions, "
                'or give {"prompt": ..., "multi_modal_data": {"audio": ...}}.'
            )
        ids = read_ids(text, False) if text != "" else []
        item = recordings[0]
        if not isinstance(item, MediaItem):
            item = self.heard(read_audio(item, self.extractor.sampling_rate, self.extractor.n_samples))
        return ids if self.start[0] in ids else [*self.start, *ids], item, []
