"""From a user's description to a drafter. This is the only place that tells the kinds apart."""

import dataclasses
from pathlib import Path
from typing import Any

from specjax.decode.drafter import Drafter, Plain
from specjax.decode.drafters.draft_model import DraftModel
from specjax.decode.drafters.ngram import NGram
from specjax.decode.shapes import DynamicTree, StaticTree, TreeShape
from specjax.engine.drafter_config import DrafterConfig
from specjax.engine.tokenizer import Tokenizer, check_same_tokens
from specjax.engine.weights import snapshot
from specjax.errors import DrafterError
from specjax.model.checkpoint import load_model, open_checkpoint, read_config
from specjax.model.llama import Llama

type DrafterLike = str | Path | Llama | DrafterConfig | Drafter | None

_MOST_PADDING = 1024  # vocabularies that differ by more than this cannot be one tokenizer, padded in two ways


class _Settings:
    """A config's settings, ticked off as they are used, so that none can be ignored."""

    def __init__(self, config: DrafterConfig) -> None:
        values = {field.name: getattr(config, field.name) for field in dataclasses.fields(config)[1:]}
        self._unused = {name: value for name, value in values.items() if value is not None}

    def take(self, name: str, default: Any = None) -> Any:
        return self._unused.pop(name, default)

    def shape(self, *, depth: int, top_k: int) -> TreeShape:
        if (choices := self.take("choices")) is not None:
            return StaticTree(choices)
        shape = DynamicTree.create(self.take("depth", depth), self.take("top_k", top_k), self.take("tree_size"))
        return StaticTree.chain(shape.depth) if shape.top_k == 1 else shape

    def finish(self, kind: str) -> None:
        if self._unused:
            raise DrafterError(f"As it is set up, {kind} has no use for {' or '.join(self._unused)}")


def build_drafter(spec: DrafterLike, target: Llama, tokenizer: Tokenizer | None, *, progress: bool = False) -> Drafter:
    if spec is None:
        return Plain()
    if isinstance(spec, Drafter):
        return snapshot(spec)
    config = spec if isinstance(spec, DrafterConfig) else DrafterConfig(spec)
    if not isinstance(config.source, str | Path | Llama):
        raise DrafterError(f"A drafter is a name, a hub id, a folder or a model, not {type(config.source).__name__}")
    settings = _Settings(config)
    if config.source == "ngram":
        drafter = NGram(settings.take("depth", 5), settings.take("min_match", 2), settings.take("max_match", 4))
        settings.finish("n-gram lookup")
        return drafter
    shape = settings.shape(depth=4, top_k=1)
    settings.finish("a draft model")
    return DraftModel(shape, _draft_model(config.source, target, tokenizer, progress))


def _draft_model(source: str | Path | Llama, target: Llama, tokenizer: Tokenizer | None, progress: bool) -> Llama:
    if isinstance(source, Llama):
        _check_vocabulary(source.config.vocab_size, target)
        return snapshot(source, target.dtype)
    checkpoint = open_checkpoint(source)
    if tokenizer and (theirs := Tokenizer.from_folder(checkpoint.folder)):
        check_same_tokens(tokenizer, theirs)
    else:
        _check_vocabulary(read_config(checkpoint).vocab_size, target)
    return snapshot(load_model(checkpoint, target.dtype, progress=progress))


def _check_vocabulary(size: int, target: Llama) -> None:
    """All that can be checked without both tokenizers."""
    if abs(size - target.config.vocab_size) > _MOST_PADDING:
        raise DrafterError(
            f"The drafter has a vocabulary of {size} tokens and the target one of {target.config.vocab_size}. "
            "Use a drafter with the target's tokenizer, or 'ngram'."
        )
