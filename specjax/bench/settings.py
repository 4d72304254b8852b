"""What each mode can be asked for. Nothing here imports JAX, so bad arguments are refused at once."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.engine.drafter_config import DrafterConfig
from specjax.engine.params import SamplingParams
from specjax.errors import ConfigError


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    dtype: str = "auto"
    peers: bool = False

    def as_json(self) -> dict[str, Any]:
        values = {name: list(value) if isinstance(value, Mapping) else value for name, value in vars(self).items()}
        return json.loads(json.dumps(values, default=str))


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelSettings(Settings):
    backends: Sequence[str] = ("auto",)
    batches: Sequence[int] = (1, 32)
    contexts: Sequence[int] = (1024, 8192)
    nodes: Sequence[int] = (1, 32)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingSettings(Settings):
    drafters: Mapping[str, DrafterConfig] = dataclasses.field(default_factory=dict)
    tree_sizes: Sequence[int] = ()
    accept: float | None = None
    temperatures: Sequence[float] = (0.0,)
    top_p: float = 1.0
    peer_python: Path | None = None

    def __post_init__(self) -> None:
        for temperature in self.temperatures:
            SamplingParams(temperature=temperature, top_p=self.top_p)
        if self.top_p < 1 and not any(self.temperatures):
            raise ConfigError("--top-p needs a --temperature above 0")
        if (self.accept is not None or self.tree_sizes) and not self.drafters:
            raise ConfigError(f"{'--tree-size' if self.tree_sizes else '--accept'} needs a --drafter")
        for name, config in self.drafters.items():
            if self.tree_sizes and config.tree_size is not None:
                raise ConfigError(f"The drafter {name} sets tree_size, and so does --tree-size; leave one out")
        if self.peer_python is not None and not self.peers:
            raise ConfigError("--peer-python needs --peers")


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundsSettings(DecodingSettings):
    backends: Sequence[str] = ("auto",)
    batches: Sequence[int] = (1,)
    contexts: Sequence[int] = (1024,)
    texts: Sequence[Path] = ()
    controls: bool = False
    first_token: bool = True
    profile: Path | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class PromptsSettings(DecodingSettings):
    backend: str = "auto"
    prompts: Path | None = None
    raw: bool = False
    context: int | None = None
    limit: int | None = None
    max_tokens: int = 256
    seeds: Sequence[int] = (0,)
    acceptance: str | None = None
    adaptive: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for seed in self.seeds:
            SamplingParams(seed=seed, max_tokens=self.max_tokens)
        if self.prompts is not None and self.context is not None:
            raise ConfigError("--context is the length of random prompts; give it or --prompts, not both")
        if self.prompts is None and self.raw:
            raise ConfigError("--raw needs --prompts")
        if self.accept is not None and self.acceptance is not None:
            raise ConfigError("--accept takes the place of the acceptance rule; give it or --acceptance, not both")
