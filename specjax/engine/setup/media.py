"""Which images and recordings an `LLM` takes, and the networks that read them."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint
from specjax.decode.state import Speculator
from specjax.engine.params.fields import check_count, is_integer
from specjax.engine.params.limits import MAX_MEDIA_PER_PROMPT, MEDIA_PER_PROMPT
from specjax.engine.setup.capacity import source_cache_pages
from specjax.engine.setup.loaded_model import FoundTarget
from specjax.errors import ConfigError, RequestError
from specjax.media.audio import audio_libraries
from specjax.model.encoder_decoder import EncoderDecoderConfig, check_drafts_for, readers_in
from specjax.model.encoders.encoder import SCORES_AT_ONCE
from specjax.model.encoders.media_encoder import MediaEncoder
from specjax.model.loading.media_encoders import FoundEncoder, find_encoders
from specjax.paged_attention.pages import PAGE_SIZE, pages_for

_MODALITIES = ("image", "audio")
_BLOCKS_PER_IMAGE = 5
_USUAL_CACHE_TOKENS = 2**14  # and a page for each input, whose last may be part full


@dataclasses.dataclass(frozen=True)
class Media:
    limits: Mapping[str, int]  # on the inputs in one prompt
    cache_tokens: int | None = None  # as the user asked
    found: tuple[FoundEncoder, ...] = ()
    encoders: tuple[MediaEncoder, ...] = ()  # of those, once they are loaded

    @classmethod
    def find(
        cls,
        target: FoundTarget,
        limits: Mapping[str, int] | None,
        overrides: Mapping[str, Any] | None,
        cache_tokens: int | None,
    ) -> Self:
        """The others are `LLM`'s `limit_mm_per_prompt`, `mm_processor_kwargs` and `encoder_cache_tokens`."""
        limits = _checked(limits)
        if not isinstance(overrides, Mapping | None):
            raise ConfigError(f"mm_processor_kwargs must be a dict, not {overrides!r:.60}")
        found = []
        if isinstance(target.model, Checkpoint):
            without = [modality for modality, most in limits.items() if not most]
            found = find_encoders(target.model, without, overrides or {})
        if overrides and not found:
            raise ConfigError("mm_processor_kwargs is for a model with an image encoder, and this one has none")
        if cache_tokens is not None:
            check_count("encoder_cache_tokens", cache_tokens, 1)
            if not found and not isinstance(target.config, EncoderDecoderConfig):
                raise ConfigError("encoder_cache_tokens is for a model with an encoder, and this one has none")
        if any(each.kind.modality == "audio" for each in found) or getattr(target.config, "audio_shape", None):
            audio_libraries()
        return cls(limits, cache_tokens, tuple(found))

    def load(self, target: FoundTarget, dtype: DTypeLike, *, progress: bool) -> Self:
        if not self.found or not isinstance(target.model, Checkpoint):
            return self
        checkpoint = target.model.with_weights()
        loaded = [(each, each.load(checkpoint, dtype, progress=progress)) for each in self.found]
        found = tuple(each for each, encoder in loaded if encoder is not None)
        return dataclasses.replace(self, found=found, encoders=tuple(each for _, each in loaded if each is not None))

    @property
    def processors(self) -> list[Any]:
        return [each.processor for each in self.found]

    @property
    def accepted(self) -> dict[str, int]:
        """The limits of the kinds that there is an encoder for."""
        return {each.kind.modality: self.limits[each.kind.modality] for each in self.found}

    def tables(self, speculator: Speculator, max_model_len: int | None, rows: int) -> dict[str, Any]:
        """The keywords of `Extras` that make the encoders' cache."""
        config = speculator.target.config
        context = max_model_len or config.max_positions
        readers = readers_in(speculator)
        for reader in readers:
            check_drafts_for(reader.config, config)
        if isinstance(config, EncoderDecoderConfig):
            pages = source_cache_pages(readers, self.cache_tokens, config.longest_source(context), rows)
        elif self.cache_tokens is not None:
            pages = pages_for(self.cache_tokens, PAGE_SIZE)
        else:
            pages = pages_for(min(context, _USUAL_CACHE_TOKENS), PAGE_SIZE) + sum(self.accepted.values())
        width = max((encoder.feature_width for encoder in self.encoders), default=0)
        return {"encoder_pages": pages if readers or self.found else 0, "feature_width": width, "readers": readers}

    @property
    def row_settings(self) -> dict[str, Any]:
        """The keywords of `RequestEncoder` that give a row its blocks."""
        both_ways = any(encoder.attends_both_ways for encoder in self.encoders)
        sections = next((encoder.rope_sections for encoder in self.encoders if encoder.rope_sections), None)
        return {"most_blocks": self.most_blocks, "both_ways": both_ways, "rope_sections": sections}

    @property
    def most_blocks(self) -> int:
        """An image that attends both ways may come with crops."""
        inputs = sum(self.accepted.values())
        if any(encoder.attends_both_ways for encoder in self.encoders):
            return _BLOCKS_PER_IMAGE * inputs
        return inputs if any(encoder.rope_sections for encoder in self.encoders) else 0

    def working_bytes(self, pages: int) -> int:
        """A generous estimate of what the largest pass takes, when the encoders' cache has this many pages."""
        sizes = [0]
        for encoder in self.encoders:
            config = encoder.encoder_layers[0].config
            activations = encoder.most_tokens(pages * PAGE_SIZE) * (config.mlp_width + 4 * config.width)
            sizes.append(4 * (activations + 3 * config.heads * SCORES_AT_ONCE))
        return max(sizes)

    def check_count(self, modality: object, count: int) -> None:
        if modality not in _MODALITIES:
            raise RequestError(f"multi_modal_data takes 'image' and 'audio', not {modality!r:.40}")
        if count > self.limits[modality]:
            raise RequestError(
                f"The prompt has {count} {modality} inputs, and limit_mm_per_prompt allows {self.limits[modality]}"
            )
        if count and modality not in self.accepted:
            raise RequestError(
                f"This model takes no {modality}: it has no such encoder, or its folder has no preprocessor_config.json"
            )


def _checked(limits: Mapping[str, int] | None) -> dict[str, int]:
    given = {} if limits is None else limits
    if not isinstance(given, Mapping) or not all(
        modality in _MODALITIES and is_integer(most, 0, MAX_MEDIA_PER_PROMPT) for modality, most in given.items()
    ):
        raise ConfigError(
            f"limit_mm_per_prompt must give 'image' or 'audio' a number from 0 to {MAX_MEDIA_PER_PROMPT}, "
            f"not {limits!r:.60}"
        )
    return dict.fromkeys(_MODALITIES, MEDIA_PER_PROMPT) | dict(given)
