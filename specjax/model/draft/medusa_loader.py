"""Where the four layouts of Medusa keep their heads."""

import dataclasses
import functools
import re
from collections.abc import Mapping

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from specjax.checkpoint.folder import Checkpoint, chosen_dtype
from specjax.checkpoint.settings import setting
from specjax.checkpoint.tensor import Tensor
from specjax.errors import CheckpointError
from specjax.model.draft.medusa import MedusaConfig, MedusaHeads, Output
from specjax.model.draft.vocabulary import check_token_ids
from specjax.model.loading.layout import Layout
from specjax.model.weight_map import Names

# The `drafter_prefixes` with which `llama_layout` reads the target out of a whole-model checkpoint.
MEDUSA_PREFIXES = ("medusa_head.",)

_BACKBONE = ("model.", "lm_head.")
_FIRST_WEIGHT = re.compile(r"(medusa_heads?\.)?(0\.0\.linear|blocks\.0\.layers\.0)\.weight")


@dataclasses.dataclass(frozen=True)
class _Spelling:
    prefix: str
    vllm: bool

    def layer(self, head: int, layer: int, leaf: str = "weight") -> str:
        return self.prefix + (f"blocks.{head}.layers.{layer}" if self.vllm else f"{head}.{layer}.linear") + f".{leaf}"

    def output(self, head: int, num_layers: int) -> str:
        return self.prefix + (f"lm_heads.{head}" if self.vllm else f"{head}.{num_layers}") + ".weight"

    @property
    def token_map(self) -> str:
        return f"{self.prefix}token_map"


_VLLM = _Spelling("", vllm=True)


def is_medusa(checkpoint: Checkpoint) -> bool:
    """True also of a whole model with heads. Only tensors tell: the published configs have no `architectures`."""
    return _spelling(checkpoint) is not None


def medusa_layout(checkpoint: Checkpoint, dtype: DTypeLike | None = None) -> Layout[MedusaHeads]:
    spelling = _spelling(checkpoint)
    if spelling is None:
        raise CheckpointError(f"{checkpoint.name} holds no Medusa heads")
    checkpoint = dataclasses.replace(checkpoint, tensors=_one_spelling(checkpoint, spelling))
    with checkpoint.named_in_errors():
        config = _read_config(checkpoint, spelling)

    chosen = chosen_dtype(checkpoint, dtype)
    abstract = nnx.eval_shape(lambda: MedusaHeads(config, dtype=chosen, rngs=nnx.Rngs(0)))
    if config.draft_vocab_size:
        outputs = [spelling.output(head, config.num_layers) for head in range(config.num_heads)]
        checkpoint = _cut_outputs(checkpoint, config, spelling.token_map, outputs)
    ignore = _BACKBONE if spelling.prefix in MEDUSA_PREFIXES else ()
    return Layout(checkpoint, abstract, medusa_names(config, spelling), ignore)


def medusa_names(config: MedusaConfig, spelling: _Spelling = _VLLM) -> Names:
    names: dict[str, tuple[str, ...]] = {"token_map": (spelling.token_map,)}
    for head, layer in np.ndindex(config.num_heads, config.num_layers):
        names[f"outputs.{head}.weight"] = (spelling.output(head, config.num_layers),)
        for leaf in ("weight", "bias"):
            names[f"heads.{head}.layers.{layer}.{leaf}"] = (spelling.layer(head, layer, leaf),)
    return names


def _spelling(checkpoint: Checkpoint) -> _Spelling | None:
    for name in checkpoint.tensors:
        if match := _FIRST_WEIGHT.fullmatch(name):
            return _Spelling(match[1] or "", vllm=match[2].startswith("blocks"))
    return None


def _one_spelling(checkpoint: Checkpoint, spelling: _Spelling) -> Mapping[str, Tensor]:
    """vLLM has two names for an output that the heads share, and takes the token map with or without the prefix."""
    tensors = dict(checkpoint.tensors)
    if spelling.vllm:
        shared = spelling.output(0, 0)
        aliases = {f"{spelling.prefix}lm_head.weight": shared, "token_map": spelling.token_map}
        for alias, name in aliases.items():
            if alias in tensors and name not in tensors:
                tensors[name] = tensors.pop(alias)
    return tensors


def _read_config(checkpoint: Checkpoint, spelling: _Spelling) -> MedusaConfig:
    """What config.json leaves out is read off the tensors. Its head count is not read: published ones are wrong."""
    raw, tensors = checkpoint.config, checkpoint.tensors
    # Up to the first gap: the layout then refuses whatever lies beyond it.
    heads = next(head for head in range(len(tensors) + 1) if spelling.layer(head, 0) not in tensors)
    layers = next(layer for layer in range(len(tensors) + 1) if spelling.layer(0, layer) not in tensors)
    key = "num_hidden_layers" if spelling.vllm and "medusa_num_layers" not in raw else "medusa_num_layers"
    if (stated := setting(raw, key, int, layers)) != layers:
        raise CheckpointError(f"{key} in config.json is {stated}, and the tensors make heads of {layers}")

    matrix, token_map = tensors.get(spelling.output(0, layers)), tensors.get(spelling.token_map)
    output: Output = "own" if matrix or spelling.vllm else "target"
    rows = _rows(matrix) if matrix and not token_map else 0
    vocab_size = setting(raw, "vocab_size", int) if token_map else setting(raw, "vocab_size", int, rows)
    kept = setting(raw, "truncated_vocab_size", int, _rows(token_map) if token_map else vocab_size)
    return MedusaConfig(
        hidden_size=setting(raw, "hidden_size", int, _rows(tensors[spelling.layer(0, 0)])),
        vocab_size=vocab_size or None,
        num_heads=heads,
        num_layers=layers,
        bias=setting(raw, "medusa_fc_bias", bool, not spelling.vllm or spelling.layer(0, 0, "bias") in tensors),
        output="shared" if setting(raw, "original_lm_head", bool, False) else output,
        draft_vocab_size=kept if token_map or kept != vocab_size else None,
        logit_scale=setting(raw, "logit_scale", float, 1.0),
        choices=_choices(raw.get("medusa_choices")),
    )


def _choices(paths: object) -> tuple[tuple[int, ...], ...] | None:
    if paths is None:
        return None
    if not isinstance(paths, list) or not all(isinstance(p, list) and all(type(n) is int for n in p) for p in paths):
        raise CheckpointError("medusa_choices in config.json must be a list of lists of ranks")
    return tuple(map(tuple, paths))


def _rows(tensor: Tensor) -> int:
    return tensor.shape[0] if tensor.shape else 1


def _cut_outputs(checkpoint: Checkpoint, config: MedusaConfig, token_map: str, outputs: list[str]) -> Checkpoint:
    """Outputs may be stored over the whole vocabulary, and then only the rows that the token map names are loaded."""
    tensors = dict(checkpoint.tensors)
    if token_map not in tensors:
        raise CheckpointError(f"{checkpoint.name} lacks {token_map!r}, which its truncated_vocab_size calls for")
    ids = tensors[token_map].read()
    check_token_ids(ids, config.vocab_size or 0, f"{token_map} in {checkpoint.name}")
    for name in tensors.keys() & outputs:
        if len(ids) < _rows(tensors[name]) == config.vocab_size:
            tensors[name] = _chosen_rows(tensors[name], ids)
    return dataclasses.replace(checkpoint, tensors=tensors)


def _chosen_rows(tensor: Tensor, ids: np.ndarray) -> Tensor:
    chosen = functools.cache(lambda: tensor.read()[ids])
    return Tensor((len(ids), *tensor.shape[1:]), tensor.dtype, lambda rows: chosen()[rows])
