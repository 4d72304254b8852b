"""What every family's configuration has. A family's own adds what only its blocks need."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jax.typing import DTypeLike

from specjax.errors import ConfigError
from specjax.kernels.activations import Activation
from specjax.model.infilling import Infilling
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.rope import LongRopeScaling, RopeConfig
from specjax.paged_attention.windows import widest

_KV_DTYPES = {"int8": "int8", "fp8": "float8_e4m3fn"}
_SIZES = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_layers"),
    *("num_heads", "num_kv_heads", "head_dim", "max_positions"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str  # its family's name in the registry
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    max_positions: int = 2048
    norm_eps: float = 1e-6
    zero_centered_norms: bool = False
    activation: Activation = "silu"
    rope: RopeConfig = dataclasses.field(default_factory=RopeConfig)
    tie_embeddings: bool = False
    embedding_scale: float = 1.0  # of tokens' rows, and not of the vectors that a prompt may have in their place
    logit_scale: float = 1.0
    logit_cap: float | None = None  # logits become `cap * tanh(logits / cap)`
    eos_token_ids: tuple[int, ...] = ()
    windows: tuple[int | None, ...] = ()  # for each layer, how many of the latest tokens it sees; None is all
    sinks: int = 0  # the first tokens, which layers with a window see as well
    kv_dtype: str | None = None  # of its cache: "int8" or "float8_e4m3fn"; None is that of the weights
    source: str | None = dataclasses.field(default=None, compare=False, repr=False)  # the JSON that it was read from

    def __post_init__(self) -> None:
        for name in _SIZES:
            value = getattr(self, name)
            if type(value) is not int or value < 1:
                raise ConfigError(f"{name} must be a positive integer, not {value!r}")
        if self.num_heads % self.num_kv_heads:
            raise ConfigError(f"{self.num_heads} query heads do not divide among {self.num_kv_heads} key heads")
        self._check_rope()
        self._check_windows()

    @property
    def has_distance_bias(self) -> bool:
        """Whether its attention is given one; see `Heads`."""
        return False

    @property
    def infilling(self) -> Infilling | None:
        """For a model whose prompt attends both ways."""
        return None

    def rope_of(self, layer: int) -> RopeConfig:
        return self.rope

    def create_norm(self, dtype: DTypeLike, width: int | None = None) -> RMSNorm:
        return RMSNorm(width or self.hidden_size, self.norm_eps, dtype, zero_centered=self.zero_centered_norms)

    @property
    def horizon(self) -> int | None:
        """How far back any layer looks, sinks aside; None if one sees everything."""
        return widest(self.windows)

    @property
    def longest_context(self) -> int:
        """`max_positions`, or more if `for_context` can give more."""
        scaling = self.rope.scaling
        return scaling.max_positions if isinstance(scaling, LongRopeScaling) else self.max_positions

    def for_context(self, length: int) -> dict[str, Any]:
        """The changes that rows of this length need. LongRoPE reaches further at a cost to short texts."""
        scaling = self.rope.scaling
        if not isinstance(scaling, LongRopeScaling) or length <= self.max_positions:
            return {}
        rope = dataclasses.replace(self.rope, scaling=dataclasses.replace(scaling, is_long=True))
        return {"rope": rope, "max_positions": scaling.max_positions}

    def _check_rope(self) -> None:
        rotating = self.rope.rotary_dim(self.head_dim)
        if rotating % 2:
            raise ConfigError(f"head_dim, or the part of it that rotates, must be even, not {rotating}")
        scaling = self.rope.scaling
        if isinstance(scaling, LongRopeScaling):
            counts = {len(scaling.short_factors), len(scaling.long_factors)}
            if counts != {rotating // 2}:
                raise ConfigError(f"short_factor and long_factor must each list {rotating // 2} numbers")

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
    config: ModelConfig, kv_cache_dtype: str, sliding_window: int | Sequence[int | None] | None = None, sinks: int = 0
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
