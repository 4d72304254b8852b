"""EAGLE's draft networks: a layer or two that continue from the target's own states.

Slot t pairs a state at t with the token at t + 1, and predicts the token at t + 2. The state is the target's, through
`project`, where the target has run, and the head's own output beyond that.
"""

import abc
import dataclasses
from typing import Literal

import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cache.spec import Cache
from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.kernels.matmul.chain import multiply_chain, no_counts
from specjax.model.config import ModelConfig
from specjax.model.families.llama import LlamaConfig, llama_attention, llama_block
from specjax.model.layers.attention import Attention
from specjax.model.layers.block import Hidden, chains_around
from specjax.model.layers.linear import Embedding, Linear, output_head
from specjax.model.layers.mlp import MLP
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.rope import Rotation
from specjax.model.presets import fill_random
from specjax.model.target import FINAL_STATE, Target
from specjax.paged_attention.pool import Pool

_DRAFT_VOCAB_SIZE = 32_000
_TRAINED_LENGTH = 2048


def standard_taps(target_layers: int) -> tuple[int, int, int]:
    """The low, middle and high states that EAGLE-3 reads unless it says otherwise."""
    return 2, target_layers // 2, target_layers - 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class EagleConfig:
    version: Literal[1, 3]  # EAGLE-2 is a way to draft with the network of EAGLE-1
    layers: LlamaConfig  # its `vocab_size` is the target's
    target_hidden_size: int
    target_layers: int | None = None  # if the checkpoint shows it
    taps: tuple[int, ...] | None = (FINAL_STATE,)  # None until the target is known, for the standard three
    open_taps: int = 3  # how many it reads, while `taps` is None
    own_embedding: bool = False
    draft_vocab_size: int | None = None  # None for a head that uses the target's output head
    windows: tuple[int | None, ...] = ()  # each layer's sliding window, if it was trained with any
    fc_bias: bool = False
    final_norm: bool = False
    norm_output: bool = False  # the next step, too, takes the state after the final norm
    first_norm: bool = False  # EAGLE-1 only: its first layer keeps the norm before attention

    # EAGLE-3 only.
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_before_residual: bool = False
    mask_token_id: int | None = None  # P-EAGLE's, which stands in for every draft, so that one pass gives all depths

    @property
    def tap_count(self) -> int:
        return self.open_taps if self.taps is None else len(self.taps)

    @property
    def trained_length(self) -> int:
        return self.layers.max_positions

    def check_fits(self, target: ModelConfig) -> None:
        for what, made_for, found in (
            ("a hidden size", self.target_hidden_size, target.hidden_size),
            ("a vocabulary size", self.layers.vocab_size, target.vocab_size),
            ("a layer count", self.target_layers or target.num_layers, target.num_layers),
        ):
            if made_for != found:
                raise DrafterError(
                    f"The EAGLE head was made for a target with {what} of {made_for}, and this one has {found}. "
                    "Use a head that was trained for this model."
                )
        if self.taps is None:
            if self.open_taps != 3:
                raise DrafterError(f"The EAGLE head reads {self.open_taps} layers, and does not say which. Set taps.")
            low, middle, high = standard_taps(target.num_layers)
            if not low < middle < high:
                raise DrafterError(
                    f"The standard taps of EAGLE-3 need 7 layers, and the target has {target.num_layers}. Set taps."
                )
        elif max(self.taps) > target.num_layers:
            raise DrafterError(
                f"The EAGLE head reads the state after {max(self.taps)} layers, "
                f"and the target has {target.num_layers}. Use a head that was trained for this model."
            )


class TokenOffsets(nnx.Variable):
    """Not a `Param`, so that no optimiser touches it."""


