"""Drafters that propose only some of the target's tokens."""

import numpy as np

from specjax.errors import CheckpointError


def check_token_ids(ids: np.ndarray, vocab_size: int, source: str) -> None:
    """A device clips a bad id without a word, and one that occurs twice would get the same noise twice."""
    is_list = ids.ndim == 1 and ids.dtype.kind in "iu" and ids.size > 0
    if not is_list or ids.min() < 0 or ids.max() >= vocab_size or len(np.unique(ids)) < len(ids):
        raise CheckpointError(f"{source} must give distinct token ids from 0 to {vocab_size - 1}")
