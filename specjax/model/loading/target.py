"""Where Hugging Face checkpoints keep the weights of a Llama."""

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
from specjax.model.families.llama import Llama
from specjax.model.loading.config import read_config
from specjax.model.loading.layout import Layout
from specjax.model.quantize import scheme_at, untie

_EMBEDDING = "model.embed_tokens.weight"
_HEAD = "lm_head.weight"
_LAYER = {
    "norm": ("input_layernorm",),
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.out": ("self_attn.o_proj",),
    "attention.q_norm": ("self_attn.q_norm",),
    "attention.k_norm": ("self_attn.k_norm",),
    "mlp.norm": ("post_attention_layernorm",),
    "mlp.gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "mlp.down": ("mlp.down_proj",),
}


def llama_layout(
    checkpoint: Checkpoint, dtype: DTypeLike | None = None, drafter_prefixes: tuple[str, ...] = ()
) -> Layout[Llama]:
    """Tensors whose names start with one of `drafter_prefixes` belong to a drafter beside the model, and are left."""
    config = read_config(checkpoint)
    if config.num_layers > len(checkpoint.tensors):  # before tracing what might be millions of layers
        raise CheckpointError(
            f"{checkpoint.name} has too few tensors for the {config.num_layers} layers in config.json"
        )
    chosen = chosen_dtype(checkpoint, dtype)
    checkpoint = with_quantized_tensors(checkpoint)
    quantized_head = isinstance(checkpoint.tensors.get(_HEAD), QuantizedTensor)
    tied = config.tie_embeddings and not quantized_head
    names = llama_names(config.num_layers, _tied_embedding(checkpoint) if tied else _EMBEDDING)
    abstract = nnx.eval_shape(lambda: Llama(config, dtype=chosen, rngs=nnx.Rngs(0)))
    if config.tie_embeddings and quantized_head:
        untie(abstract)
    return Layout(checkpoint, abstract, names, drafter_prefixes + ((_HEAD,) if tied else ()))


def quantized_llama(layout: Layout[Llama], scheme: Scheme) -> Layout[Llama]:
    """As `Layout.quantized`, and a tied model gets a packed head beside its embedding table."""
    layout = layout.quantized(scheme)
    if layout.abstract.head is not None:
        return layout
    table, abstract = layout.checkpoint.tensors[layout.names["embedding.weight"][0]], nnx.clone(layout.abstract)
    untie(abstract)
    tensors = {**layout.checkpoint.tensors, _EMBEDDING: table, _HEAD: rounded(table, scheme_at("head", scheme))}
    checkpoint = dataclasses.replace(layout.checkpoint, tensors=tensors)
    return Layout(checkpoint, abstract, llama_names(abstract.config.num_layers), layout.ignore)


def llama_names(num_layers: int, embedding: str = _EMBEDDING) -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {
        "embedding.weight": (embedding,),
        "norm.weight": ("model.norm.weight",),
        "head.weight": (_HEAD,),
    }
    for index in range(num_layers):
        names |= layer_names(f"layers.{index}.", f"model.layers.{index}.")
    return names


def layer_names(path: str, prefix: str) -> dict[str, tuple[str, ...]]:
    """Names for a `Block` at `path` in a module, stored under `prefix`. Both end with a dot."""
    return {
        f"{path}{part}.{leaf}": tuple(f"{prefix}{source}.{leaf}" for source in sources)
        for part, sources in _LAYER.items()
        for leaf in ("weight", "bias")
    }


def _tied_embedding(checkpoint: Checkpoint) -> str:
    """A tied matrix may be stored under either of its names, or under both."""
    embedding, head = checkpoint.tensors.get(_EMBEDDING), checkpoint.tensors.get(_HEAD)
    if embedding and head and not _equal(embedding, head):
        raise CheckpointError(
            f"{checkpoint.name} ties {_HEAD} to the embedding, yet they differ; "
            "set tie_word_embeddings to false in config.json"
        )
    return _HEAD if head and not embedding else _EMBEDDING


def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and all(np.array_equal(a.read_rows(rows), b.read_rows(rows)) for rows in a.blocks())
