"""From a prompt with a placeholder for each image or recording, to one with a place for each of their features."""

from collections.abc import Mapping, Sequence
from typing import Any

from specjax.engine.requests.media import MediaItem
from specjax.engine.setup.capacity import chunk_widths
from specjax.engine.setup.media import Media
from specjax.errors import RequestError, brief
from specjax.media.audio import read_audio
from specjax.media.images import read_image
from specjax.model.encoders.media_encoder import FEATURE, Prepared
from specjax.paged_attention.pages import PAGE_SIZE
from specjax.text import prompt_length
from specjax.text.tokenizer import Tokenizer


def expand(
    ids: Sequence[int], data: Mapping[str, Any], media: Media, tokenizer: Tokenizer, *, limit: int, pages: int
) -> tuple[list[int], tuple[MediaItem, ...]]:
    """`limit` is the context, and `pages` what the encoders' cache holds. Past either, no more files are decoded."""
    waiting = _checked(ids, data, media, tokenizer)
    encoders = {encoder.placeholder: index for index, encoder in enumerate(media.encoders)}
    prompt = _Prompt(tokenizer)
    items: list[MediaItem] = []
    for token in ids:
        index = encoders.get(token)
        if index is None or not waiting[index]:
            prompt.add_token(token)
            continue
        modality = media.encoders[index].modality
        try:
            prepared = _prepare(media, index, waiting[index].pop(0))
        except RequestError as error:
            number = 1 + sum(item.encoder == index for item in items)
            raise RequestError(f"In {modality} {number}: {error}") from None
        items.append(MediaItem.of(index, prepared.pieces, prompt.add_parts(prepared.parts), prepared.grid))
        prompt_length.check_count(len(prompt.ids), "tokens", limit)
        if sum(item.pages for item in items) > pages:
            raise RequestError(
                f"The prompt's media take more than the {pages * PAGE_SIZE} tokens of the encoders' cache; "
                "raise encoder_cache_tokens"
            )
    _check_blocks(prompt.finished(), items, media, limit)
    return prompt.ids, tuple(items)


def _check_blocks(ids: Sequence[int], items: Sequence[MediaItem], media: Media, limit: int) -> None:
    pieces = [piece for item in items for piece in item.pieces]
    if media.most_blocks and len(pieces) > media.most_blocks:
        raise RequestError(f"The prompt has {len(pieces)} images and crops; raise limit_mm_per_prompt")
    for encoder in (media.encoders[item.encoder] for item in items):
        if encoder.encoder_taps and ids[-1] == FEATURE:
            raise RequestError("With this model a token must follow the last image, as one does in a chat")
        if encoder.attends_both_ways and max(piece.count for piece in pieces) > (most := chunk_widths(limit)[-1]):
            raise RequestError(f"An image's features must fit in one chunk of the prefill, which has {most} tokens")


class _Prompt:
    """An expansion's text is tokenized together with the white space beside it, as it would be in one string."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.ids: list[int] = []
        self._tokenizer = tokenizer
        self._text = ""

    def add_token(self, token: int) -> None:
        if self._text[-1:].isspace() and (space := self._space(token)):
            self._text += space
        else:
            self.finished().append(token)

    def add_parts(self, parts: Sequence[str | Sequence[int]]) -> list[int]:
        """Returns the positions of the features among them."""
        positions = []
        for part in parts:
            if isinstance(part, str):
                while not self._text and part[:1].isspace() and self.ids and (space := self._space(self.ids[-1])):
                    self.ids.pop()
                    part = space + part
                self._text += part
            else:
                start = len(self.finished())
                positions += [start + index for index, token in enumerate(part) if token == FEATURE]
                self.ids += part
        return positions

    def finished(self) -> list[int]:
        if self._text:
            self.ids += self._tokenizer.encode(self._text, add_special_tokens=False)
            self._text = ""
        return self.ids

    def _space(self, token: int) -> str:
        text = b"" if token == FEATURE else self._tokenizer.token_bytes(token)
        return text.decode() if text.isspace() else ""


def _checked(ids: Sequence[int], data: Mapping[str, Any], media: Media, tokenizer: Tokenizer) -> list[list[Any]]:
    """The inputs of each encoder."""
    given = {modality: list(each) if isinstance(each, list) else [each] for modality, each in data.items()}
    for modality, each in given.items():
        media.check_count(modality, len(each))
    waiting = [given.get(encoder.modality, []) for encoder in media.encoders]
    for encoder, each in zip(media.encoders, waiting, strict=True):
        found = ids.count(encoder.placeholder)
        if each and found != len(each):
            name = tokenizer.backend.id_to_token(encoder.placeholder)
            raise RequestError(
                f"The prompt needs one {name} for each {encoder.modality}, and has {found} for {len(each)}. "
                "A chat's template writes them by itself."
            )
    return waiting


def _prepare(media: Media, index: int, source: Any) -> Prepared:
    encoder = media.encoders[index]
    processor = media.processors[index]
    if encoder.modality == "image":
        decoded: Any = read_image(source)
    else:
        decoded = read_audio(source, processor.sampling_rate, processor.n_samples)
    try:
        return encoder.prepare(processor, decoded)
    except RequestError:
        raise
    except (ValueError, TypeError, KeyError) as error:
        raise RequestError(f"The model's processor refuses it: {brief(error)}") from error
