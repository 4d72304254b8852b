"""The one reader of a user's prompts and data: text, JSON, JSON Lines and tables. See docs/reference/files.md."""

import dataclasses
import itertools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from specjax.encoding import MARK, decode
from specjax.errors import RequestError, brief
from specjax.paths import expand
from specjax.text.tables import lines_of, mark_inside_line, read_table

MAX_FILE_BYTES = 2**30

_TABLES, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_TEXT_COLUMNS, _JSON_COLUMNS = ("prompt", "text"), ("turns", "messages", "conversations")
_SAVE_AS = "save it in UTF-8, as text, CSV or JSON"
_MARKS_AT_LINE_START = re.compile(f"^{MARK}+", re.MULTILINE)
_STRING_OR_MARK = re.compile(rf'"(?:[^"\\\n]++|\\.)*+"?|({MARK})')

type FileEntry = tuple[str, Any]  # the words that tell a user where it is, and its value


@dataclasses.dataclass(frozen=True, slots=True)
class Question:
    turns: tuple[str, ...]  # what the user says, turn by turn
    category: str = "all"


def read_text(path: Path) -> str:
    """A file in any Unicode encoding, with its line ends made plain."""
    return _without_marks(_read(path))


def read_stream(stream: IO[bytes], name: object) -> str:
    return _without_marks(_read_stream(stream, name))


def read_json(path: Path) -> Any:
    return _parse(read_text(path), path, 1)


def read_prompts(path: Path) -> list[Question]:
    """The suffix decides the format. An entry is a string, or has a "prompt" or "turns"."""
    if has_entries(path):
        questions = [as_question(entry, where) for where, entry in read_entries(path)]
    else:
        questions = list(_line_prompts(read_text(path), path))
    if not questions:
        raise RequestError(f"{path} holds no prompts")
    return questions


def has_entries(path: Path) -> bool:
    return path.suffix.lower() in _TABLES + _JSON


def read_entries(path: Path) -> Iterator[FileEntry]:
    """Each row of a table, or each entry of a JSON or JSON Lines file. The names of fields are in lower case."""
    if path.suffix.lower() in _TABLES:
        yield from _rows(_read(path), path)
        return
    numbers = itertools.count(1)
    for line, text in _json_files(_read(path)):
        is_whole = (path.suffix.lower() == ".json" or text.startswith("[")) and not _is_json_lines(text)
        for where, entry in _items(text, path, line, numbers) if is_whole else _lines(text, path, line):
            yield where, _lower_case(entry, where) if isinstance(entry, dict) else entry


def as_question(entry: Any, where: str) -> Question:
    fields = entry if isinstance(entry, dict) else {"prompt": entry}
    turns = fields.get("turns", [fields.get("prompt")])
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, str) for turn in turns):
        raise RequestError(f'{where}: expected a string, or an entry with a "prompt" or a list of "turns"')
    if not all(turns):
        raise RequestError(f"{where}: the prompt is empty")
    return Question(tuple(turns), str(fields.get("category", "")).strip() or "all")


def _read(path: Path) -> str:
    try:
        with expand(path).open("rb") as file:
            _check_size(os.fstat(file.fileno()).st_size, path)
            return _read_stream(file, path)
    except OSError as error:
        raise RequestError(f"Cannot read {path}: {error.strerror}") from error


def _read_stream(stream: IO[bytes], name: object) -> str:
    text = _plain_line_ends(decode(_bytes_of(stream, name), name, RequestError))
    if (nul := text.find("\0")) >= 0:
        line = text.count("\n", 0, nul) + 1
        raise RequestError(f"{name}, line {line}: a NUL character is not text; {_SAVE_AS}")
    return text


def _bytes_of(stream: IO[bytes], name: object) -> bytes:
    data = stream.read(MAX_FILE_BYTES + 1)
    _check_size(len(data), name)
    return data


def _check_size(size: int, name: object) -> None:
    if size > MAX_FILE_BYTES:
        raise RequestError(f"{name} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB; split it")


def _plain_line_ends(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _without_marks(text: str) -> str:
    return _MARKS_AT_LINE_START.sub("", text) if MARK in text else text


def _line_prompts(text: str, path: Path) -> Iterator[Question]:
    for number, line in enumerate(lines_of(text), 1):
        # A file that lacks its last line break may have been followed by an empty one, or by a blank line.
        prompt = line.removesuffix("\n").rstrip(MARK)
        if MARK in prompt:
            raise mark_inside_line(path, number)
        if prompt.strip():
            yield Question((prompt,))


def _rows(text: str, path: Path) -> Iterator[FileEntry]:
    for line, cells in read_table(text, path, _TEXT_COLUMNS + _JSON_COLUMNS):
        parsed = {name: _parse(cells[name], path, line) for name in (*_JSON_COLUMNS, "tools") if name in cells}
        if not cells.keys() & {*_TEXT_COLUMNS, *_JSON_COLUMNS}:
            raise RequestError(f"{path}, line {line}: the prompt or text is empty")
        yield f"{path}, line {line}", cells | parsed


def _json_files(text: str) -> Iterator[tuple[int, str]]:
    """The first line and the text of each file that was joined. A byte-order mark inside a string is text."""
    marks = (match.start() for match in _STRING_OR_MARK.finditer(text) if match[1]) if MARK in text else ()
    line = 1
    for mark, end in itertools.pairwise(itertools.chain([-1], marks, [len(text)])):
        part = text[mark + 1 : end]
        if part and not part.isspace():
            yield line, part
        line += part.count("\n")


def _is_json_lines(text: str) -> bool:
    """Many data sets are JSON Lines under the name .json: more follows a first line that is a whole value."""
    lines = (line for line in lines_of(text) if not line.isspace())
    first = next(lines)
    if next(lines, None) is None:
        return False
    try:
        json.loads(first)
    except (ValueError, RecursionError):
        return False
    return True


def _items(text: str, path: Path, first_line: int, numbers: Iterator[int]) -> Iterator[FileEntry]:
    value = _parse(text, path, first_line)
    for entry in value if isinstance(value, list) else [value]:
        yield f"{path}, entry {next(numbers)}", entry


def _lines(text: str, path: Path, first_line: int) -> Iterator[FileEntry]:
    for number, line in enumerate(lines_of(text), first_line):
        if not line.isspace():
            yield f"{path}, line {number}", _parse(line.removesuffix("\n"), path, number)


def _parse(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise RequestError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON ({error.msg})") from error
    except (ValueError, RecursionError) as error:
        raise RequestError(f"{path}, line {first_line}: this JSON is too large to read ({brief(error, 60)})") from error


def _lower_case(entry: dict[str, Any], where: str) -> dict[str, Any]:
    """A null counts as missing, because exports from a table give every entry all of its columns."""
    names = [name.strip().lower() for name, value in entry.items() if value is not None]
    if len(set(names)) < len(names):
        raise RequestError(f"{where}: two of its fields have the same name, but for letter case")
    return {name.strip().lower(): value for name, value in entry.items() if value is not None}
