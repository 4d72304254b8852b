"""The transformer that all families share: embed, run the layers, norm. A family supplies the layers."""

import abc
import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from specjax.cache.layout import CacheLayout
from specjax.cache.none import WholeSequence
from specjax.cache.paged import GroupedCache
from specjax.cache.shared import SharingCache
from specjax.cache.spec import CacheSpec, LayerSpec, ModelCache, attention_specs, is_recurrent, shared_sources
from specjax.cache.stages import ONE_STAGE, Stages
from specjax.checkpoint.settings import Json
from specjax.errors import ConfigError, DrafterError
from specjax.kernels.choice import Backend
from specjax.kernels.invariant import settled, stored
from specjax.model.config import ModelConfig
from specjax.model.encoders.media_encoder import MediaEncoder
from specjax.model.layers.block import Hidden, Layer
from specjax.model.layers.chained import Stream, run_layer
from specjax.model.layers.linear import Embedding, Linear, output_head
from specjax.model.layers.norm import normalized
from specjax.model.layers.rope import RopeConfig, Rotation
from specjax.model.parallel.mesh import gather_logits
from specjax.model.parallel.pipeline import run_in_stages
from specjax.model.row_media import RowMedia
from specjax.model.streaming import fetched
from specjax.model.target import FINAL_STATE, soft_cap
from specjax.model.weight_map import STANDARD_WEIGHTS, WeightMap
from specjax.paged_attention.pool import Pool
from specjax.pytree import rebuilt

_NO_ROPE = RopeConfig(fraction=0)


