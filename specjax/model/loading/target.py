"""Filling a language model of any family from its checkpoint."""

import dataclasses

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint, chosen_dtype
from specjax.checkpoint.quantized.published import with_quantized_tensors
from specjax.checkpoint.quantized.tensor import QuantizedTensor, rounded
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError
from specjax.kernels.matmul.quantized import Scheme
from specjax.model.layers.linear import Embedding, linears
from specjax.model.loading.config import read_config
from specjax.model.loading.experts import for_each_expert, with_stacked_experts
from specjax.model.loading.layout import Layout
from specjax.model.quantize import is_for_experts_only, untie
from specjax.model.registry import abstract_model, weight_map_of
from specjax.model.transformer import Transformer
from specjax.model.weight_map import Root


def model_layout(
    checkpoint: Checkpoint, dtype: DTypeLike | None = None, drafter_prefixes: tuple[str, ...] = ()
) -> Layout[Transformer]:
    """Tensors whose names start with one of `drafter_prefixes` belong to a drafter beside the model, and are left."""
    config = read_config(checkpoint)
    if config.num_layers > len(checkpoint.tensors):  # before tracing what might be thousands of layers
        raise CheckpointError(
            f"{checkpoint.name} has too few tensors for the {config.num_layers} layers in config.json"
        )
    abstract = abstract_model(config, chosen_dtype(checkpoint, dtype))
    checkpoint = with_quantized_tensors(checkpoint)
    weight_map = weight_map_of(config)
    with checkpoint.named_in_errors():
        stored = weight_map.completed(checkpoint.tensors)
    root = weight_map.root_in(stored)
    names = for_each_expert(abstract, weight_map.names(config.num_layers, root, stored))
    tensors = with_stacked_experts(abstract, names, stored, transposed=weight_map.transposed_experts)
    checkpoint = dataclasses.replace(checkpoint, tensors=tensors)
    ignored = drafter_prefixes + weight_map.ignored
    if config.tie_embeddings and isinstance(checkpoint.tensors.get(root.head_weight), QuantizedTensor):
        untie(abstract)
    elif config.tie_embeddings:
        names["embedding.weight"] = (_tied_embedding(checkpoint, root),)
        ignored += (root.head_weight,)
    return Layout(checkpoint, abstract, names, ignored)


def quantized_embeddings(layout: Layout[Transformer]) -> Layout[Transformer]:
    """The layout with its embedding tables rounded to int8 as they are read, unless they are quantized already."""
    layout.check()
    tensors = dict(layout.checkpoint.tensors)
    names = dict(layout.names)
    if layout.abstract.head is None:  # the table may be stored under the head's name, or under both
        root = weight_map_of(layout.abstract.config).root_in(tensors)
        tensors[root.embedding_weight] = tensors[names["embedding.weight"][0]]
        tensors.pop(root.head_weight, None)
        names["embedding.weight"] = (root.embedding_weight,)
    for path, table in linears(layout.abstract):
        if isinstance(table, Embedding):
            tensors |= {name: rounded(tensors[name], "int8", by_token=True) for name in names[f"{path}.weight"]}
    return dataclasses.replace(layout, checkpoint=dataclasses.replace(layout.checkpoint, tensors=tensors), names=names)


def quantized_model(layout: Layout[Transformer], scheme: Scheme) -> Layout[Transformer]:
    """As `Layout.quantized`, and a tied model gets a quantized head beside a table of floats."""
    layout = layout.quantized(scheme)
    table = layout.checkpoint.tensors[layout.names["embedding.weight"][0]]
    is_tied = layout.abstract.head is None and not isinstance(table, QuantizedTensor)
    if not is_tied or is_for_experts_only(layout.abstract, scheme):
        return layout
    abstract = nnx.clone(layout.abstract)
    untie(abstract)
    stored = layout.checkpoint.tensors
    root = weight_map_of(abstract.config).root_in(stored)
    tensors = {**stored, root.embedding_weight: table, root.head_weight: rounded(table, "int8", by_token=True)}
    checkpoint = dataclasses.replace(layout.checkpoint, tensors=tensors)
    return Layout(checkpoint, abstract, {**layout.names, "embedding.weight": (root.embedding_weight,)}, layout.ignore)


def _tied_embedding(checkpoint: Checkpoint, root: Root) -> str:
    """A tied matrix may be stored under either of its names, or under both."""
    embedding = checkpoint.tensors.get(root.embedding_weight)
    head = checkpoint.tensors.get(root.head_weight)
    if embedding and head and not _equal(embedding, head):
        raise CheckpointError(
            f"{checkpoint.name} ties {root.head_weight} to the embedding, yet they differ; "
            "set tie_word_embeddings to false in config.json"
        )
    return root.head_weight if head and not embedding else root.embedding_weight


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and all(np.array_equal(a.read_rows(rows), b.read_rows(rows)) for rows in a.blocks())
