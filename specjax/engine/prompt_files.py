"""Files of prompts: plain text with one to a line, JSON, or JSON Lines such as Spec-Bench's."""

import codecs
import dataclasses
import json
from pathlib import Path
from typing import Any

from specjax.errors import RequestError


@dataclasses.dataclass(frozen=True)
class Question:
    turns: tuple[str, ...]  # what the user says, turn by turn
    category: str = "all"


def read_text(path: Path) -> str:
    """A file in UTF-8, or in UTF-16 with a byte-order mark, with its line ends made plain."""
    try:
        data = path.expanduser().read_bytes()
        text = data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise RequestError(f"{path}, line {line}: this is not UTF-8 text; save the file as UTF-8") from error
    if "\0" in text:
        raise RequestError(f"{path} holds NUL characters, so it is not UTF-8 text; save the file as UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_prompts(path: Path) -> list[Question]:
    """The suffix decides the format. A JSON entry is a string, or an object with "prompt" or "turns"."""
    text, suffix = read_text(path), path.suffix.lower()
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix in (".jsonl", ".ndjson"):
        questions = [_question(_parse(line, path, number), f"{path}, line {number}") for number, line in lines]
    elif suffix == ".json":
        entries = _parse(text, path, 1)
        entries = entries if isinstance(entries, list) else [entries]
        questions = [_question(entry, f"{path}, entry {number}") for number, entry in enumerate(entries, 1)]
    elif suffix in (".csv", ".tsv"):
        raise RequestError(f"{path} is a table; save its prompts as text, one to a line, or as JSON Lines")
    else:
        questions = [Question((line,)) for _, line in lines]
    if not questions:
        raise RequestError(f"{path} holds no prompts")
    return questions


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error


def _question(entry: Any, where: str) -> Question:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    turns = fields.get("turns", [fields.get("prompt")])
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) and turn for turn in turns):
        raise RequestError(f'{where}: expected a string, or an object with a "prompt" or a list of "turns"')
    return Question(tuple(turns), str(fields.get("category", "all")))
