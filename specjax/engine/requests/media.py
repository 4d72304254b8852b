"""A request's inputs for the encoders."""

import dataclasses
import hashlib
import itertools
from collections.abc import Sequence
from typing import Self

import numpy as np
from jaxtyping import Int

from specjax.model.encoders.encoder import Piece
from specjax.paged_attention.pages import PAGE_SIZE, pages_for


@dataclasses.dataclass(frozen=True, eq=False)
class MediaItem:
    """One image or recording in a prompt, or all that the encoder of an encoder-decoder model reads."""

    encoder: int  # its number among the runner's
    pieces: Sequence[Piece]
    digest: bytes  # of its contents
    positions: Int[np.ndarray, " n"]  # of its features in the prompt, rising
    grid: tuple[int, int] | None = None

    @classmethod
    def of(
        cls, encoder: int, pieces: Sequence[Piece], positions: Sequence[int] = (), grid: tuple[int, int] | None = None
    ) -> Self:
        digest = hashlib.sha256(repr((encoder, grid)).encode())
        for piece in pieces:
            for name, array in sorted(piece.inputs.items()):
                digest.update(repr((name, array.shape, piece.count)).encode())
                digest.update(np.ascontiguousarray(array))
        return cls(encoder, pieces, digest.digest(), np.array(positions, np.int32), grid)

    @property
    def count(self) -> int:
        return sum(piece.count for piece in self.pieces)

    @property
    def pages(self) -> int:
        return pages_for(self.count, PAGE_SIZE)

    @property
    def blocks(self) -> list[tuple[int, int, int]]:
        """The first position, the rows and the columns of each piece's features."""
        firsts = itertools.accumulate((piece.count for piece in self.pieces), initial=0)
        pairs = zip(firsts, self.pieces, strict=False)
        return [(int(self.positions[first]), *(self.grid or (1, piece.count))) for first, piece in pairs]

    def reaches(self, start: int, stop: int) -> bool:
        """Whether the tokens between these positions read it directly. With no positions, all do."""
        return not len(self.positions) or bool(self.positions[0] < stop and self.positions[-1] >= start)


def addresses(pages: Sequence[int], count: int) -> Int[np.ndarray, " count"]:
    """Of an item's features, in the encoders' cache."""
    return (PAGE_SIZE * np.array(pages, np.int32)[:, None] + np.arange(PAGE_SIZE, dtype=np.int32)).ravel()[:count]
