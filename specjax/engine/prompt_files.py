"""Files of prompts: plain text with one to a line, JSON, or JSON Lines such as Spec-Bench's."""

import codecs
import dataclasses
import json
from collections.abc import Iterator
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
    if path.suffix.lower() in (".csv", ".tsv"):
        raise RequestError(f"{path} is a table; save its prompts as text, one to a line, or as JSON Lines")
    if is_json(path):
        questions = [as_question(entry, where) for where, entry in read_entries(path)]
    else:
        questions = [Question((line,)) for line in read_text(path).split("\n") if line.strip()]
    if not questions:
        raise RequestError(f"{path} holds no prompts")
    return questions


def is_json(path: Path) -> bool:
    return path.suffix.lower() in (".json", ".jsonl", ".ndjson")


def read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each entry of a JSON or JSON Lines file, after the words that tell a user where it is."""
    text = read_text(path)
    if path.suffix.lower() == ".json":
        entries = _parse(text, path, 1)
        for number, entry in enumerate(entries if isinstance(entries, list) else [entries], 1):
            yield f"{path}, entry {number}", entry
    else:
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                yield f"{path}, line {number}", _parse(line, path, number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error


def as_question(entry: Any, where: str) -> Question:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    turns = fields.get("turns", [fields.get("prompt")])
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) and turn for turn in turns):
        raise RequestError(f'{where}: expected a string, or an object with a "prompt" or a list of "turns"')
    return Question(tuple(turns), str(fields.get("category", "all")))
