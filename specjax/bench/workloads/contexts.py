"""Prompts of an exact length, from long texts or at random."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from specjax.errors import ConfigError
from specjax.text.prompt_files import read_text
from specjax.text.tokenizer import Tokenizer


def read_documents(paths: Sequence[Path], tokenizer: Tokenizer | None, longest: int) -> list[list[int]]:
    documents = []
    for path in paths:
        if tokenizer is None:
            raise ConfigError("--text needs a checkpoint with a tokenizer")
        documents.append(tokenizer.encode(read_text(path)))
        if len(documents[-1]) < longest:
            raise ConfigError(f"{path} has {len(documents[-1])} tokens, too few for a context of {longest}")
    return documents


def make_prompts(documents: list[list[int]], vocab_size: int, batch: int, context: int) -> np.ndarray:
    """Rows take the documents in turn, each from a place of its own. With no documents, the ids are random."""
    if not documents:
        return np.random.default_rng(0).integers(vocab_size, size=(batch, context), dtype=np.int32)
    rows = []
    for row in range(batch):
        visit, index = divmod(row, len(documents))
        first, *rest = documents[index]  # the first is usually BOS, without which a model goes astray
        start = visit * context % (len(rest) - context + 2)
        rows.append([first, *rest[start : start + context - 1]])
    return np.array(rows, np.int32)
