"""The checkpoints of Gemma 4's assistants, as transformers saves them."""

import dataclasses

from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint, chosen_dtype
from specjax.checkpoint.settings import Json, setting
from specjax.errors import CheckpointError
from specjax.model.draft.assistant import AssistantConfig, AssistantNetwork, Clusters
from specjax.model.draft.vocabulary import check_token_ids
from specjax.model.families.gemma4 import Gemma4, Gemma4Config
from specjax.model.loading.config import config_from_json
from specjax.model.loading.layout import Layout
from specjax.model.weight_map import USUAL_ROOT

_TEXT_TYPES = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}
_ORDER = "masked_embedding.token_ordering"


def is_assistant(checkpoint: Checkpoint) -> bool:
    return str(checkpoint.config.get("model_type")) in _TEXT_TYPES


def read_assistant_config(checkpoint: Checkpoint) -> AssistantConfig:
    raw = checkpoint.config
    with checkpoint.named_in_errors():
        layers = _layers(raw)
        has_clusters = setting(raw, "use_ordered_embeddings", bool, False)
        clusters = _clusters(raw, layers.vocab_size) if has_clusters else None
        return AssistantConfig(layers, setting(raw, "backbone_hidden_size", int), clusters)


def assistant_layout(checkpoint: Checkpoint, dtype: DTypeLike | None = None) -> Layout[AssistantNetwork]:
    config = read_assistant_config(checkpoint)
    shape = config.layers
    if shape.num_layers > len(checkpoint.tensors):  # before tracing what might be thousands of layers
        raise CheckpointError(f"{checkpoint.name} has too few tensors for the {shape.num_layers} layers in config.json")
    # Its own embedding table is never an input, and serves only as the head.
    tables = USUAL_ROOT.embedding_weight, USUAL_ROOT.head_weight
    head = (USUAL_ROOT.embedding_weight if shape.tie_embeddings else USUAL_ROOT.head_weight,)
    names = Gemma4.weight_map.names(shape.num_layers) | {
        "join.weight": ("pre_projection.weight",),
        "widen.weight": ("post_projection.weight",),
        "head.weight": head,
        "head.table.weight": head,
        "head.centroids.weight": ("masked_embedding.centroids.weight",),
        "head.order": (_ORDER,),
    }
    chosen = chosen_dtype(checkpoint, dtype)
    abstract = nnx.eval_shape(lambda: AssistantNetwork(config, dtype=chosen, rngs=nnx.Rngs(0)))
    layout = Layout(checkpoint, abstract, names, tables)
    if config.clusters:
        layout.check()
        check_token_ids(checkpoint.tensors[_ORDER].read(), shape.vocab_size, f"{_ORDER} in {checkpoint.name}")
    return layout


def _layers(raw: Json) -> Gemma4Config:
    text = setting(raw, "text_config", dict)
    for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
        if text.get(key):
            raise CheckpointError(f"{key} in config.json is not supported for an assistant")
    if text.get("num_kv_shared_layers") not in (None, 0, text.get("num_hidden_layers")):
        raise CheckpointError("num_kv_shared_layers in config.json must count all of an assistant's layers")
    fixed = {
        "model_type": _TEXT_TYPES[raw["model_type"]],
        "hidden_size_per_layer_input": 0,
        "num_kv_shared_layers": 0,
        "tie_word_embeddings": setting(raw, "tie_word_embeddings", bool, True),
        "quantization_config": raw.get("quantization_config"),
    }
    config = config_from_json(text | fixed)
    assert isinstance(config, Gemma4Config)
    return dataclasses.replace(config, sources=tuple(range(config.num_layers)))


def _clusters(raw: Json, vocab_size: int) -> Clusters:
    count = setting(raw, "num_centroids", int, 2048)
    top_k = setting(raw, "centroid_intermediate_top_k", int, 32)
    if vocab_size % count:
        raise CheckpointError(f"num_centroids ({count}) in config.json must divide the {vocab_size} tokens")
    if top_k > count:
        raise CheckpointError(f"centroid_intermediate_top_k ({top_k}) in config.json exceeds num_centroids ({count})")
    return Clusters(count, top_k)
