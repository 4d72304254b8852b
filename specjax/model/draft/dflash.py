"""DFlash's network: a few layers that fill in a block of masked tokens, attending to the target's states.

DSpark adds a head that scores a draft by the token before it. DFlash2 adds another such head, and convolutions.
"""

import dataclasses
import math
from collections.abc import Sequence

import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Int

from specjax.errors import DrafterError
from specjax.kernels.choice import Backend
from specjax.kernels.norm import Norm
from specjax.model.config import ModelConfig
from specjax.model.draft.convolution import ConvolutionConfig, ConvolvedBlock
from specjax.model.draft.successors import SuccessorConfig, successor_head
from specjax.model.families.llama import LlamaConfig, llama_block
from specjax.model.layers.block import Block
from specjax.model.layers.chained import Stream, run_layer
from specjax.model.layers.linear import Linear, Part, output_head
from specjax.model.layers.norm import RMSNorm
from specjax.model.layers.rope import RopeConfig, Rotation
from specjax.model.presets import fill_random
from specjax.model.target import Target, soft_cap
from specjax.paged_attention.attention import PagedCache
from specjax.paged_attention.masks import View
from specjax.paged_attention.pool import Pool


@dataclasses.dataclass(frozen=True)
class Sight:
    """What the queries of one layer see. By default that is the whole context and the whole block."""

    causal: bool = False
    window: int | None = None
    anchored: bool = False  # the window is the context that precedes the block, and does not slide with the query

    def visible(self, queries: Int[Array, "..."], keys: Int[Array, "..."]) -> Bool[Array, "..."]:
        """Positions count from the start of the block, so those of the context are negative."""
        seen = (keys <= queries) | (not self.causal)
        if self.window is None:
            return seen
        return seen & (keys >= -self.window if self.anchored else abs(queries - keys) < self.window)


@dataclasses.dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    layers: LlamaConfig  # its width and vocabulary are also the target's
    sights: tuple[Sight, ...]  # one for each layer
    taps: tuple[int, ...]  # as `Target.__call__` counts them
    target_layers: int | None  # not every layout records it
    block_size: int
    mask_token_id: int
    first_slot_drafts: bool = False  # each slot predicts the token after its own, and so the first one drafts too
    draft_vocab_size: int | None = None  # set if it has an output head of its own, over only some tokens
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    successors: SuccessorConfig | None = None
    convolution: ConvolutionConfig | None = None

    @property
    def name(self) -> str:
        if self.successors is None:
            return "DFlash"
        return "DFlash2" if self.successors.kind == "selector" else "DSpark"

    @property
    def drafted(self) -> int:
        """How many tokens it has logits for."""
        return self.draft_vocab_size or self.layers.vocab_size

    @property
    def max_drafts(self) -> int:
        return self.block_size if self.first_slot_drafts else self.block_size - 1


