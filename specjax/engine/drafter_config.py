"""How a user describes a drafter."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specjax.model.llama import Llama


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    """A drafter and its settings. None takes the drafter's default; a setting that it has no use for is refused."""

    source: str | Path | Llama  # a name, a hub id, a folder, or a model in memory
    _: dataclasses.KW_ONLY
    depth: int | None = None  # the most drafts on one path
    top_k: int | None = None  # the branches at each depth; 1 is a chain
    tree_size: int | None = None  # the nodes that the target verifies, the root included
    choices: Sequence[Sequence[int]] | None = None  # a static tree, in place of the three above
    min_match: int | None = None  # lookup: the fewest tokens that must match
    max_match: int | None = None  # lookup: the most tokens that are compared
