"""How a user describes a drafter."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from specjax.errors import DrafterError

if TYPE_CHECKING:
    from flax import nnx


@dataclasses.dataclass(frozen=True)
class DrafterConfig:
    """A drafter and its settings. None takes the drafter's default; a setting that it has no use for is refused."""

    # "auto", "none", "ngram", "suffix", "self", "mtp", a hub id, a folder, "module:factory", or a network.
    source: str | Path | nnx.Module
    _: dataclasses.KW_ONLY
    revision: str | None = None  # the commit, tag or branch of a hub id
    depth: int | None = None  # the most drafts on one path
    top_k: int | None = None  # the branches at each depth; 1 is a chain
    tree_size: int | None = None  # the nodes that the target verifies, the root included
    choices: Sequence[Sequence[int]] | None = None  # a static tree, in place of the three above
    quantization: str | None = None  # "int8", "fp8" or "int4" for its weights; with "self", a copy of the target
    tensor_parallel_size: int | None = None  # 1 or the target's; by default a large drafter is split as that is
    lookup: str | None = None  # "ngram" or "suffix", to share the tree with
    min_match: int | None = None  # lookup: the fewest tokens that must match
    max_match: int | None = None  # lookup: the most tokens that are compared
    window: int | None = None  # EAGLE: how many of the latest tokens it sees
    taps: Sequence[int] | None = None  # EAGLE-3: the target layers whose inputs it reads
    budget: int | None = None  # sparse drafting: how many tokens it sees
    sinks: int | None = None  # sparse drafting: how many of those are never evicted
    selection: str | None = None  # sparse drafting: "window" or "snapkv"
    checkpoint: str | Path | None = None  # "mtp": the hub id or the folder with the head, if not the target's

    @classmethod
    def parse(cls, text: str) -> Self:
        """From the command line's form, `SOURCE[,setting=value...]`, such as `self,depth=3,selection=snapkv`."""
        source, *pairs = re.split(r",\s*(?=[a-z_-]+=)", text)
        known = [field.name for field in dataclasses.fields(cls)[1:]]
        settings: dict[str, Any] = {}
        for pair in pairs:
            name, _, value = pair.partition("=")
            if (name := name.replace("-", "_")) not in known:
                raise DrafterError(f"A drafter has no setting {name!r}; there are {', '.join(known)}")
            settings[name] = value if name in ("revision", "checkpoint") else _value(value)  # may look like numbers
        return cls(source, **settings)


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text
