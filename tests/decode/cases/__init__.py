"""The drafters that the one suite runs over. Each module here lists its own in `CASES`."""

import dataclasses
from collections.abc import Callable


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    build: Callable  # () -> (target, drafter), with a drafter that is often right
    branches: bool = False
    history_free: bool = True
    prompts: list | None = None
