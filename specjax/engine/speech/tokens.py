"""Whisper's special tokens, and the logits processor that keeps them in their places."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from specjax.checkpoint.settings import Json
from specjax.decode.controls.custom import Seen
from specjax.errors import CheckpointError
from specjax.kernels.invariant import logsumexp
from specjax.model.encoder_decoder import EncoderDecoderConfig, checked_token

# Of generation_config.json: those that are read here, and those that a transcription's own settings stand for.
SPEECH_KEYS = (
    *("no_timestamps_token_id", "prev_sot_token_id", "is_multilingual", "lang_to_id", "task_to_id"),
    *("suppress_tokens", "begin_suppress_tokens", "max_initial_timestamp_index"),
    *("forced_decoder_ids", "return_timestamps", "alignment_heads", "language", "task"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SpeechTokens:
    """Text comes first in the vocabulary, then the EOS and the other special tokens, and last the timestamps."""

    start: int
    end: int
    previous: int  # opens the text that came before
    no_timestamps: int
    languages: tuple[tuple[str, int], ...]  # by their codes; none in a model that knows only English
    tasks: tuple[tuple[str, int], ...]
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]
    latest_first_timestamp: int  # in steps

    @classmethod
    def of(cls, config: EncoderDecoderConfig, settings: Json) -> Self | None:
        """From generation_config.json, if that describes them."""
        if settings.get("no_timestamps_token_id") is None or not config.eos_token_ids:
            return None

        def token(key: str, value: Any) -> int:
            return checked_token(f"{key} in generation_config.json", value, config.vocab_size)

        def listed[T](key: str, kind: type[T]) -> T:
            if not isinstance(value := settings.get(key) or kind(), kind):
                raise CheckpointError(f"{key} in generation_config.json must be a {kind.__name__}")
            return value

        def named(key: str) -> tuple[tuple[str, int], ...]:
            pairs = listed(key, dict).items() if settings.get("is_multilingual", True) else ()
            return tuple((name.strip("<|>"), token(key, value)) for name, value in pairs)

        no_timestamps = token("no_timestamps_token_id", settings["no_timestamps_token_id"])
        latest = settings.get("max_initial_timestamp_index")
        return cls(
            start=config.start_token,
            end=config.eos_token_ids[0],
            previous=token("prev_sot_token_id", settings.get("prev_sot_token_id", no_timestamps - 2)),
            no_timestamps=no_timestamps,
            languages=named("lang_to_id"),
            tasks=named("task_to_id"),
            suppressed=tuple(token("suppress_tokens", each) for each in listed("suppress_tokens", list)),
            suppressed_first=tuple(
                token("begin_suppress_tokens", each) for each in listed("begin_suppress_tokens", list)
            ),
            latest_first_timestamp=latest if type(latest) is int and latest >= 0 else config.vocab_size,
        )

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1

    def __call__(self, logits: Float[Array, " V"], seen: Seen) -> Float[Array, " V"]:
        """A prompt asks for timestamps unless it ends by saying no. No rule holds where the language is to come."""
        is_first = seen.length == seen.prompt_length
        banned = _among(self.suppressed, len(logits)) | (is_first & _among(self.suppressed_first, len(logits)))
        opening = seen.tokens[seen.prompt_length - 1]
        has_rules = (opening != self.start) | (not self.languages)
        logits = jnp.where(banned & has_rules, -jnp.inf, logits)
        is_timed = has_rules & (opening != self.no_timestamps)
        return jnp.where(is_timed, self._timed(logits, seen), logits)

    def _timed(self, logits: Float[Array, " V"], seen: Seen) -> Float[Array, " V"]:
        """Timestamps open the text, come in pairs within it, and never go back."""
        ids = jnp.arange(len(logits))
        is_time = ids >= self.first_timestamp
        written = seen.length - seen.prompt_length
        after_time = (written >= 1) & (seen.tokens[seen.length - 1] >= self.first_timestamp)
        is_paired = (written < 2) | (seen.tokens[seen.length - 2] >= self.first_timestamp)
        closes = after_time & ~is_paired
        latest = jnp.max(seen.tokens, where=jnp.arange(len(seen.tokens)) >= seen.prompt_length, initial=0)
        banned = (
            (ids == self.no_timestamps)
            | (after_time & is_paired & is_time)
            | (closes & (ids < self.end))
            | (is_time & (ids < latest + ~closes))
            | ((written == 0) & (~is_time | (ids > self.first_timestamp + self.latest_first_timestamp)))
        )
        logits = jnp.where(banned, -jnp.inf, logits)
        # A timestamp is due when they are likelier, all together, than any one other token.
        is_due = logsumexp(logits[self.first_timestamp :])[0] > logits[: self.first_timestamp].max()
        return jnp.where(is_due & ~is_time, -jnp.inf, logits)


def _among(tokens: Sequence[int], vocab_size: int) -> Bool[np.ndarray, " V"]:
    return np.isin(np.arange(vocab_size), tokens)
