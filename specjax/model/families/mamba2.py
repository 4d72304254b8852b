"""Mamba-2 with no attention at all, as in Mamba-Codestral."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from specjax.cache.spec import Cache, ModelCache
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.invariant import stored
from specjax.model.config import ModelConfig
from specjax.model.layers.block import Hidden, RecurrentBlock
from specjax.model.layers.recurrent import Mamba2Mixer, RecurrentSizes
from specjax.model.layers.rope import Rotation
from specjax.model.transformer import Transformer
from specjax.model.weight_map import Root, WeightMap

MAMBA_ROOT = Root("backbone", "lm_head", embedding="embeddings", norm="norm_f")
MAMBA_NAMES = {
    "norm": ("norm",),
    "mixer.into": ("mixer.in_proj",),
    "mixer.convolution": ("mixer.conv1d",),
    "mixer.log_rates": ("mixer.A_log",),
    "mixer.step_bias": ("mixer.dt_bias",),
    "mixer.skip": ("mixer.D",),
    "mixer.norm": ("mixer.norm",),
    "mixer.out": ("mixer.out_proj",),
}
_CONTEXT = 131_072  # the model has no limit, but a row's tokens are kept in an array of this size


@dataclasses.dataclass(frozen=True, kw_only=True)
class MambaConfig(ModelConfig):
    recurrent: RecurrentSizes
    mixer_bias: bool
    convolution_bias: bool
    step_limits: tuple[float, float]
    wide_residual: bool  # whether the residual stream is float32 in any model

    def create_mixer(self, dtype: DTypeLike, rngs: nnx.Rngs) -> Mamba2Mixer:
        return Mamba2Mixer(
            self.hidden_size,
            self.recurrent,
            self.norm_eps,
            dtype,
            rngs,
            bias=self.mixer_bias,
            convolution_bias=self.convolution_bias,
            step_limits=self.step_limits,
        )


def step_limits(settings: Json) -> tuple[float, float]:
    match limits := settings["time_step_limit"]:
        case [int() | float() as low, int() | float() as high] if 0 <= low <= high:
            return float(low), float(high)
    raise CheckpointError(f"time_step_limit in config.json must be a lower and an upper limit, not {limits!r:.60}")


class WideResidualBlock(RecurrentBlock):
    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("recurrent"):
            update, cache = self.mixer(stored(x.astype(self.norm.weight.dtype)), cache, norm=self.norm)
            return x + update, cache


class Mamba2(Transformer):
    architectures = ("Mamba2ForCausalLM",)
    weight_map = WeightMap(MAMBA_NAMES, roots=(MAMBA_ROOT,))
    presets: ClassVar[Mapping[str, Json]] = {"mamba-codestral-7b": {"hidden_size": 4096, "num_hidden_layers": 64}}

    @classmethod
    def read_config(cls, settings: Json) -> MambaConfig:
        if settings["hidden_act"] != "silu" or settings.get("rms_norm") is False:
            raise CheckpointError("Mamba-2 is supported only with the hidden_act silu, and with rms_norm")
        keys = ("num_heads", "n_groups", "state_size", "head_dim", "conv_kernel")
        sizes = RecurrentSizes(*(setting(settings, key, int) for key in keys))
        width = setting(settings, "hidden_size", int)
        heads = max(width // sizes.value_dim, 1)  # only a drafter that is trained for it has attention
        return MambaConfig(
            model_type="mamba2",
            vocab_size=setting(settings, "vocab_size", int),
            hidden_size=width,
            intermediate_size=sizes.values.size,
            num_layers=setting(settings, "num_hidden_layers", int),
            num_heads=heads,
            num_kv_heads=heads,
            head_dim=sizes.value_dim,
            max_positions=setting(settings, "max_position_embeddings", int, _CONTEXT),
            norm_eps=setting(settings, "layer_norm_epsilon", float),
            tie_embeddings=setting(settings, "tie_word_embeddings", bool, False),
            recurrent=sizes,
            mixer_bias=setting(settings, "use_bias", bool),
            convolution_bias=setting(settings, "use_conv_bias", bool),
            step_limits=step_limits(settings),
            wide_residual=setting(settings, "residual_in_fp32", bool),
        )

    @classmethod
    def create_block(cls, config: MambaConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> RecurrentBlock:
        block = WideResidualBlock if config.wide_residual else RecurrentBlock
        return block(config.create_norm(dtype), config.create_mixer(dtype, rngs))

    def residual(self, embedded: Hidden) -> Hidden:
        assert isinstance(self.config, MambaConfig)
        return stored(embedded).astype(jnp.float32) if self.config.wide_residual else embedded

    def run_layers[C: ModelCache](
        self, x: Hidden, positions: Int[Array, "B Q"], cache: C, start: int = 0, stop: int | None = None
    ) -> tuple[list[Hidden], C]:
        states, cache = super().run_layers(self.residual(x), positions, cache, start, stop)
        return [stored(state.astype(x.dtype)) for state in states], cache
