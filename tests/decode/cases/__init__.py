"""The drafters that the one suite runs over. Each module here lists its own in `CASES`."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    build: Callable  # () -> (target, drafter), with a drafter that is often right
    branches: bool = False
    history_free: bool = True
    prompts: list | None = None
    slow: bool = False


def every_case():
    modules = (importlib.import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__))
    return [case for module in modules for case in module.CASES]
