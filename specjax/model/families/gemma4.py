"""Gemma 4, without its vision and audio towers. Layers that see everything have larger heads than those with a window.

The large models take those layers' values from their keys, and one has experts beside each MLP. The small ones have an
embedding for each layer, and their later layers read the keys and values of earlier ones.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.cache.spec import Cache, CacheSpec, SharedSpec
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError, ConfigError
from specjax.kernels.activations import activate
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import settled, stored
from specjax.kernels.norm import Norm
from specjax.model.config import ModelConfig
from specjax.model.layers.block import Hidden, Layer
from specjax.model.layers.experts import Experts, Gated, MixtureOfExperts, feed_forward
from specjax.model.layers.linear import Embedding, Linear, Part
from specjax.model.layers.mlp import MLP
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.rope import RopeConfig, Rotation
from specjax.model.layers.router import ExpertSizes, Routing, SoftmaxRouter
from specjax.model.loading.common_settings import FULL, SLIDING, common_fields, windows_by_layer
from specjax.model.loading.rope_config import rope_from_json
from specjax.model.presets import sizes
from specjax.model.transformer import Transformer
from specjax.model.weight_map import STANDARD_WEIGHTS, USUAL_ROOT, Root, WeightMap
from specjax.paged_attention.heads import Heads
from specjax.pytree import rebuilt

_NAMES = {
    **STANDARD_WEIGHTS.block,
    "attention.qk": ("self_attn.q_proj", "self_attn.k_proj"),
    "attention.q": ("self_attn.q_proj",),
    "after_attention": ("post_attention_layernorm",),
    "mlp.norm": ("pre_feedforward_layernorm",),
    "after_mlp": ("post_feedforward_layernorm",),
    "scalar": ("layer_scalar",),
    "mixture.norm": ("pre_feedforward_layernorm_2",),
    "mixture.router_norm.weight": ("router.scale",),
    "mixture.router.linear": ("router.proj",),
    "mixture.router.expert_scales": ("router.per_expert_scale",),
    "mixture.experts.up.weight": ("experts.gate_up_proj",),
    "mixture.experts.down.weight": ("experts.down_proj",),
    "mixture.after_dense": ("post_feedforward_layernorm_1",),
    "mixture.after_experts": ("post_feedforward_layernorm_2",),
    "embedding_gate.gate": ("per_layer_input_gate",),
    "embedding_gate.out": ("per_layer_projection",),
    "embedding_gate.norm": ("post_per_layer_input_norm",),
}
_EACH_EXPERT = {
    "mixture.experts.up": ("experts.*.gate_proj", "experts.*.up_proj"),
    "mixture.experts.down": ("experts.*.down_proj",),
}
_LAYER_EMBEDDINGS = {
    "table": "embed_tokens_per_layer",
    "projection": "per_layer_model_projection",
    "norm": "per_layer_projection_norm",
}
_TOWERS = ("vision_tower", "vision_embedder", "embed_vision", "audio_tower", "embed_audio")

_PUBLISHED = {"model_type": "gemma4_text", "final_logit_softcapping": 30.0}
_LARGE = _PUBLISHED | {
    "max_position_embeddings": 262_144,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "attention_k_eq_v": True,
}
_E2B = {"num_kv_shared_layers": 20, "use_double_wide_mlp": True, "layer_types": ([SLIDING] * 4 + [FULL]) * 7}
_A4B = {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}


class KeyHeads(NamedTuple):
    number: int
    size: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma4Config(ModelConfig):
    """`head_dim` and `num_kv_heads` are those of the local layers, and `rope` is that of the others."""

    attention_bias: bool
    local_rope: RopeConfig
    local_layers: tuple[bool, ...]  # as trained, whatever windows a user gives the layers
    global_heads: KeyHeads
    keys_are_values: bool  # in the global layers, before their norm and RoPE
    sources: tuple[int | None, ...]  # for each layer, the one whose keys and values it reads, unless it has its own
    wide_readers: bool  # whether such layers have an MLP of twice the size
    experts: ExpertSizes | None
    layer_embedding_size: int  # 0 if there are none
    layer_vocab_size: int
    pad_token_id: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.num_heads % self.global_heads.number:
            raise ConfigError(f"{self.num_heads} query heads do not divide among {self.global_heads.number} key heads")
        if self.global_heads.size % 2:
            raise ConfigError(f"global_head_dim must be even, not {self.global_heads.size}")
        for layer, (window, source) in enumerate(zip(self.windows, self.sources, strict=False)):
            if source is not None and window != self.windows[source]:
                raise ConfigError(f"Layer {layer} reads the keys of layer {source}, and must have its sliding window")

    def rope_of(self, layer: int) -> RopeConfig:
        return self.local_rope if self.local_layers[layer] else self.rope

    def heads_of(self, layer: int) -> KeyHeads:
        return KeyHeads(self.num_kv_heads, self.head_dim) if self.local_layers[layer] else self.global_heads


class Gemma4Attention(nnx.Module):
    """It has one of three projections, each named for what it makes. Scores are not scaled."""

    def __init__(self, config: Gemma4Config, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        kv_heads, self.head_dim = config.heads_of(index)
        queries = Part("query heads", config.num_heads, self.head_dim)
        keys = Part("key heads", kv_heads, self.head_dim, shareable=True)
        bias = config.attention_bias

        def projection(*parts: Part) -> Linear:
            return Linear(config.hidden_size, parts, dtype, rngs, split="column", bias=bias)

        has_keys = config.sources[index] is None
        has_values = has_keys and (config.local_layers[index] or not config.keys_are_values)
        self.qkv = projection(queries, keys, keys) if has_values else None
        self.qk = projection(queries, keys) if has_keys and not has_values else None
        self.q = None if has_keys else projection(queries)
        self.out = Linear(queries.size, config.hidden_size, dtype, rngs, split="row", bias=bias)
        self.q_norm = config.create_norm(dtype, self.head_dim)
        self.k_norm = config.create_norm(dtype, self.head_dim) if has_keys else None

    @property
    def projection(self) -> Linear:
        return next(linear for linear in (self.qkv, self.qk, self.q) if linear is not None)

    @property
    def kv_heads(self) -> int:
        """On this device."""
        return 0 if self.k_norm is None else self.projection.spec.parts[1].count

    def __call__[C: Cache](
        self, x: Hidden, rotation: Rotation, cache: C, layer: int, *, norm: RMSNorm
    ) -> tuple[Hidden, C]:
        projected = self.projection(x, cache.backend, norm=norm).reshape(*x.shape[:-1], -1, self.head_dim)
        count = self.projection.spec.parts[0].count
        parts = [self.q_norm(projected[:, :, :count])]
        if self.k_norm is not None:
            unscaled = Norm(jnp.ones(self.head_dim, x.dtype), self.k_norm.eps)
            parts.append(self.k_norm(projected[:, :, count : count + self.kv_heads]))
            parts.append(unscaled(projected[:, :, -self.kv_heads :]))
        heads = Heads.of(jnp.concatenate(parts, axis=2), rotation.cos, rotation.sin, self.kv_heads, 1.0)
        mixed, cache = cache.attend(layer, heads)
        return self.out(mixed.reshape(*x.shape[:-1], -1), cache.backend), cache


class ScaledRouter(SoftmaxRouter):
    """Each expert's weight has a learned factor."""

    def __init__(self, inputs: int, sizes: ExpertSizes, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(inputs, sizes, dtype, rngs, logit_scale=inputs**-0.5)
        self.expert_scales = nnx.Param(jnp.ones(sizes.count, dtype))

    def __call__(
        self, x: Hidden, norm: RMSNorm, backend: Backend, live: Bool[Array, "B Q"] | None = None
    ) -> tuple[Hidden, Routing]:
        normed, (experts, weights) = super().__call__(x, norm, backend, live)
        return normed, Routing(experts, settled(weights * self.expert_scales[...].at[experts].get(mode="clip")))


class Gemma4Mixture(MixtureOfExperts):
    """Its router has a norm of its own. It also holds the norm that the dense MLP gets only beside experts."""

    def __init__(self, config: Gemma4Config, sizes: ExpertSizes, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        router = ScaledRouter(config.hidden_size, sizes, dtype, rngs)
        experts = Experts(config.hidden_size, sizes, Gated(config.activation), dtype, rngs)
        super().__init__(config.create_norm(dtype), router, experts)
        self.router_norm = config.create_norm(dtype)
        self.after_experts = config.create_norm(dtype)
        self.after_dense = config.create_norm(dtype)

    def __call__(
        self, x: Hidden, backend: Backend, *, residual: Hidden | None = None, live: Bool[Array, "B Q"] | None = None
    ) -> Hidden:
        _, routing = self.router(x, self.router_norm, backend, live)
        update = self.after_experts(self.experts(self.norm(x), routing, backend))
        return update if residual is None else stored(residual + update)


class EmbeddingGate(nnx.Module):
    """How a layer takes in its own embedding of each token."""

    def __init__(self, config: Gemma4Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.activation = config.activation
        self.gate = Linear(config.hidden_size, config.layer_embedding_size, dtype, rngs, split="replicated")
        self.out = Linear(config.layer_embedding_size, config.hidden_size, dtype, rngs, split="replicated")
        self.norm = config.create_norm(dtype)

    def __call__(self, x: Hidden, embedded: Float[Array, "B Q P"], backend: Backend) -> Hidden:
        gate = activate(self.activation, stored(self.gate(x, backend)).astype(jnp.float32))
        return self.norm(self.out(stored((gate * embedded).astype(x.dtype)), backend))


class Gemma4Layer(Layer):
    def __init__(self, config: Gemma4Config, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.source = config.sources[index]
        channels = config.intermediate_size * (2 if config.wide_readers and self.source is not None else 1)
        self.norm = config.create_norm(dtype)
        self.attention = Gemma4Attention(config, index, dtype, rngs)
        self.after_attention = config.create_norm(dtype)
        self.mlp = MLP(dataclasses.replace(config, intermediate_size=channels), dtype, rngs)
        self.mixture = None if config.experts is None else Gemma4Mixture(config, config.experts, dtype, rngs)
        self.after_mlp = config.create_norm(dtype)
        self.embedding_gate = EmbeddingGate(config, dtype, rngs) if config.layer_embedding_size else None
        self.scalar = nnx.Param(jnp.ones(1, dtype))
        self.embedded: Float[Array, "B Q P"] | None = None  # set by `Gemma4.for_tokens`

    def cache_spec(self, dtype: DTypeLike) -> CacheSpec | SharedSpec:
        if self.source is not None:
            return SharedSpec(self.source)
        return CacheSpec(self.attention.kv_heads, self.attention.head_dim, np.dtype(dtype))

    def __call__[C: Cache](self, x: Hidden, rotation: Rotation, cache: C, layer: int) -> tuple[Hidden, C]:
        with jax.named_scope("attention"):
            update, cache = self.attention(x, rotation, cache, layer, norm=self.norm)
            x = stored(x + self.after_attention(update))
        with jax.named_scope("mlp"):
            update = self.mlp(x, cache.backend)
            if self.mixture is not None:
                update = feed_forward(self.mixture, x, cache, residual=self.mixture.after_dense(update))
            x = stored(x + self.after_mlp(update))
            if self.embedding_gate is not None:
                assert self.embedded is not None
                x = stored(x + self.embedding_gate(x, self.embedded, cache.backend))
            return stored(x * self.scalar[...]), cache


class LayerEmbeddings(nnx.Module):
    """A token's embedding for each layer: its row of a table, and a projection of its main embedding."""

    def __init__(self, config: Gemma4Config, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.size = config.layer_embedding_size
        self.table = Embedding(config.num_layers * self.size, config.layer_vocab_size, dtype, rngs)
        self.projection = Linear(config.hidden_size, config.num_layers * self.size, dtype, rngs, split="replicated")
        self.norm = config.create_norm(dtype, self.size)

    def __call__(self, tokens: Int[Array, "B Q"], embedded: Hidden, backend: Backend) -> Float[Array, "B Q layers P"]:
        shape = (*tokens.shape, -1, self.size)
        rows = self.table.lookup(tokens, self.size**0.5).reshape(shape)
        projected = stored(self.projection(stored(embedded), backend)).reshape(shape)
        return stored(stored(rows + self.norm(projected * embedded.shape[-1] ** -0.5)) * 0.5**0.5)


class _Weights(WeightMap):
    def names(
        self, num_layers: int, root: Root = USUAL_ROOT, tensors: Collection[str] = ()
    ) -> dict[str, tuple[str, ...]]:
        names = super().names(num_layers, root, tensors)
        for module, source in _LAYER_EMBEDDINGS.items():
            names[f"layer_embeddings.{module}.weight"] = (f"{root.model}.{source}.weight",)
        return names

    def without_keys(self, layers: Collection[int]) -> WeightMap:
        """The published checkpoints have weights for keys and values even in the layers that make none."""
        unused = (
            f"{root.model}.layers.{layer}.self_attn.{module}."
            for root in self.roots
            for layer in layers
            for module in ("k_proj", "v_proj", "k_norm")
        )
        return dataclasses.replace(self, ignored=(*self.ignored, *unused))


_WEIGHTS = _Weights(
    _NAMES,
    roots=(USUAL_ROOT, Root("model.language_model", "lm_head")),
    ignored=tuple(f"model.{tower}." for tower in _TOWERS),
    spellings=(_EACH_EXPERT,),
)


class Gemma4(Transformer):
    architectures = (
        *("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration"),
        *("Gemma4UnifiedForCausalLM", "Gemma4UnifiedForConditionalGeneration"),
    )
    weight_map: WeightMap = _WEIGHTS
    presets: ClassVar[Mapping[str, Json]] = {
        "gemma-4-e2b": _PUBLISHED | sizes(35, 1536, 6144, 8, 1) | _E2B,
        "gemma-4-e4b": _PUBLISHED | sizes(42, 2560, 10_240, 8, 2) | {"num_kv_shared_layers": 18},
        "gemma-4-12b": _LARGE | sizes(48, 3840, 15_360, 16, 8) | {"num_global_key_value_heads": 1},
        "gemma-4-26b-a4b": _LARGE | sizes(30, 2816, 2112, 16, 8) | {"num_global_key_value_heads": 2} | _A4B,
        "gemma-4-31b": _LARGE | sizes(60, 5376, 21_504, 32, 16) | {"num_global_key_value_heads": 4},
    }
    config: Gemma4Config

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        if raw["model_type"].endswith("_text"):
            return raw
        text = setting(raw, "text_config", dict)
        tied = setting(raw, "tie_word_embeddings", bool, setting(text, "tie_word_embeddings", bool, True))
        return text | {"model_type": f"{raw['model_type']}_text", "tie_word_embeddings": tied}

    @classmethod
    def read_config(cls, settings: Json) -> Gemma4Config:
        if settings.get("use_bidirectional_attention") not in (None, "vision"):  # which leaves text causal
            raise CheckpointError("use_bidirectional_attention in config.json is supported only as 'vision'")
        ropes = settings["rope_parameters"]
        fields = common_fields(
            {**settings, "rope_parameters": ropes[FULL], "hidden_act": settings["hidden_activation"]}
        )
        windows = windows_by_layer(settings)
        local_layers = tuple(kind == SLIDING for kind in settings["layer_types"])
        expert_keys = ("num_experts", "top_k_experts", "moe_intermediate_size")
        has_experts = setting(settings, "enable_moe_block", bool, False)
        return Gemma4Config(
            **fields,
            **_layer_embedding_fields(settings),
            windows=windows,
            embedding_scale=fields["hidden_size"] ** 0.5,
            logit_cap=setting(settings, "final_logit_softcapping", float, 0.0) or None,
            attention_bias=setting(settings, "attention_bias", bool, False),
            local_rope=rope_from_json({"rope_parameters": ropes[SLIDING]}, fields["max_positions"]),
            local_layers=local_layers,
            global_heads=_global_heads(settings, local_layers, KeyHeads(fields["num_kv_heads"], fields["head_dim"])),
            keys_are_values=setting(settings, "attention_k_eq_v", bool, False),
            sources=_sources(local_layers, _count(settings, "num_kv_shared_layers")),
            wide_readers=setting(settings, "use_double_wide_mlp", bool, False),
            experts=ExpertSizes(*(setting(settings, key, int) for key in expert_keys)) if has_experts else None,
        )

    @classmethod
    def create_block(cls, config: Gemma4Config, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Gemma4Layer:
        return Gemma4Layer(config, index, dtype, rngs)

    def __init__(self, config: Gemma4Config, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype=dtype, rngs=rngs)
        self.layer_embeddings = LayerEmbeddings(config, dtype, rngs) if config.layer_embedding_size else None

    @classmethod
    def weights_of(cls, config: Gemma4Config) -> WeightMap:
        return _WEIGHTS.without_keys([layer for layer, source in enumerate(config.sources) if source is not None])

    def for_tokens(self, tokens: Int[Array, "B Q"], embedded: Hidden, backend: Backend) -> Self:
        if self.layer_embeddings is None:
            return self
        # A prompt's vector has no row, and takes the padding token's, as an image's features do in transformers.
        tokens = jnp.where(tokens < self.config.vocab_size, tokens, self.config.pad_token_id)
        by_layer = jnp.unstack(self.layer_embeddings(tokens, embedded, backend), axis=2)
        model = rebuilt(self)
        for layer, own in zip(model.layers, by_layer, strict=True):
            assert isinstance(layer, Gemma4Layer)
            layer.embedded = nnx.data(own)
        return model


def _count(settings: Json, key: str) -> int:
    """A setting that 0 switches off."""
    return setting(settings, key, int) if settings.get(key) else 0


def _layer_embedding_fields(settings: Json) -> dict[str, Any]:
    size = _count(settings, "hidden_size_per_layer_input")
    rows = _count(settings, "vocab_size_per_layer_input")
    padding = _count(settings, "pad_token_id") if size else 0
    if size and rows < max(settings["vocab_size"], padding + 1):
        raise CheckpointError(f"vocab_size_per_layer_input ({rows}) in config.json leaves some tokens without a row")
    return {"layer_embedding_size": size, "layer_vocab_size": rows, "pad_token_id": padding}


def _global_heads(settings: Json, local_layers: tuple[bool, ...], usual: KeyHeads) -> KeyHeads:
    """The first releases of transformers have a key for each size, and later ones list the layers that differ."""
    if settings.get("per_layer_config") is None:
        own_count = setting(settings, "num_global_key_value_heads", int, usual.number)
        count = own_count if settings["attention_k_eq_v"] else usual.number
        return KeyHeads(count, setting(settings, "global_head_dim", int, 512))
    listed = {str(key).lstrip("0") or "0": own for key, own in setting(settings, "per_layer_config", dict).items()}
    heads = []
    for layer in range(len(local_layers)):
        own = setting(listed, str(layer), dict, {})
        if others := own.keys() - {"num_key_value_heads", "head_dim"}:
            raise CheckpointError(f"{min(others):.40} in per_layer_config of config.json is not supported")
        count = setting(own, "num_key_value_heads", int, usual.number)
        heads.append(KeyHeads(count, setting(own, "head_dim", int, usual.size)))
    if heads != [usual if is_local else heads[-1] for is_local in local_layers]:
        raise CheckpointError(f"per_layer_config in config.json may change only the {FULL} layers, and those alike")
    return heads[-1]


def _sources(local_layers: tuple[bool, ...], readers: int) -> tuple[int | None, ...]:
    """Each of the last `readers` layers reads the last layer of its kind before them."""
    first = max(len(local_layers) - readers, 0)
    last_of_kind = {is_local: layer for layer, is_local in enumerate(local_layers[:first])}
    if set(local_layers) != last_of_kind.keys():
        raise CheckpointError(f"num_kv_shared_layers ({readers}) in config.json leaves a kind of layer with no keys")
    return (None,) * first + tuple(last_of_kind[is_local] for is_local in local_layers[first:])
