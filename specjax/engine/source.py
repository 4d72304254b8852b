"""The target as the user named it, and what came with it."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from specjax.engine.tokenizer import Tokenizer
from specjax.engine.weights import snapshot, with_values
from specjax.errors import ConfigError
from specjax.model.checkpoint import load_model, open_checkpoint
from specjax.model.checkpoint.tensor import float_dtype
from specjax.model.checkpoint.token_map import read_token_map
from specjax.model.llama import Llama
from specjax.model.reduced_head import reduce_vocabulary


@dataclasses.dataclass(frozen=True)
class Source:
    abstract: Llama  # the whole model's shapes
    tokenizer: Tokenizer | None
    eos: tuple[int, ...]
    generation_config: Mapping[str, Any]
    token_map: list[int] | None

    @classmethod
    def load(
        cls,
        model: str | Path | Llama,
        tokenizer: Any,
        dtype: DTypeLike,
        token_map: str | Path | Sequence[int] | None,
        *,
        progress: bool,
    ) -> tuple[Self, Llama]:
        chosen = None if isinstance(dtype, str) and dtype == "auto" else float_dtype(dtype)
        tokenizer, generation_config = None if tokenizer is None else Tokenizer.of(tokenizer), {}
        kept = None if token_map is None else read_token_map(token_map)
        if isinstance(model, Llama):
            target = snapshot(model, chosen)
        elif isinstance(model, str | Path):
            checkpoint = open_checkpoint(model)
            tokenizer = tokenizer or Tokenizer.from_folder(checkpoint.folder)
            generation_config = checkpoint.generation_config
            widened = jnp.float32 if chosen is None and jax.default_backend() == "cpu" else chosen
            target = snapshot(load_model(checkpoint, widened, progress=progress))
        else:
            raise ConfigError(f"A model is a hub id, a folder or a specjax.Llama, not {type(model).__name__}")

        eos = target.config.eos_token_ids
        if not eos and tokenizer and tokenizer.eos_token_id is not None:
            eos = (tokenizer.eos_token_id,)
        abstract = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), target)
        source = cls(abstract, tokenizer, eos, generation_config, None if kept is None else [*kept, *eos])
        return source, source._reduced(target)

    def with_values(self, weights: Llama | nnx.State) -> Llama:
        return self._reduced(with_values(self.abstract, weights, self.abstract.dtype))

    def _reduced(self, model: Llama) -> Llama:
        return model if self.token_map is None else snapshot(reduce_vocabulary(model, self.token_map))
