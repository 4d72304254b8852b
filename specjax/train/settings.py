"""What a training run can be asked for."""

import dataclasses
import math
from pathlib import Path
from typing import Any

from specjax.errors import ConfigError

_BLOCK_KINDS = ("dflash", "dspark")
KINDS = ("eagle3", "medusa", *_BLOCK_KINDS)

_EPOCHS, _EPOCHS_WITH_MINUTES = 4, 100
_SHORT_RUN_MINUTES = 30
_CPU_BATCH_TOKENS, _BATCH_TOKENS = 1024, 4096  # for each device
_BATCH_BYTES = 10**10  # that a narrow model is allowed for so many
_MOST = {"depth": 16, "batch_size": 4096}
_LEAST = {"seed": 0, "trials": 0, "max_length": 32, "draft_vocab": 32, "examples": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `specjax train`. None is filled in by `for_machine`, or means no limit."""

    kind: str = "eagle3"
    data: tuple[Path, ...] = ()
    prompts: tuple[Path, ...] = ()
    raw: bool = False
    examples: int | None = None
    temperature: float = 0.7
    max_length: int | None = None
    minutes: float | None = None
    epochs: int | None = None
    depth: int | None = None
    draft_vocab: int | None = None
    batch_size: int | None = None
    accumulate: int = 1
    learning_rate: float = 0.01
    seed: int = 0
    dtype: str = "auto"
    trials: int | None = None
    cache: Path | None = None
    cache_states: bool | None = None
    save_seconds: float = 60.0

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise ConfigError(f"--kind must be {', '.join(KINDS[:-1])} or {KINDS[-1]}, not {self.kind!r}")
        if self.dtype not in ("auto", "float32", "bfloat16"):
            raise ConfigError(f"--dtype must be auto, float32 or bfloat16 for training, not {self.dtype!r}")
        for name in (*_LEAST, "epochs", "depth", "batch_size", "accumulate"):
            value, least = getattr(self, name), _LEAST.get(name, 1)
            if value is not None and (type(value) is not int or not least <= value < 2**31):
                raise ConfigError(f"{flag(name)} must be an integer from {least} to 2**31 - 1, not {value!r}")
        for name in ("minutes", "learning_rate"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise ConfigError(f"{flag(name)} must be a number above 0, not {value!r}")
        for name in ("temperature", "save_seconds"):
            if not 0 <= (value := getattr(self, name)) < math.inf:
                raise ConfigError(f"{flag(name)} must be a number of at least 0, not {value!r}")
        for name, most in _MOST.items():
            if (value := getattr(self, name) or 0) > most:
                raise ConfigError(f"{flag(name)} must be at most {most}, not {value}")

    def for_machine(
        self, *, on_cpu: bool, devices: int, memory: int, hidden_size: int, vocab_size: int, max_positions: int
    ) -> "Plan":
        max_length = self.max_length or min(256 if on_cpu else 2048, max_positions)
        if max_length > max_positions:
            raise ConfigError(f"--max-length is {max_length}, and the target has only {max_positions} positions")
        if (self.draft_vocab or 0) > vocab_size:
            raise ConfigError(f"--draft-vocab is {self.draft_vocab}, and the target has only {vocab_size} tokens")
        batch_size = self.batch_size or (devices * max(1, _CPU_BATCH_TOKENS // max_length) if on_cpu else None)
        if (batch_size or 0) % devices:
            raise ConfigError(f"--batch-size is {batch_size}, which {devices} devices cannot share equally")
        # Each width compiles two programs, which on an accelerator costs a short run more than the padding does.
        is_short = not on_cpu and (self.minutes or math.inf) < _SHORT_RUN_MINUTES
        quarter = -(-max_length // 4)
        widths = (quarter, max_length) if is_short else (quarter, 2 * quarter, 3 * quarter, max_length)
        # A narrow model needs more tokens to fill the device.
        tokens = _BATCH_TOKENS * max(min(2048 // hidden_size, memory // _BATCH_BYTES, 4), 1)
        is_block = self.kind in _BLOCK_KINDS
        # SGLang gives a block drafter the target's own output head, and so has no use for a smaller vocabulary.
        draft_vocab = vocab_size if is_block else min(8192 if on_cpu else 32_000, vocab_size)
        filled: dict[str, Any] = {
            "max_length": max_length,
            "batch_size": batch_size,
            "epochs": self.epochs or (_EPOCHS_WITH_MINUTES if self.minutes else _EPOCHS),
            "depth": self.depth or (3 if on_cpu else 7 if is_block else 5),
            "draft_vocab": self.draft_vocab or draft_vocab,
            "trials": (8 if on_cpu else 32) if self.trials is None else self.trials,
            "cache_states": on_cpu if self.cache_states is None else self.cache_states,
            "on_cpu": on_cpu,
            "memory": memory,
            "is_short": is_short,
            "shapes": tuple((batch_size or devices * max(1, tokens // width), width) for width in widths),
        }
        return Plan(**vars(self) | filled)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan(Settings):
    """Settings with their defaults filled in."""

    max_length: int
    epochs: int
    depth: int
    draft_vocab: int
    trials: int
    cache_states: bool
    on_cpu: bool
    memory: int  # the bytes that JAX has on each device
    is_short: bool  # an accelerator's run of a few minutes
    shapes: tuple[tuple[int, int], ...]  # the rows and the width of each kind of batch, from narrow to wide

    @property
    def rows(self) -> dict[int, int]:
        """Of a batch, by its width."""
        return {width: rows for rows, width in self.shapes}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
