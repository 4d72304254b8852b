"""Importing transformers, which is slow, only where it is needed, and without its warning that PyTorch is missing."""

import contextlib
import logging
from collections.abc import Iterator
from types import ModuleType
from typing import Any


def import_transformers() -> ModuleType:
    with _quietly():
        import transformers
    return transformers


def transformers_class(name: str) -> Any:
    """The first use of a processor imports the package once more."""
    with _quietly():
        return getattr(import_transformers(), name)


def whisper_languages() -> dict[str, str]:
    """Each code's name in English."""
    with _quietly():
        from transformers.models.whisper.tokenization_whisper import LANGUAGES
    return LANGUAGES


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    def is_useful(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_useful)
    try:
        yield
    finally:
        logger.removeFilter(is_useful)
