"""Importing transformers, which is slow, only where it is needed."""

import logging
from types import ModuleType


def import_transformers() -> ModuleType:
    """Without its warning that PyTorch is missing."""

    def is_useful(record: logging.LogRecord) -> bool:
        return "PyTorch was not found" not in record.getMessage()

    logger = logging.getLogger("transformers")
    logger.addFilter(is_useful)
    try:
        import transformers
    finally:
        logger.removeFilter(is_useful)
    return transformers
