"""Reading a run and a cache of format version 1, which named neither their version nor their arrays.

What those files meant followed from the order of the attributes of that release's classes. It is written out here in
the names of a checkpoint's tensors, and must not change.
"""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from specjax.checkpoint.fingerprint import last_row
from specjax.checkpoint.folder import Checkpoint
from specjax.checkpoint.quantized.published import with_quantized_tensors
from specjax.checkpoint.quantized.tensor import QuantizedTensor
from specjax.checksums import digest
from specjax.kernels.matmul.quantized import QuantizedMatrix
from specjax.model.loading.kinds import target_config
from specjax.train.data.examples import Example
from specjax.train.stored import DamagedError

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")  # the targets that it had

_ALWAYS = object()
# The settings of a target, in order. Those that had these values were left out.
_SETTINGS = {
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "num_layers"), _ALWAYS),
    **dict.fromkeys(("num_heads", "num_kv_heads", "head_dim"), _ALWAYS),
    "max_positions": 2048,
    "norm_eps": 1e-6,
    "rope": _ALWAYS,
    **dict.fromkeys(("tie_embeddings", "qkv_bias", "out_bias", "mlp_bias", "qk_norm"), False),
    "eos_token_ids": (),
    "windows": (),
}
# The weights of an EAGLE-3 head, in order, each by the first of its tensors. Medusa's were in the order of their names.
_EAGLE3_WEIGHTS = (
    "fc.weight",
    "midlayer.self_attn.o_proj.weight",
    "midlayer.self_attn.q_proj.weight",
    "midlayer.mlp.down_proj.weight",
    "midlayer.mlp.gate_proj.weight",
    "midlayer.post_attention_layernorm.weight",
    "midlayer.input_layernorm.weight",
    "midlayer.hidden_norm.weight",
    "lm_head.weight",
    "norm.weight",
    "d2t",
    "state_scales",
)


def has_caches(root: Path) -> bool:
    return root.is_dir() and any(re.fullmatch("[0-9a-f]{16}", path.name) for path in root.iterdir())


def fingerprint(checkpoint: Checkpoint, dtype: str) -> str:
    """The name of a target's cache, and its digest in a run's record."""
    config = target_config(checkpoint)
    settings = {name: getattr(config, name) for name in _SETTINGS}
    tensors = with_quantized_tensors(checkpoint).tensors

    def rows(*modules: str, bias: bool = False) -> Iterator[np.ndarray]:
        """Of the one weight that these modules were joined into."""
        if bias:
            yield np.concatenate([tensors[f"{module}.bias"].read().astype(dtype) for module in modules])
        weights = [tensors[f"{module}.weight"] for module in modules]
        if quantized := [weight for weight in weights if isinstance(weight, QuantizedTensor)]:
            yield from _packed_rows(quantized)
        else:
            yield last_row(weights[-1]).astype(dtype)

    found = [*rows("model.embed_tokens" if "model.embed_tokens.weight" in tensors else "lm_head")]
    if not settings["tie_embeddings"] or isinstance(tensors.get("lm_head.weight"), QuantizedTensor):
        found += rows("lm_head")
    for index in range(settings["num_layers"]):
        layer = f"model.layers.{index}"
        found += rows(f"{layer}.self_attn.k_norm") if settings["qk_norm"] else ()
        found += rows(f"{layer}.self_attn.o_proj", bias=settings["out_bias"])
        found += rows(f"{layer}.self_attn.q_norm") if settings["qk_norm"] else ()
        found += rows(*(f"{layer}.self_attn.{part}_proj" for part in "qkv"), bias=settings["qkv_bias"])
        found += rows(f"{layer}.mlp.down_proj", bias=settings["mlp_bias"])
        found += rows(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj", bias=settings["mlp_bias"])
        found += rows(f"{layer}.post_attention_layernorm")
        found += rows(f"{layer}.input_layernorm")
    found += rows("model.norm")
    given = [(name, _fields_of(value)) for name, value in settings.items() if value != _SETTINGS[name]]
    return digest([given, *found])


def read_answers(path: Path) -> list[Example]:
    data = path.read_bytes()
    try:
        return [Example.answered(prompt, answer) for prompt, answer in json.loads(data)]
    except (ValueError, TypeError, OverflowError) as error:
        raise DamagedError(path, error) from error


def read_states(path: Path, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """They have no checksum, so only damage that leaves impossible values shows."""
    with path.open("rb") as file:
        try:
            states = np.load(file).view(dtype).reshape(shape)
        except MemoryError:
            raise
        except Exception as error:  # a damaged header raises nearly every type
            raise DamagedError(path, error) from error
    if not (np.isfinite(states).all() and states.any(axis=-1).all()):
        raise DamagedError(path, "a state is zero or is not finite")
    return states


def read_checkpoint(folder: Path, like: Mapping[str, Any]) -> tuple[dict[str, np.ndarray], dict[str, Any]] | None:
    """An Orbax checkpoint of a list of arrays, under the keys that they have now, and its facts with its step."""
    import orbax.checkpoint as ocp  # takes most of a second

    keys = sorted(like, key=_place_in_list)
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False, cleanup_tmp_directories=True)
    with contextlib.closing(ocp.CheckpointManager(folder, options=options)) as manager:
        step = manager.latest_step()
        if step is None:
            return None
        empty = [np.empty(like[key].shape, like[key].dtype) for key in keys]
        parts = {"state": ocp.args.StandardRestore(empty), "facts": ocp.args.JsonRestore()}
        try:
            saved = manager.restore(step, args=ocp.args.Composite(**parts))
        except Exception as error:  # Orbax and TensorStore raise many types for damaged files
            raise DamagedError(folder, error) from error
    return dict(zip(keys, saved["state"], strict=True)), saved["facts"] | {"step": step}


def _place_in_list(key: str) -> tuple[object, ...]:
    """The weights came first, and then the optimiser's arrays by rule, by kind and by weight."""
    *group, name = key.split("/")
    first = name.partition("+")[0]
    if first in _EAGLE3_WEIGHTS:
        name = str(_EAGLE3_WEIGHTS.index(first))
    return group != ["weights"], *group, re.sub(r"\d+", lambda number: number[0].zfill(2), name)


def _packed_rows(parts: Sequence[QuantizedTensor]) -> Iterator[np.ndarray]:
    unpacked, orders = zip(*(part.read_codes() for part in parts), strict=True)
    if orders[0] is not None:
        yield orders[0].astype(np.int32)
    joined: list[Any] = [None if each[0] is None else np.concatenate(each) for each in zip(*unpacked, strict=True)]
    packed = QuantizedMatrix.of(*joined)
    yield from (np.array(array[-1]) for array in (packed.codes, packed.scales, packed.zeros) if array is not None)


def _fields_of(value: Any) -> Any:
    if not dataclasses.is_dataclass(value):
        return value
    values = {field: getattr(value, field.name) for field in dataclasses.fields(value)}
    return [(field.name, _fields_of(each)) for field, each in values.items() if each != field.default]