class DFlashNetwork(nnx.Module):
    """The embedding is the target's, and so is the output head unless the vocabulary is reduced."""

    def __init__(self, config: DFlashConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config, shape, reduced = config, config.layers, config.draft_vocab_size
        self.fc = Linear(len(config.taps) * shape.hidden_size, shape.hidden_size, dtype, rngs, split="replicated")
        self.context_norm = RMSNorm(shape.hidden_size, shape.norm_eps, dtype)
        # A second copy of every layer's key and value weights. All layers project the same context, so one matmul
        # does for them all, and it reads no query weights.
        entries = [Part("key heads", shape.num_kv_heads, shape.head_dim, shareable=True)] * 2 * shape.num_layers
        self.context_kv = Linear(shape.hidden_size, entries, dtype, rngs, split="column", bias=shape.qkv_bias)
        self.layers = nnx.List([_layer(config, dtype, rngs) for _ in range(shape.num_layers)])
        self.norm = RMSNorm(shape.hidden_size, shape.norm_eps, dtype)
        self.head = output_head(shape.hidden_size, reduced, dtype, rngs) if reduced else None
        self.id_offsets = nnx.Variable(jnp.zeros(reduced, jnp.int32)) if reduced else None
        self.successors = (
            successor_head(config.successors, shape.hidden_size, shape.vocab_size, config.drafted, dtype, rngs)
            if config.successors
            else None
        )

    @property
    def dtype(self) -> jnp.dtype:
        return self.norm.weight.dtype

    @property
    def kv_heads(self) -> int:
        """On this device."""
        return self.layers[0].attention.kv_heads

    @property
    def token_ids(self) -> Int[Array, " V"] | None:
        """The target's id for each logit, if the vocabulary is reduced."""
        return None if self.id_offsets is None else self.id_offsets[...] + jnp.arange(self.id_offsets.shape[0])

    def context_entries(
        self, states: Float[Array, "B Q taps H"], positions: Int[Array, "B Q"], backend: Backend
    ) -> Float[Array, "layers B Q 2 Hkv D"]:
        """Every layer's keys and values for the target's states, as `Pool.fill` takes them."""
        shape = self.config.layers
        context = self.fc(states.reshape(*positions.shape, -1).astype(self.dtype), backend)
        entries = self.context_kv(context, backend, norm=self.context_norm)
        entries = jnp.moveaxis(entries.reshape(*positions.shape, -1, 2, self.kv_heads, shape.head_dim), 2, 0)
        norms = [layer.attention.k_norm for layer in self.layers]
        scales = jnp.stack([norm.weight[...] for norm in norms if norm is not None])[:, None, None, None]
        keys = self.rotation(positions)(Norm(scales, shape.norm_eps)(entries[..., 0, :, :]))
        return jnp.stack([keys, entries[..., 1, :, :]], axis=-3)

    def __call__(
        self,
        newest: Int[Array, " B"],
        position: Int[Array, " B"],
        target: Target,
        cache: PagedCache,
        views: Sequence[View],
    ) -> tuple[Float[Array, "B max_drafts H"], PagedCache]:
        """The states that predict the tokens after `newest`, which is at `position`. Each layer has its own view."""
        config = self.config
        stream = Stream(self.embed_blocks(newest, target))
        rotation = self.rotation(position[:, None] + jnp.arange(config.block_size))
        layers = list(self.layers)
        for index, (layer, following, view) in enumerate(zip(layers, [*layers[1:], None], views, strict=True)):
            stream, cache = run_layer(layer, following, stream, rotation, cache.replace(view=view), index)
        return self.norm(stream.x[:, -config.max_drafts :]), cache

    def embed_blocks(self, newest: Int[Array, "*B"], target: Target) -> Float[Array, "*B block H"]:
        config = self.config
        tokens = jnp.where(jnp.arange(config.block_size) == 0, newest[..., None], config.mask_token_id)
        return target.embedding.lookup(tokens).astype(self.dtype) * config.embedding_scale

    def logits(self, final: Float[Array, "... H"], target: Target, backend: Backend) -> Float[Array, "... V"]:
        if self.head is None:
            logits = target.logits(final.astype(target.dtype), backend)
        else:
            logits = self.head(final, backend, dtype=jnp.float32)
        return soft_cap(logits * self.config.logit_scale, self.config.logit_cap)

    def create_pool(self, num_pages: int, page_size: int) -> Pool:
        shape = self.config.layers
        return Pool.create(shape.num_layers, num_pages, self.kv_heads, page_size, shape.head_dim, self.dtype)

    def check_fits(self, target: ModelConfig) -> None:
        config, advice = self.config, "use one that was trained for it"
        for name, own, theirs in [
            ("hidden size", config.layers.hidden_size, target.hidden_size),
            ("vocabulary size", config.layers.vocab_size, target.vocab_size),
            ("layer count", config.target_layers, target.num_layers),
        ]:
            if own not in (None, theirs):
                raise DrafterError(
                    f"This {config.name} drafter was made for a target whose {name} is {own}, "
                    f"and this one's is {theirs}; {advice}"
                )
        if max(config.taps) > target.num_layers:
            raise DrafterError(
                f"This {config.name} drafter reads the state after {max(config.taps)} layers, "
                f"and the target has {target.num_layers}; {advice}"
            )

    def rotation(self, positions: Int[Array, "B Q"]) -> Rotation:
        return Rotation.at(positions, self.config.layers.rope, self.config.layers.head_dim)


def _layer(config: DFlashConfig, dtype: DTypeLike, rngs: nnx.Rngs) -> Block:
    plain = llama_block(config.layers, dtype, rngs)
    return ConvolvedBlock(plain, config.convolution, dtype, rngs) if config.convolution else plain


def default_layer_ids(target_layers: int, count: int) -> list[int]:
    """The target layers whose outputs a drafter of `count` layers reads, unless it names others."""
    if count == 1:
        return [target_layers // 2]
    return [round(1 + index * (target_layers - 4) / (count - 1)) for index in range(count)]


def trainable_layers(target: ModelConfig, count: int) -> LlamaConfig:
    """The layers of a network that is to be trained. They are Qwen3's, whatever the target's family."""
    return dataclasses.replace(LlamaConfig.sized_like(target, count), qk_norm=True)


def random_dflash(target: ModelConfig, dtype: DTypeLike, seed: int = 0) -> DFlashNetwork:
    """The drafter published for Llama-3.1-8B, scaled to the target's width and heads, with random weights."""
    return _random(_published(target), dtype, seed)


def random_dspark(target: ModelConfig, dtype: DTypeLike, seed: int = 0) -> DFlashNetwork:
    """The same layers, with the block and the Markov head published for Qwen3-8B."""
    successors = SuccessorConfig("vanilla", rank=256)
    config = dataclasses.replace(_published(target), block_size=7, first_slot_drafts=True, successors=successors)
    return _random(config, dtype, seed)


def random_dflash2(target: ModelConfig, dtype: DTypeLike, seed: int = 0) -> DFlashNetwork:
    """The same layers, with the block, the convolutions and the selector published for Qwen3.8-27B."""
    config = dataclasses.replace(
        _published(target),
        block_size=8,
        successors=SuccessorConfig("selector", rank=256, top_k=min(16, target.vocab_size)),
        convolution=ConvolutionConfig(taps=2, group_size=math.gcd(16, target.hidden_size)),
    )
    return _random(config, dtype, seed)


def _published(target: ModelConfig) -> DFlashConfig:
    count = 5
    layers = dataclasses.replace(
        LlamaConfig.sized_like(target, count),
        intermediate_size=3 * target.hidden_size,
        rope=RopeConfig(1e6),
        qk_norm=True,
    )
    return DFlashConfig(
        layers=layers,
        sights=(Sight(),) * count,
        taps=tuple(min(max(layer + 1, 0), target.num_layers) for layer in default_layer_ids(target.num_layers, count)),
        target_layers=target.num_layers,
        block_size=10,
        mask_token_id=target.vocab_size - 1,
    )


def _random(config: DFlashConfig, dtype: DTypeLike, seed: int) -> DFlashNetwork:
    return fill_random(nnx.eval_shape(lambda: DFlashNetwork(config, dtype=dtype, rngs=nnx.Rngs(0))), seed)
