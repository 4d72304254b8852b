"""The shape of a Llama-family model."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from specjax.errors import ConfigError
from specjax.model.layers.rope import RopeConfig
from specjax.paged_attention.windows import widest

_KV_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LlamaConfig:
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int = 2048
    norm_eps: float = 1e-6
    rope: RopeConfig = dataclasses.field(default_factory=RopeConfig)
    tie_embeddings: bool = False
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    eos_token_ids: tuple[int, ...] = ()
    windows: tuple[int | None, ...] = ()  # for each layer, how many of the latest tokens it sees; None is all
    sinks: int = 0  # the first tokens, which layers with a window see as well
    kv_dtype: str | None = None  # of its cache: "int8" or "float8_e4m3fn"; None is that of the weights

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type is int and field.name != "sinks" and (type(value) is not int or value < 1):
                raise ConfigError(f"{field.name} must be a positive integer, not {value!r}")
        if self.num_heads % self.num_kv_heads:
            raise ConfigError(f"{self.num_heads} query heads do not divide among {self.num_kv_heads} key heads")
        if self.head_dim % 2:
            raise ConfigError(f"head_dim must be even for rotary embeddings, not {self.head_dim}")
        self._check_windows()

    @property
    def horizon(self) -> int | None:
        """How far back any layer looks, sinks aside; None if one sees everything."""
        return widest(self.windows)

    def _check_windows(self) -> None:
        sizes = all(window is None or (type(window) is int and 0 < window < 2**31) for window in self.windows)
        if not sizes or len(self.windows) not in (0, self.num_layers):
            raise ConfigError(
                "A sliding window is a positive integer below 2**31, or None, for each of the "
                f"{self.num_layers} layers, not {self.windows!r:.80}"
            )
        if type(self.sinks) is not int or not 0 <= self.sinks < 2**31:
            raise ConfigError(f"The number of sink tokens must be an integer from 0 to 2**31 - 1, not {self.sinks!r}")
        if self.sinks and not any(self.windows):
            raise ConfigError("Sink tokens need a sliding window, and this model has none")


def cache_settings(
    config: LlamaConfig, kv_cache_dtype: str, sliding_window: int | Sequence[int | None] | None = None, sinks: int = 0
) -> dict[str, Any]:
    """The changes to a config that a user's settings ask for."""
    if kv_cache_dtype not in ("auto", *_KV_DTYPES):
        raise ConfigError(f"kv_cache_dtype must be auto, int8 or fp8, not {kv_cache_dtype!r}")
    changes: dict[str, Any] = {"kv_dtype": _KV_DTYPES.get(kv_cache_dtype, config.kv_dtype)}
    if sliding_window in ([], ()):
        raise ConfigError("sliding_window is empty; give a size or None for each layer")
    if sliding_window is not None:
        each = isinstance(sliding_window, list | tuple)
        changes["windows"] = tuple(sliding_window) if each else (sliding_window,) * config.num_layers  # type: ignore[arg-type]
    return changes | {"sinks": sinks or config.sinks}
