"""CSV as spreadsheets save it: with any of the usual delimiters, and perhaps a title above the header."""

import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterable, Iterator

from specjax.encoding import MARK
from specjax.errors import RequestError

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for one column, in which a spreadsheet quotes only the delimiter of its own locale
_HEADER_WITHIN = 30  # lines
_LINE = re.compile(r"[^\n]*\n|[^\n]+")

type CsvRow = tuple[int, list[str]]  # its first line, and its cells


@dataclasses.dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    columns: list[str]


def read_table(text: str, name: object, wanted: Collection[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row's first line, and its cells that are not blank. The header is the line that names a `wanted` column."""
    for first_line, header, table in _tables(text, name, wanted):
        named = [column for column in header.columns if column]
        if len(set(named)) < len(named):
            raise RequestError(f"{name}, line {header.line}: two columns have the same name")
        lines = (line.lstrip(MARK) for line in lines_of(table))
        *above, _ = itertools.islice(lines, header.line - first_line + 1)
        titles = [_cells(line, header.delimiter) for line in above]
        rows = _split(lines, header.line + 1, header.delimiter, name)
        for (line, cells), columns in _under_headers(rows, header.columns, titles):
            filled = {index: cell for index, cell in enumerate(cells) if cell.strip()}
            # Blank cells may trail, but a cell too many or too few shifts the others into the wrong columns.
            if max(filled) >= len(columns) or len(cells) < len(columns):
                raise RequestError(
                    f"{name}, line {line}: this row has {len(cells)} cells and the header has {len(columns)}; "
                    f"give every column a cell, and put quotes around text that holds {header.delimiter!r}"
                )
            yield line, {columns[index]: cell for index, cell in filled.items()}


def lines_of(text: str) -> Iterator[str]:
    """With their ends, and one at a time: as a list, short lines take many times the text's memory."""
    return (match[0] for match in _LINE.finditer(text))


def _tables(text: str, name: object, wanted: Collection[str]) -> Iterator[tuple[int, _Header, str]]:
    """The first line, header and text of each file that was joined: a byte-order mark, with a header after it."""
    pieces = re.finditer(f"[^{MARK}]+", text)
    first = next(pieces, None)
    if first is None or (header := _find_header(first[0], 1, name, wanted)) is None:
        raise RequestError(f"{name}, line 1: expected a header row with one of the columns {', '.join(wanted)}")
    start = 0
    first_line = 1
    line = 1
    for before, piece in itertools.pairwise(itertools.chain([first], pieces)):
        line += text.count("\n", before.start(), before.end())
        if (found := _find_header(piece[0], line, name, wanted)) is None:
            continue
        if text[before.end() - 1] != "\n" and (found.line, found.columns) != (line, header.columns):
            raise mark_inside_line(name, line)
        yield first_line, header, text[start : before.end()]
        start = piece.start()
        first_line = line
        header = found
    yield first_line, header, text[start:]


def mark_inside_line(name: object, line: int) -> RequestError:
    return RequestError(
        f"{name}, line {line}: a byte-order mark (U+FEFF) is inside this line; "
        "if two files were joined there, end the first with a line break, or else delete the mark"
    )


def _find_header(text: str, first_line: int, name: object, wanted: Collection[str]) -> _Header | None:
    lines = enumerate(itertools.islice(lines_of(text), _HEADER_WITHIN), first_line)
    top = [_Header(number, *_guess(line)) for number, line in lines if line.strip()]
    found = [guess for guess in top if any(column in wanted for column in guess.columns)]
    if not found:
        return None
    header = found[0]
    following = next((guess for guess in top if guess.line > header.line), None)
    if following and following in found and len(header.columns) == 1 < len(following.columns):
        raise RequestError(
            f"{name}, line {following.line}: this or line {header.line} could be the header; "
            f"delete line {header.line} if it is a title, or else put this one in quotes"
        )
    return header


def _under_headers(
    rows: Iterable[CsvRow], header: list[str], titles: list[list[str]]
) -> Iterator[tuple[CsvRow, list[str]]]:
    """Each row that is not blank, with its columns. Files that were joined repeat their title and their header."""
    columns = _trimmed(header)
    names = sorted(columns)
    held: list[CsvRow] = []  # like the title, and so a title if the header follows
    for row in rows:
        as_header = _trimmed(_as_header(row[1]))
        if not as_header:
            continue
        if sorted(as_header) == names:
            columns = as_header
            held = []
        else:
            held.append(row)
        if row[1] not in titles:
            yield from ((each, columns) for each in held)
            held = []
    yield from ((each, columns) for each in held)


def _trimmed(columns: list[str]) -> list[str]:
    """Without the blank ones that trail."""
    return columns[: max((index + 1 for index, column in enumerate(columns) if column), default=0)]


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True), [])


def _guess(line: str) -> tuple[str, list[str]]:
    """The delimiter that makes the most columns of a line, and those columns."""
    splits = {each: _cells(line, each) for each in _DELIMITERS}
    delimiter = max(splits, key=lambda each: len(splits[each]))
    return delimiter if len(splits[delimiter]) > 1 else _NO_DELIMITER, _as_header(splits[delimiter])


def _as_header(cells: list[str]) -> list[str]:
    return [cell.strip().lower() for cell in cells]


def _split(lines: Iterable[str], first_line: int, delimiter: str, name: object) -> Iterator[CsvRow]:
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = first_line + reader.line_num
        usual = csv.field_size_limit(2**31 - 1)  # a long prompt passes the default, which is one for the whole process
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise RequestError(
                f'{name}, line {line}: not valid CSV ({error}); inside a quoted cell, write each " as ""'
            ) from error
        finally:
            csv.field_size_limit(usual)
        if cells is None:
            return
        yield line, cells
