"""Which of a search's candidates complete a stop string. Only the host knows their text."""

import copy
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool, Int

from specjax.text.output_text import Text
from specjax.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"


class StopStrings:
    def __init__(self, stops: Sequence[str], text: Text, tokenizer: Tokenizer, width: int) -> None:
        """`text` is an empty one, with these stops."""
        self._stops = stops
        self._tokenizer = tokenizer
        self._texts = [text] * width
        self._holds_bytes = [False] * width  # then any token may bring out text that was held back
        self._suspects: dict[int, bool] = {}

    def follow(self, parents: list[int], tokens: list[int]) -> None:
        self._texts = [copy.deepcopy(self._texts[parent]) for parent in parents]
        for text, token in zip(self._texts, tokens, strict=True):
            text.push(token, may_stop=False)
        self._holds_bytes = [_BROKEN in self._decode([token]) for token in tokens]

    def completed_by(self, candidates: Int[np.ndarray, "W K"]) -> Bool[np.ndarray, "W K"]:
        found = np.zeros(candidates.shape, bool)
        for place, text in enumerate(self._texts):
            for rank, token in enumerate(candidates[place].tolist()):
                if self._holds_bytes[place] or self._is_suspect(token):
                    found[place, rank] = copy.deepcopy(text).push(token, may_stop=True) is not None
        return found

    def _is_suspect(self, token: int) -> bool:
        """Whether a stop string could end in it. Few pass, and only for those is a beam's text copied."""
        if token not in self._suspects:
            first = self._decode([token])
            later = self._decode([token, token])[len(first) :]  # it may have a space that a text's first token loses
            self._suspects[token] = _BROKEN in first or any(
                stop in piece or any(stop.endswith(piece[:size]) for size in range(1, len(piece) + 1))
                for stop in self._stops
                for piece in (first, later)
            )
        return self._suspects[token]

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.backend.decode(ids, skip_special_tokens=False)
