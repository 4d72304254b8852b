"""Nemotron-H and Nemotron 3. A layer is one of Mamba-2, attention with no RoPE, an MLP, or a mixture of experts."""

import dataclasses
from collections.abc import Mapping
from typing import ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.cache.spec import Cache, CacheSpec
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import stored
from specjax.model.families.mamba2 import MAMBA_NAMES, MAMBA_ROOT, MambaConfig, step_limits
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Hidden, Layer, RecurrentBlock
from specjax.model.layers.experts import Experts, ReluSquared, live_tokens
from specjax.model.layers.linear import Linear, Part
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.recurrent import RecurrentSizes
from specjax.model.layers.rope import RopeConfig, Rotation
from specjax.model.layers.router import ExpertSizes, SigmoidRouter
from specjax.model.loading.common_settings import common_fields
from specjax.model.mtp_plan import PREFIX, MtpPlan
from specjax.model.transformer import Transformer
from specjax.model.weight_map import WeightMap

# From each name that transformers has had for a kind of layer to its letter in `hybrid_override_pattern`.
_LETTERS = {"mamba": "M", "linear_attention": "M", "attention": "*", "full_attention": "*", "mlp": "-", "moe": "E"}
_NAMES = MAMBA_NAMES | {
    "attention.qkv": ("mixer.q_proj", "mixer.k_proj", "mixer.v_proj"),
    "attention.out": ("mixer.o_proj",),
    "mlp.up": ("mixer.up_proj",),
    "mlp.down": ("mixer.down_proj",),
    "router.linear": ("mixer.gate",),
    "router.correction": ("mixer.gate.e_score_correction_bias",),
    "experts.up": ("mixer.experts.*.up_proj",),
    "experts.down": ("mixer.experts.*.down_proj",),
    "shared.up": ("mixer.shared_experts.up_proj",),
    "shared.down": ("mixer.shared_experts.down_proj",),
    "into_latent": ("mixer.fc1_latent_proj",),
    "from_latent": ("mixer.fc2_latent_proj",),
}
_FUSED = {"experts.up.weight": ("mixer.experts.up_proj",), "experts.down.weight": ("mixer.experts.down_proj",)}
_8B = {
    "hidden_size": 4096,
    "max_position_embeddings": 8192,
    "hybrid_override_pattern": "M-M-M-M*-" + "M-M-M-M-M*-" * 3 + "M-M-M-M-M-",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class NemotronHConfig(MambaConfig):
    pattern: str
    mlp_bias: bool
    experts: ExpertSizes
    shared_width: int
    latent_width: int | None  # of what the routed experts take and give, if that is not the hidden size
    normalize_routing: bool
    routing_scale: float


class UngatedMLP(nnx.Module):
    def __init__(self, config: NemotronHConfig, channels: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        self.up = Linear(width, [Part("MLP channels", channels)], dtype, rngs, split="column", bias=config.mlp_bias)
        self.down = Linear(channels, width, dtype, rngs, split="row", bias=config.mlp_bias)

    def __call__(self, x: Hidden, norm: RMSNorm, backend: Backend) -> Hidden:
        """With the residual."""
        inner = ReluSquared()(self.up(x, backend, norm=norm).astype(jnp.float32))
        return self.down(stored(inner.astype(x.dtype)), backend, residual=x)


class AttentionLayer(Layer):
    def __init__(self, config: NemotronHConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = config.create_norm(dtype)
        self.attention = Attention(config, dtype, rngs)

    def cache_spec(self, dtype: DTypeLike) -> CacheSpec:
        return self.attention.cache_spec(dtype)

    @jax.named_scope("attention")
    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        return self.attention(x, rotation, cache, layer, norm=self.norm, residual=x)


class MlpLayer(Layer):
    def __init__(self, config: NemotronHConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = config.create_norm(dtype)
        self.mlp = UngatedMLP(config, config.intermediate_size, dtype, rngs)

    @jax.named_scope("mlp")
    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        return self.mlp(x, self.norm, cache.backend), cache


class ExpertsLayer(Layer):
    def __init__(self, config: NemotronHConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        width = config.hidden_size
        latent = config.latent_width

        def projection(inputs: int, outputs: int) -> Linear:
            return Linear(inputs, outputs, dtype, rngs, split="replicated", bias=config.mlp_bias)

        self.norm = config.create_norm(dtype)
        self.router = SigmoidRouter(
            width, config.experts, dtype, rngs, normalize=config.normalize_routing, scale=config.routing_scale
        )
        self.experts = Experts(latent or width, config.experts, ReluSquared(), dtype, rngs)
        self.shared = UngatedMLP(config, config.shared_width, dtype, rngs)
        self.into_latent = None if latent is None else projection(width, latent)
        self.from_latent = None if latent is None else projection(latent, width)

    @jax.named_scope("mlp")
    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        backend = cache.backend
        normed, routing = self.router(x, self.norm, backend, live_tokens(x, cache))
        base = self.shared(x, self.norm, backend)
        if self.into_latent is None or self.from_latent is None:
            return self.experts(normed, routing, backend, residual=base), cache
        routed = self.experts(self.into_latent(normed, backend), routing, backend)
        return self.from_latent(routed, backend, residual=base), cache


def _pattern(raw: Json) -> str:
    kinds = raw.get("layers_block_type") or raw.get("layer_types") or raw.get("hybrid_override_pattern")
    letters = [_LETTERS.get(str(kind), kind) for kind in kinds] if isinstance(kinds, list | str) else [None]
    if not letters or any(letter not in ("M", "*", "-", "E") for letter in letters):
        raise CheckpointError(
            f"hybrid_override_pattern in config.json must be made of M, *, - and E, not {kinds!r:.80}"
        )
    return "".join(map(str, letters))


class NemotronH(Transformer):
    architectures = ("NemotronHForCausalLM",)
    weight_map = WeightMap(
        _NAMES, roots=(MAMBA_ROOT, MAMBA_ROOT._replace(model="model")), ignored=(PREFIX,), spellings=(_FUSED,)
    )
    presets: ClassVar[Mapping[str, Json]] = {"nemotron-h-8b": _8B}

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        head_dim = raw.get("head_dim") or raw.get("attention_head_dim")
        return {**raw, "num_hidden_layers": len(_pattern(raw)), "head_dim": head_dim}

    @classmethod
    def read_config(cls, settings: Json) -> NemotronHConfig:
        fixed = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "n_shared_experts": 1}
        fixed |= {"attention_bias": False, "residual_in_fp32": False, "topk_group": settings["n_group"]}
        for key, value in (fixed | {"sliding_window": None}).items():
            if settings[key] != value:
                raise CheckpointError(f"{key} in config.json is supported only as {value!r}, not {settings[key]!r:.40}")
        keys = ("mamba_num_heads", "n_groups", "ssm_state_size", "mamba_head_dim", "conv_kernel")
        experts = ("n_routed_experts", "num_experts_per_tok", "moe_intermediate_size")
        fields = common_fields(settings, partial_rope=True)
        fields |= {"norm_eps": setting(settings, "layer_norm_epsilon", float), "rope": RopeConfig(fraction=0)}
        return NemotronHConfig(
            **fields,
            recurrent=RecurrentSizes(*(setting(settings, key, int) for key in keys)),
            mixer_bias=setting(settings, "use_bias", bool),
            convolution_bias=setting(settings, "use_conv_bias", bool),
            step_limits=step_limits(settings),
            wide_residual=False,
            pattern=_pattern(settings),
            mlp_bias=setting(settings, "mlp_bias", bool),
            experts=ExpertSizes(*(setting(settings, key, int) for key in experts)),
            shared_width=setting(settings, "moe_shared_expert_intermediate_size", int),
            latent_width=setting(settings, "moe_latent_size", int, 0) or None,
            normalize_routing=setting(settings, "norm_topk_prob", bool),
            routing_scale=setting(settings, "routed_scaling_factor", float),
        )

    @classmethod
    def create_block(cls, config: NemotronHConfig, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Layer:
        match config.pattern[index]:
            case "M":
                return RecurrentBlock(config.create_norm(dtype), config.create_mixer(dtype, rngs))
            case "*":
                return AttentionLayer(config, dtype, rngs)
            case "-":
                return MlpLayer(config, dtype, rngs)
        return ExpertsLayer(config, dtype, rngs)

    @classmethod
    def mtp_plan(cls, config: NemotronHConfig) -> MtpPlan:
        """Attention and then experts, which is transformers' default. Another pattern's tensors would not fit."""
        layers = dataclasses.replace(config, num_layers=2, pattern="*E", windows=(), sinks=0)
        return MtpPlan(layers, "layers.0.enorm", "layers.0.hnorm", "layers.0.eh_proj", "layers.1.final_layernorm")
