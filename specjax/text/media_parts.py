"""Images and recordings in a chat. A mark stands for each in its message's text, until the template runs."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from specjax.errors import RequestError
from specjax.media.urls import UrlReader, from_base64

_MODALITIES = {
    "image": "image",
    "image_url": "image",
    "audio": "audio",
    "audio_url": "audio",
    "input_audio": "audio",
}
_SECRET = secrets.token_hex(16)  # so that no message can write a mark
_MARK = re.compile(rf"\n?{_SECRET}(image|audio)\n?")  # with the line breaks that joined the parts


class MediaPart(NamedTuple):
    modality: str
    part: Mapping[str, Any]
    where: str

    def read(self, urls: UrlReader) -> Any:
        """The file's bytes, or the object that a Python caller gave."""
        kind = self.part["type"]
        value = self.part.get(kind)
        if kind == self.modality and not isinstance(value, str | Mapping | None):
            return value
        key = "data" if kind == "input_audio" else "url"
        text = value.get(key) if isinstance(value, Mapping) else self.part.get("url", value)
        if not isinstance(text, str):
            raise RequestError(f'{self.where} must be {{"type": "{kind}", "{kind}": {{"{key}": "..."}}}}.')
        try:
            return from_base64(text) if key == "data" else urls.read(text)
        except RequestError as error:
            raise RequestError(f"In {self.where}, {error}.") from None


def take_media(messages: Any, limits: Mapping[str, int]) -> tuple[Any, list[MediaPart]]:
    """The messages with a mark in place of each image and recording, and those. Other faults are left in place."""
    if not isinstance(messages, list | tuple):
        return messages, []
    found: list[MediaPart] = []

    def marked(part: Any, where: str) -> Any:
        kind = part.get("type") if isinstance(part, Mapping) else None
        modality = _MODALITIES.get(kind) if isinstance(kind, str) else None
        if modality is None or not limits:
            return part
        if modality not in limits:
            raise RequestError(f"{where} is an {modality} part, and this model takes no {modality}.")
        if sum(each.modality == modality for each in found) == limits[modality]:
            raise RequestError(f"The chat has more {modality} parts than limit_mm_per_prompt, {limits[modality]}.")
        found.append(MediaPart(modality, part, where))
        return {"type": "text", "text": _SECRET + modality}

    def with_marks(message: Any, where: str) -> Any:
        content = message.get("content") if isinstance(message, Mapping) else None
        if not isinstance(content, list | tuple):
            return message
        return {**message, "content": [marked(part, f"{where}.content[{nth}]") for nth, part in enumerate(content)]}

    return [with_marks(message, f"messages[{index}]") for index, message in enumerate(messages)], found


def with_media(ids: list[int], parts: Sequence[MediaPart], urls: UrlReader) -> list[int] | dict[str, Any]:
    """A prompt for the engine."""
    data: dict[str, list[Any]] = {}
    for part in parts:
        data.setdefault(part.modality, []).append(part.read(urls))
    return {"prompt_token_ids": ids, "multi_modal_data": data} if data else ids


def in_parts(message: dict[str, Any], *, always: bool) -> dict[str, Any]:
    """With its content as a list, in which templates look for media, if it has any or the template reads only lists."""
    pieces = _MARK.split(message["content"])
    if len(pieces) == 1:
        return message | {"content": [{"type": "text", "text": pieces[0]}]} if always else message
    parts = [{"type": piece} if nth % 2 else {"type": "text", "text": piece} for nth, piece in enumerate(pieces)]
    return message | {"content": [part for part in parts if part.get("text") != ""]}
