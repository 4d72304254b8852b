"""The files that a checkpoint may hold, and the small ones among them."""

import contextlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from specjax.encoding import decode
from specjax.errors import CheckpointError, brief

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
MANIFEST = "specjax.json"
PART_PREFIX = "weights-"  # of the folders that hold a converted folder's tensors
MODELOPT_QUANTIZATION = "hf_quant_config.json"
FORMAT_KEY, FORMAT = "specjax_format", 1  # in the config.json of a folder that specjax trained
MODELOPT_STATE = "modelopt_state.pth"  # the settings of an EAGLE head that is saved inside its target
TOKEN_TABLES = ("tokenizer.json", "tokenizer.model", "vocab.json")
TOKENIZER_FILES = (
    *TOKEN_TABLES,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)
TEMPLATE_FOLDER = "additional_chat_templates"
PREPROCESSOR_CONFIG = "preprocessor_config.json"
PROCESSOR_CONFIG = "processor_config.json"  # transformers 5 nests the former in it
SIDE_FILES = (
    *(CONFIG, GENERATION_CONFIG, MODELOPT_STATE, MODELOPT_QUANTIZATION, PREPROCESSOR_CONFIG, PROCESSOR_CONFIG),
    *TOKENIZER_FILES,
)
INDEX_SUFFIX = ".index.json"
# In order of preference: only the first one present is read.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "medusa_lm_head.safetensors",
    "medusa_lm_head.pt",
)
MAX_JSON_BYTES = 2**28

_LFS_POINTER = b"version https://git-lfs"


def choose_weights(source: object, files: Collection[str]) -> str:
    """The weight file, or the shard index, to read out of the files that `source` has."""
    for name in WEIGHT_FILES:
        if name in files:
            return name
    if any(name.lower().endswith(".gguf") for name in files):
        raise gguf_error(source)
    raise CheckpointError(
        f"{source} has no weights: expected model.safetensors, pytorch_model.bin or an index of shards"
    )


def extra_templates(folder: Path) -> list[str]:
    """The named chat templates in a folder, as paths from there."""
    return sorted(f"{TEMPLATE_FOLDER}/{path.name}" for path in (folder / TEMPLATE_FOLDER).glob("*.jinja"))


def extra_templates_among(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if re.fullmatch(rf"{TEMPLATE_FOLDER}/[^/\\]+\.jinja", name))


def gguf_error(source: object) -> CheckpointError:
    return CheckpointError(
        f"{source} is in GGUF format, which specjax does not read; use the model's safetensors release"
    )


def no_tokenizer_error(source: object) -> CheckpointError:
    return CheckpointError(f"{source} holds no tokenizer: expected one of {', '.join(TOKEN_TABLES)}")


def refuse_impostor(path: Path) -> None:
    """Name the things that people commonly find in a file's place."""
    if not path.is_file():
        raise CheckpointError(f"{path} is missing; download or copy the checkpoint again")
    with reading(path), path.open("rb") as file:
        start = file.read(len(_LFS_POINTER))
    if start == _LFS_POINTER:
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` in its folder")
    if start.startswith(b"GGUF"):
        raise gguf_error(path)


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Report a failure to parse `path` in one line. On damaged bytes, pickle and zipfile raise nearly every type."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except PermissionError as error:
        raise CheckpointError(f"cannot read {path}: permission denied") from error
    except Exception as error:
        raise CheckpointError(f"{path} is truncated or damaged ({brief(error)}); download or copy it again") from error


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(value := read_json_value(path), dict):
        raise CheckpointError(f"{path} must hold a JSON object, not a {type(value).__name__}")
    return value


def read_json_value(path: Path) -> object:
    refuse_impostor(path)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file")
    try:
        return json.loads(decode(path.read_bytes(), path, CheckpointError))
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON, or is damaged: {brief(error)}") from error


def read_index(path: Path) -> dict[str, str]:
    """The shard that holds each tensor."""
    shards = read_json(path).get("weight_map")
    if not isinstance(shards, dict) or not shards:
        raise CheckpointError(f"{path} has no weight_map")
    for shard in shards.values():
        check_file_name(shard, path)
    return shards


def check_file_name(name: object, named_in: Path) -> None:
    """The name is checked, and not where it leads, because the hub's cache links every file to a folder outside."""
    if not isinstance(name, str) or name in ("", ".", "..") or any(character in name for character in "/\\:\0"):
        raise CheckpointError(f"{named_in} names {name!r}, which is not a file in its own folder")