class EagleHead(nnx.Module, abc.ABC):
    """What the versions share. Calls take the target, whose embedding and output head stand in for missing ones."""

    def __init__(self, config: EagleConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        layers, drafted = config.layers, config.draft_vocab_size
        self.config = config
        self.embedding = Embedding(layers.hidden_size, layers.vocab_size, dtype, rngs) if config.own_embedding else None
        self.norm = RMSNorm(layers.hidden_size, layers.norm_eps, dtype) if config.final_norm else None
        self.head = output_head(layers.hidden_size, drafted, dtype, rngs) if drafted else None
        self.offsets = TokenOffsets(jnp.zeros(drafted, jnp.int32)) if drafted and drafted < layers.vocab_size else None
        self.later = nnx.List([llama_block(layers, dtype, rngs) for _ in range(1, layers.num_layers)])

    @property
    @abc.abstractmethod
    def dtype(self) -> jnp.dtype: ...

    @abc.abstractmethod
    def project(self, taps: Float[Array, "B Q taps target_H"], backend: Backend) -> Hidden:
        """The target's states, in the form of the head's own."""

    @abc.abstractmethod
    def _first_layer[C: Cache](
        self, states: Hidden, embedded: Hidden, rotation: Rotation, cache: C
    ) -> tuple[Hidden, C]: ...

    def __call__[C: Cache](
        self, target: Target, states: Hidden, tokens: Int[Array, "B Q"], positions: Int[Array, "B Q"], cache: C
    ) -> tuple[Hidden, C]:
        """One step: from states and the tokens that follow them, to the states at those tokens."""
        rotation = Rotation.at(positions, self.config.layers.rope, self.config.layers.head_dim)
        embedded = (target.embedding if self.embedding is None else self.embedding).lookup(tokens)
        states, cache = self._first_layer(states, embedded.astype(self.dtype), rotation, cache)
        for index, layer in enumerate(self.later, 1):
            states, cache = layer(states, rotation, cache, index)
        return self.norm(states) if self.norm is not None and self.config.norm_output else states, cache

    def logits(self, target: Target, states: Hidden, backend: Backend = "xla") -> Float[Array, "B Q D"]:
        """Over the draft vocabulary; see `token_ids`."""
        norm = None if self.config.norm_output else self.norm
        if self.head is None:
            return target.logits((states if norm is None else norm(states)).astype(target.dtype), backend)
        return self.head(states, backend, norm=norm, dtype=jnp.float32)

    def token_ids(self) -> Int[Array, " D"] | None:
        """The target's id for each logit, or None if the vocabulary is whole."""
        return None if self.offsets is None else jnp.arange(self.offsets.shape[0]) + self.offsets[...]

    def create_pool(self, num_pages: int, page_size: int) -> Pool:
        layers = self.config.layers
        kv_heads = next(each.kv_heads for _, each in nnx.iter_modules(self) if isinstance(each, Attention))
        return Pool.create(layers.num_layers, num_pages, kv_heads, page_size, layers.head_dim, self.dtype)


class Eagle1Head(EagleHead):
    """Every step mixes the token into the state with `fc`."""

    def __init__(self, config: EagleConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        width = config.layers.hidden_size
        self.fc = Linear(2 * width, width, dtype, rngs, split="replicated", bias=config.fc_bias)
        self.first = llama_block(config.layers, dtype, rngs, input_norm=config.first_norm)

    @property
    def dtype(self) -> jnp.dtype:
        return self.first.mlp.norm.weight.dtype

    def project(self, taps: Float[Array, "B Q 1 H"], backend: Backend) -> Hidden:
        return taps[:, :, 0].astype(self.dtype)

    def _first_layer[C: Cache](
        self, states: Hidden, embedded: Hidden, rotation: Rotation, cache: C
    ) -> tuple[Hidden, C]:
        return self.first(self.fc(jnp.concatenate([embedded, states], axis=-1), cache.backend), rotation, cache, 0)


class _WideBlock(nnx.Module):
    """The parts of a `Block` whose attention reads a token and a state side by side."""

    def __init__(self, config: LlamaConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.state_norm = RMSNorm(config.hidden_size, config.norm_eps, dtype)
        self.attention = llama_attention(config, dtype, rngs, inputs=2 * config.hidden_size)
        self.mlp = MLP(config, dtype, rngs, bias=config.mlp_bias)

    def normed(self, embedded: Hidden, states: Hidden) -> Float[Array, "B Q 2*H"]:
        """A draft needs no fixed order of sums, which would take a GPU several more kernels for each norm."""
        halves = []
        for norm, x in ((self.norm, embedded), (self.state_norm, states)):
            wide = x.astype(jnp.float32)
            halves.append(norm.weight[...] * wide * lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps))
        return jnp.concatenate(halves, axis=-1).astype(states.dtype)


class Eagle3Head(EagleHead):
    """`fc` fuses the target's states only, so a draft step never reads it."""

    def __init__(self, config: EagleConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, dtype, rngs)
        count, width, eps = config.tap_count, config.target_hidden_size, config.layers.norm_eps
        fuses = config.taps != (FINAL_STATE,)
        self.tap_norms = nnx.List([RMSNorm(width, eps, dtype) for _ in range(count if config.fc_norm else 0)])
        self.input_norm = RMSNorm(count * width, eps, dtype) if config.norm_before_fc else None
        self.fc = (
            Linear(count * width, config.layers.hidden_size, dtype, rngs, split="replicated", bias=config.fc_bias)
            if fuses
            else None
        )
        self.first = _WideBlock(config.layers, dtype, rngs)
        # P-EAGLE's stand-in for the target's states at a draft.
        self.mask_states = None if config.mask_token_id is None else nnx.Param(jnp.zeros(count * width, dtype))

    @property
    def dtype(self) -> jnp.dtype:
        return self.first.norm.weight.dtype

    def project(self, taps: Float[Array, "B Q taps target_H"], backend: Backend) -> Hidden:
        taps = taps.astype(self.dtype)
        if self.config.fc_norm:
            taps = jnp.stack([norm(taps[:, :, index]) for index, norm in enumerate(self.tap_norms)], axis=2)
        joined = taps.reshape(*taps.shape[:2], -1)
        return joined if self.fc is None else self.fc(joined, backend, norm=self.input_norm)

    def _first_layer[C: Cache](
        self, states: Hidden, embedded: Hidden, rotation: Rotation, cache: C
    ) -> tuple[Hidden, C]:
        both = self.first.normed(embedded, states)
        residual = both[..., states.shape[-1] :] if self.config.norm_before_residual else states
        chains = chains_around(None, self.first.attention, self.first.mlp) if cache.backend == "mosaic" else None
        if chains is None:
            states, cache = self.first.attention(both, rotation, cache, 0, norm=None, residual=residual)
            return self.first.mlp(states, cache.backend, residual=states), cache
        mixed, cache = self.first.attention.mix(self.first.attention.qkv(both, cache.backend), rotation, cache, 0)
        return multiply_chain(mixed, residual, chains[1], cache.backend, no_counts())[0][-1], cache


def trainable_layers(target: ModelConfig, num_kv_heads: int, max_positions: int) -> LlamaConfig:
    """The one layer of a head that is to be trained. It is a plain Llama's, whatever the target's family."""
    return dataclasses.replace(
        LlamaConfig.sized_like(target, 1), num_kv_heads=num_kv_heads, max_positions=max_positions
    )


def abstract_head(config: EagleConfig, dtype: DTypeLike) -> EagleHead:
    """A head with shapes in place of its weights."""
    return nnx.eval_shape(lambda: (Eagle3Head if config.version == 3 else Eagle1Head)(config, dtype, nnx.Rngs(0)))


def random_eagle(target: ModelConfig, dtype: DTypeLike, version: int = 3, seed: int = 0) -> EagleHead:
    """A head of the published shape for this target, with random weights, for benchmarks."""
    if version not in (1, 2, 3):
        raise DrafterError(f"EAGLE has the versions 1, 2 and 3, not {version!r}")
    # Offsets of zero are a valid map: it keeps the lowest ids.
    return fill_random(abstract_head(published_config(target, version), dtype), seed)


def random_peagle(target: ModelConfig, dtype: DTypeLike, seed: int = 0) -> EagleHead:
    """The same for P-EAGLE, which has four layers."""
    config = published_config(target, 3)
    layers = dataclasses.replace(config.layers, num_layers=4)
    config = dataclasses.replace(config, layers=layers, mask_token_id=target.vocab_size - 1)
    return fill_random(abstract_head(config, dtype), seed)


def published_config(target: ModelConfig, version: int) -> EagleConfig:
    layers = dataclasses.replace(LlamaConfig.sized_like(target, 1), max_positions=_TRAINED_LENGTH)
    config = EagleConfig(version=1, layers=layers, target_hidden_size=target.hidden_size, fc_bias=version < 3)
    if version == 3:
        config = dataclasses.replace(
            config,
            version=3,
            taps=tuple(min(max(tap, 0), target.num_layers) for tap in standard_taps(target.num_layers)),
            draft_vocab_size=min(_DRAFT_VOCAB_SIZE, target.vocab_size),
            final_norm=True,
        )
    return config
