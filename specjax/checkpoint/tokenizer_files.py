"""A checkpoint's tokenizer files, in a form that transformers reads rightly and safely."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from specjax.checkpoint import files
from specjax.encoding import decode
from specjax.errors import CheckpointError

_SETTINGS = "tokenizer_config.json"
_TABLE = "tokenizer.json"
_TEMPLATES = "additional_chat_templates"
_ONLY_CODE = ("ChatGLMTokenizer", "ChatGLM4Tokenizer")
_TEXTS = tuple(name for name in (files.CONFIG, *files.TOKENIZER_FILES) if name.endswith((".json", ".jinja", ".txt")))


@contextlib.contextmanager
def tidied(folder: Path) -> Iterator[Path]:
    """A stand-in for the folder. transformers reads only plain UTF-8, and opens paths that the settings give it."""
    with tempfile.TemporaryDirectory(prefix="specjax-") as scratch:
        for path in folder.absolute().iterdir():
            if path.name in _TEXTS:
                _rewrite(path, Path(scratch))
            elif path.name == _TEMPLATES:
                for template in path.glob("*.jinja"):
                    _rewrite(template, Path(scratch, _TEMPLATES))
            else:
                Path(scratch, path.name).symlink_to(path)
        yield Path(scratch)


def needs_its_class(folder: Path) -> bool:
    """Whether the class that the settings name knows more than tokenizer.json does.

    It does where there is no such file, and for Llama 2's first form of it, which puts a space after each special token
    whatever `legacy` says.
    """
    if not (folder / _TABLE).exists():
        return True
    if "Llama" not in str(_settings(folder).get("tokenizer_class", "Llama")):
        return False
    normalizer = files.read_json(folder / _TABLE).get("normalizer") or {}
    return {"type": "Prepend", "prepend": "▁"} in normalizer.get("normalizers", ())


def is_only_code(folder: Path) -> bool:
    """Whether it is one of the known tokenizers whose special tokens and rules are in no file but their Python."""
    return not (folder / _TABLE).exists() and _settings(folder).get("tokenizer_class") in _ONLY_CODE


def names_code(folder: Path) -> bool:
    return "auto_map" in _settings(folder)


def name_the_damage(folder: Path) -> None:
    """After a failure, raise for the file at fault, if one can be told. transformers does not say which it was."""
    for path in (folder / name for name in (files.CONFIG, *files.TOKENIZER_FILES)):
        if path.exists():
            files.read_json(path) if path.suffix == ".json" else files.refuse_impostor(path)


def _settings(folder: Path) -> dict[str, Any]:
    settings = files.read_json(folder / _SETTINGS) if (folder / _SETTINGS).exists() else {}
    return {key: value for key, value in settings.items() if not _names_a_file(key)}


def _rewrite(path: Path, into: Path) -> None:
    if path.name == _SETTINGS:
        text = json.dumps(_settings(path.parent))
    else:
        files.refuse_impostor(path)
        with files.reading(path):
            text = decode(path.read_bytes(), path, CheckpointError)
    into.mkdir(exist_ok=True)
    (into / path.name).write_text(text, encoding="utf-8", newline="")


def _names_a_file(key: str) -> bool:
    """Published settings often hold paths from their author's machine. The files are found by their usual names."""
    return key.endswith(("_file", "_files")) or key in ("vocab", "merges")