class Transformer(nnx.Module, abc.ABC):
    """A `Target`, whose methods are described there. A new one has random weights; `load_model` reads a checkpoint."""

    architectures: ClassVar[tuple[str, ...]]  # that config.json may name
    weight_map: WeightMap = STANDARD_WEIGHTS
    presets: ClassVar[Mapping[str, Json]] = {}  # the config.json of published models by name, for benchmarks
    media_encoders: ClassVar[tuple[type[MediaEncoder], ...]] = ()  # that its checkpoints may hold beside it
    media: RowMedia | None = None
    stages: Stages = ONE_STAGE  # as `Placement` has cut it

    @classmethod
    @abc.abstractmethod
    def read_config(cls, settings: Json) -> ModelConfig:
        """From config.json, with transformers' defaults filled in. Refuse what is not computed."""

    @classmethod
    @abc.abstractmethod
    def create_block(cls, config: Any, index: int, dtype: DTypeLike, rngs: nnx.Rngs) -> Layer:
        """Layer number `index`. `config` is what `read_config` returns."""

    @classmethod
    def text_settings(cls, raw: Json) -> Json:
        """The part of config.json that describes the language model."""
        return raw

    @classmethod
    def weights_of(cls, config: Any) -> WeightMap:
        """For a family whose names depend on its settings."""
        return cls.weight_map

    def __init__(self, config: ModelConfig, *, dtype: DTypeLike = jnp.float32, rngs: nnx.Rngs) -> None:
        self.config = config
        self.embedding = Embedding(config.hidden_size, config.vocab_size, dtype, rngs)
        # A list, not a scan over stacked weights: a scan copies each layer's weights out of the stack.
        self.layers = nnx.List([self.create_block(config, index, dtype, rngs) for index in range(config.num_layers)])
        self.norm = config.create_norm(dtype)
        self.head = None if config.tie_embeddings else output_head(config.hidden_size, config.vocab_size, dtype, rngs)

    @property
    def dtype(self) -> jnp.dtype:
        return self.norm.weight.dtype

    @property
    def output_head(self) -> Linear:
        return self.embedding if self.head is None else self.head

    def cache_specs(self) -> tuple[LayerSpec, ...]:
        specs = [layer.cache_spec(self.config.kv_dtype or self.dtype) for layer in self.layers]
        for index, spec in attention_specs(specs).items():
            if self.config.windows and self.config.windows[index] is not None:
                specs[index] = dataclasses.replace(spec, window=self.config.windows[index], sinks=self.config.sinks)
        return tuple(specs)

    def create_pool(self, num_pages: int, page_size: int) -> Pool:
        if self.config.infilling:
            raise DrafterError("A model whose prompt attends both ways cannot draft; use a lookup")
        if is_recurrent(self.cache_specs()):
            raise DrafterError("A model with recurrent layers cannot draft; use a trained head or a lookup")
        if shared_sources(self.cache_specs()):
            raise DrafterError(
                "A model whose layers share keys and values cannot draft; use a trained head or a lookup"
            )
        pools = CacheLayout.whole(self.cache_specs()).in_stages(self.stages).create_pools([num_pages], page_size)
        if len(pools) > 1:
            raise DrafterError("A model whose heads differ by layer cannot draft; use a trained head or a lookup")
        return pools[0]

    def embed(self, tokens: Int[Array, "B Q"]) -> Hidden:
        return self.embedding.lookup(tokens, self.config.embedding_scale)

    def for_tokens(self, tokens: Int[Array, "B Q"], embedded: Hidden, backend: Backend) -> Self:
        """The model for one pass, in a family whose layers take more from the tokens than the residual stream."""
        return self

    def residual(self, embedded: Hidden) -> Hidden:
        """The stream as it passes from layer to layer, for a family that keeps it in a wider dtype."""
        return embedded

    def run_layers[C: ModelCache](
        self, x: Hidden, positions: Int[Array, "B Q"], cache: C, start: int = 0, stop: int | None = None
    ) -> tuple[list[Hidden], C]:
        """The residual stream before each of the layers from `start` up to `stop`, and after the last.

        A layer that reads another's keys and values must run in the same call as that one.
        """
        stream = Stream(stored(x))
        positions = jax.lax.optimization_barrier(positions)  # or constant ones get their angles from the host's library
        states = [stream.x]
        rotations = {}
        specs = self.cache_specs()
        sources = shared_sources(specs)
        entries: dict[int, Array | None] = {}
        indices = range(len(specs))[start:stop]
        following, stream = fetched(self.layers[indices[0]] if indices else None, stream)
        for index in indices:
            source = sources.get(index, index)
            spec = specs[source]
            kind = _NO_ROPE, 0
            if isinstance(spec, CacheSpec):
                kind = self.config.rope_of(source), spec.head_dim
                cache = cache.for_layer(source, spec.window, spec.sinks)
            elif spec is not None:
                cache = cache.for_layer(index, None, 0)
            if kind not in rotations:
                rotations[kind] = self._rotation(positions, *kind)
            layer = following
            assert layer is not None
            following, stream = fetched(self.layers[index + 1] if index + 1 in indices else None, stream)
            place = self.stages.index(index)
            if source in sources.values():
                sharing = SharingCache(cache, None if source == index else entries[source])
                stream, sharing = run_layer(layer, following, stream, rotations[kind], sharing, place)
                cache = sharing.cache
                entries[source] = sharing.entries
            else:
                stream, cache = run_layer(layer, following, stream, rotations[kind], cache, place)
            states.append(stream.x)
        return states, cache

    def _rotation(self, positions: Int[Array, "B Q"], rope: RopeConfig, head_dim: int) -> Rotation:
        if self.media is not None and self.media.has_own_positions:
            positions = self.media.rope_positions(positions, rope.rotary_dim(head_dim) // 2)
        return Rotation.at(positions, rope, head_dim)

    def __call__[C: ModelCache](
        self, tokens: Int[Array, "B Q"], positions: Int[Array, "B Q"], cache: C, taps: tuple[int, ...] = ()
    ) -> tuple[Hidden, Float[Array, "B Q taps H"], C]:
        embedded = self.embed(tokens)
        if isinstance(cache, GroupedCache):
            embedded = cache.muted(embedded)
        model = self.for_tokens(tokens, embedded, cache.backend)
        if self.config.infilling and self.media is None:
            model, cache = model._for_whole_sequence(tokens, positions, cache)
        if self.stages.count == 1:
            states, cache = model.run_layers(embedded, positions, cache)
        else:
            states, cache = model._run_stages(embedded, positions, cache, taps)
        final = normalized(self.norm, states[-1], cache.backend)
        states.append(final)
        tapped = jnp.stack([states[tap] for tap in taps], axis=2) if taps else final[:, :, None][:, :, :0]
        return final, tapped, cache

    def _for_whole_sequence(
        self, tokens: Int[Array, "B T"], positions: Int[Array, "B T"], cache: Any
    ) -> tuple[Self, Any]:
        """Outside the engine, only a pass over all tokens can tell where the context ends."""
        if self.config.infilling is None or not isinstance(cache, WholeSequence):
            raise ConfigError("This model's prompt attends both ways; run it with LLM or token_logprobs")
        media = self.config.infilling.row_media(tokens)
        return self.with_media(media), cache.replace(ahead=media.ahead(positions))

    def _run_stages[C: ModelCache](
        self, x: Hidden, positions: Int[Array, "B Q"], cache: C, taps: tuple[int, ...]
    ) -> tuple[list[Any], C]:
        """`run_layers` over all stages. Only the tapped states and the last are there, and the others are None."""

        def run(x: Hidden, cache: C, start: int, stop: int) -> tuple[list[Hidden], C]:
            return self.run_layers(x, positions, cache, start, stop)

        count = self.config.num_layers
        wanted = {count, *(tap for tap in taps if tap != FINAL_STATE)}
        states, cache = run_in_stages(self.stages.runs(count), run, self.residual(x), cache, wanted)
        return [stored(states[tap].astype(x.dtype)) if tap in states else None for tap in range(count + 1)], cache

    def logits(self, final: Float[Array, "... H"], backend: Backend = "xla") -> Float[Array, "... V"]:
        own = self.local_logits(final, backend)
        return own if self.output_head.spec.devices == 1 else gather_logits(own, self.config.vocab_size)

    def local_logits(self, final: Float[Array, "... H"], backend: Backend) -> Float[Array, "... D"]:
        logits = self.output_head(final, backend, dtype=jnp.float32)
        if self.config.logit_scale == 1 and self.config.logit_cap is None:
            return logits
        return settled(soft_cap(logits * self.config.logit_scale, self.config.logit_cap))

    def with_media(self, media: RowMedia) -> Self:
        """A model over the same arrays, for the rows that have these."""
        copy = rebuilt(self)
        copy.media = nnx.data(media)
        return copy

    def configured(self, **changes: Any) -> Self:
        copy = rebuilt(self)
        copy.config = dataclasses.replace(self.config, **changes)
        return copy
