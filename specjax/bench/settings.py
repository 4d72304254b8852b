"""What each mode can be asked for. Nothing here imports JAX, so bad arguments are refused at once."""

import dataclasses
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from specjax.engine.params.drafter_config import DrafterConfig
from specjax.engine.params.limits import MAX_NUM_SEQS
from specjax.engine.params.sampling import SamplingParams
from specjax.errors import ConfigError

_LORA_RANK = 16
STARTED_COMMANDS = ("generate", "serve")


class _Saved:
    def as_json(self) -> dict[str, Any]:
        values = {name: list(value) if isinstance(value, Mapping) else value for name, value in vars(self).items()}
        return json.loads(json.dumps(values, default=str))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings(_Saved):
    model: str
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    peers: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class KernelSettings(Settings):
    backends: Sequence[str] = ("auto",)
    batches: Sequence[int] = (1, 32)
    contexts: Sequence[int] = (1024, 8192)
    nodes: Sequence[int] = (1, 32)

    def __post_init__(self) -> None:
        _check_batches(self.batches)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingSettings(Settings):
    drafters: Mapping[str, DrafterConfig] = dataclasses.field(default_factory=dict)
    quantization: str | None = None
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
        if self.tree_sizes and "auto" in self.drafters:
            raise ConfigError("The drafter auto takes no settings; name a drafter to use --tree-size")
        for name, config in self.drafters.items():
            if self.tree_sizes and config.tree_size is not None:
                raise ConfigError(f"The drafter {name} sets tree_size, and so does --tree-size; leave one out")
        if self.peers and (self.quantization or self.kv_cache_dtype != "auto"):
            raise ConfigError("--peers are timed unquantized, so compare them with a run that is too")
        if self.peer_python is not None and not self.has_peers:
            raise ConfigError("--peer-python needs --peers")

    @property
    def has_peers(self) -> bool:
        return self.peers


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoundsSettings(DecodingSettings):
    backends: Sequence[str] = ("auto",)
    batches: Sequence[int] = (1,)
    contexts: Sequence[int] = (1024,)
    texts: Sequence[Path] = ()
    controls: bool = False
    grammar: bool = False
    first_token: bool = True
    gpu_weights_percent: float = 1
    profile: Path | None = None
    gpt_fast: Path | None = None
    max_loras: int = 0
    max_lora_rank: int = _LORA_RANK

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_batches(self.batches)
        if self.gpu_weights_percent != 1 and self.has_peers:
            raise ConfigError("The peers keep all weights on the device, so compare them with a run that does")
        if self.max_lora_rank != _LORA_RANK and not self.max_loras:
            raise ConfigError("--max-lora-rank needs --max-loras")
        if self.gpt_fast is None:
            return
        if not all((self.gpt_fast / name).is_file() for name in ("generate.py", "model.py")):
            raise ConfigError(f"{self.gpt_fast} is not a checkout of gpt-fast, which has generate.py and model.py")
        if self.quantization not in (None, "int8", "int4") or self.kv_cache_dtype != "auto":
            raise ConfigError("gpt-fast quantizes only weights, to int8 or int4, so compare it with a run that does")

    @property
    def has_peers(self) -> bool:
        return self.peers or self.gpt_fast is not None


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
        _check_prompts(self.prompts, self.context, self.raw)
        if self.accept is not None and self.acceptance is not None:
            raise ConfigError("--accept takes the place of the acceptance rule; give it or --acceptance, not both")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoadSettings(_Saved):
    url: str
    model: str | None = None
    concurrencies: Sequence[int] = ()
    rates: Sequence[float] = ()
    requests: int | None = None
    prompts: Path | None = None
    raw: bool = False
    context: int | None = None
    max_tokens: int = 256
    temperature: float = 0.0
    seed: int = 0
    reuse_prefixes: bool = False

    def __post_init__(self) -> None:
        SamplingParams(temperature=self.temperature, seed=self.seed, max_tokens=self.max_tokens)
        if not self.url.startswith(("http://", "https://")):
            raise ConfigError(f"The server's URL must start with http:// or https://, and {self.url!r} does not")
        if bool(self.concurrencies) == bool(self.rates):
            raise ConfigError("Give --concurrency or --rate, and not both")
        if not all(0 < rate < math.inf for rate in self.rates):
            raise ConfigError("--rate takes numbers above 0")
        if self.requests is not None and self.requests < max(self.concurrencies, default=1):
            raise ConfigError("--requests must be at least 1, and at least --concurrency")
        _check_prompts(self.prompts, self.context, self.raw)


@dataclasses.dataclass(frozen=True, kw_only=True)
class StartupSettings(_Saved):
    model: str
    drafter: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None
    commands: Sequence[str] = STARTED_COMMANDS
    concurrencies: Sequence[int] = ()
    context: int = 1024
    max_tokens: int = 256

    def __post_init__(self) -> None:
        SamplingParams(max_tokens=self.max_tokens)
        DrafterConfig.parse(self.drafter)
        if unknown := [name for name in self.commands if name not in STARTED_COMMANDS]:
            raise ConfigError(f"--command takes generate and serve, not {unknown[0]!r}")
        if self.concurrencies and "serve" not in self.commands:
            raise ConfigError("--concurrency loads the server, so --command must have serve")
        if (self.context, self.max_tokens) != (type(self).context, type(self).max_tokens) and not self.concurrencies:
            raise ConfigError("--context and --max-tokens describe the server's load, and need --concurrency")


def _check_batches(batches: Sequence[int]) -> None:
    if max(batches) > MAX_NUM_SEQS:
        raise ConfigError(f"--batch must be at most {MAX_NUM_SEQS}, not {max(batches)}")


def _check_prompts(prompts: Path | None, context: int | None, raw: bool) -> None:
    if prompts is not None and context is not None:
        raise ConfigError("--context is the length of random prompts; give it or --prompts, not both")
    if prompts is None and raw:
        raise ConfigError("--raw needs --prompts")
