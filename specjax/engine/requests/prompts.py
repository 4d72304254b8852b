"""A prompt that is not text: token ids, with vectors in place of some or all of them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Float, Int

from specjax.engine.params.fields import is_integer
from specjax.errors import RequestError
from specjax.model.encoders.media_encoder import FEATURE

type Prompt = str | Sequence[int | ArrayLike] | ArrayLike | Mapping[str, Any]
type Prompts = str | Mapping[str, Any] | Sequence[Prompt]

VECTOR = FEATURE  # a vector's place among a prompt's ids


@dataclasses.dataclass(frozen=True, eq=False)
class Vectors:
    positions: Int[np.ndarray, " n"]  # rising
    values: Float[np.ndarray, "n H"]

    def between(self, start: int, stop: int) -> Float[np.ndarray, "m H"]:
        return self.values[slice(*np.searchsorted(self.positions, [start, stop]))]


def text_and_media(prompt: Mapping[str, Any]) -> tuple[Any, Mapping[str, Any]]:
    """Of a prompt in vLLM's form."""
    texts = [prompt[key] for key in ("prompt", "prompt_token_ids") if key in prompt]
    data = prompt.get("multi_modal_data") or {}
    known = prompt.keys() <= {"prompt", "prompt_token_ids", "multi_modal_data"}
    if len(texts) != 1 or not known or not isinstance(data, Mapping):
        raise RequestError(
            "A prompt that is a dict has 'prompt' or 'prompt_token_ids', and may have a dict as 'multi_modal_data'; "
            f"this one has the keys {list(prompt)!r:.100}"
        )
    return texts[0], data


def ids_and_vectors(prompt: Any, width: int) -> tuple[list[int], Vectors | None]:
    """A float array `[n, width]`, alone or in a list of ids, stands for n tokens."""
    if _is_array(prompt):
        prompt = prompt.tolist() if prompt.ndim < 2 else [prompt]
    if not isinstance(prompt, list | tuple):
        raise _not_a_prompt(prompt)
    ids: list[int] = []
    positions, blocks = [], []
    for part in prompt:
        if type(part) is int or is_integer(part):
            ids.append(int(part))
        elif _is_array(part) and jnp.issubdtype(part.dtype, jnp.floating):
            blocks.append(_checked(part, width))
            positions.append(len(ids) + np.arange(len(part)))
            ids += [VECTOR] * len(part)
        else:
            raise _not_a_prompt(prompt)
    return ids, Vectors(np.concatenate(positions), np.concatenate(blocks)) if blocks else None


def _checked(block: Any, width: int) -> Float[np.ndarray, "n H"]:
    if block.ndim != 2 or block.shape[1] != width or not len(block):
        raise RequestError(f"A prompt's vectors must have the shape [n, {width}], not {list(block.shape)}")
    if not np.isfinite(values := np.asarray(block, np.float32)).all():
        raise RequestError("A prompt's vectors hold NaN or infinity")
    return values


def _is_array(value: object) -> bool:
    return isinstance(value, np.ndarray | jax.Array)


def _not_a_prompt(prompt: object) -> RequestError:
    return RequestError(f"A prompt is a string or a list of token ids and float arrays, not {prompt!r:.60}")
