"""CSV as spreadsheets save it: any usual delimiter, a title above the header, blank rows, decimal commas."""

import csv
import io
import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..base.errors import InputError
from ..base.limits import MAX_KEYS, check_limit
from ..base.messages import shown
from ..base.scalars import DecimalMark, key_name

_DELIMITERS = ",;\t|"
_BRACKETS = str.maketrans("()[]", "    ")
_HEADER_SEARCH_LINES = 50
_HEADER_SEARCH_CHARACTERS = 2**16
_EVIDENT_DECIMAL = re.compile(r"(?![1-9][0-9]{0,2}[.,][0-9]{3}$)[0-9]+([.,])[0-9]+")  # 1,234 shows nothing


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by column name, without the empty ones


class Table(NamedTuple):
    columns: list[str]
    rows: list[Row]
    decimal_mark: DecimalMark


def parse_table(text: str, is_known_column: Callable[[str], bool]) -> Table:
    """The header is the line, near the top, that names the most known columns."""
    lines = text.split("\n")
    start, delimiter = _find_header(lines, is_known_column)
    records = _records("\n".join(lines[start:]), delimiter, first_line=start + 1)
    header = [_column_name(cell) for cell in next(records)[1]]
    columns = [name for name in header if name]
    check_limit(len(columns), MAX_KEYS, "columns")
    for name in columns:
        if columns.count(name) > 1:
            raise InputError(f"two columns are called {shown(name)}", fix="Keep one.")
    rows = [
        _row(line, header, cells)
        for line, cells in records
        if any(cells) and not cells[0].startswith("# ") and not _repeats(header, cells)
    ]
    return Table(columns, rows, _decimal_mark(rows, delimiter, set(filter(is_known_column, columns))))


def _find_header(lines: list[str], is_known_column: Callable[[str], bool]) -> tuple[int, str]:
    best_known, best = 1, None
    for (index, line), delimiter in itertools.product(enumerate(lines[:_HEADER_SEARCH_LINES]), _DELIMITERS):
        cells = line[:_HEADER_SEARCH_CHARACTERS].split(delimiter)[:MAX_KEYS]
        known = sum(is_known_column(name) for name in set(map(_column_name, cells)))
        if known > best_known:
            best_known, best = known, (index, delimiter)
    if best is None:
        raise InputError(f"no header in the first {_HEADER_SEARCH_LINES} lines", fix="Name the columns in one row.")
    return best


def _column_name(cell: str) -> str:
    """`Step time (s)` is step_time_s."""
    return key_name(cell.translate(_BRACKETS))


def _records(text: str, delimiter: str, first_line: int) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    line, last_line = first_line, text.count("\n")
    try:
        for cells in reader:
            if cells and "\n" in cells[-1] and reader.line_num >= last_line and text.count('"') % 2:
                raise InputError(f"a quote that opens on line {line} is never closed")
            yield line, [cell.strip() for cell in cells]
            line = first_line + reader.line_num
    except csv.Error as error:
        raise InputError(f"not valid CSV at line {line}: {error}", fix="Check its quotes.") from None


def _repeats(header: list[str], cells: list[str]) -> bool:
    """Files that were joined repeat their header."""
    return len(cells) == len(header) and all(
        _column_name(cell) == name for cell, name in zip(cells, header, strict=True)
    )


def _row(line: int, header: list[str], cells: list[str]) -> Row:
    if any(cells[len(header) :]):
        fix = "Quote values that hold the delimiter, such as 1,024."
        raise InputError(f"line {line} has {len(cells)} cells, and the header has {len(header)}", fix=fix)
    return Row(line, {name: cell for name, cell in zip(header, cells, strict=False) if name and cell})


def _decimal_mark(rows: list[Row], delimiter: str, columns: set[str]) -> DecimalMark:
    cells = (cell for row in rows for name, cell in row.cells.items() if name in columns)
    marks = {match[1] for cell in cells if (match := _EVIDENT_DECIMAL.fullmatch(cell))}
    if len(marks) == 1:
        return "," if "," in marks else "."
    return "," if delimiter == ";" and not marks and not _has_points(rows, columns) else None


def _has_points(rows: list[Row], columns: set[str]) -> bool:
    return any(re.fullmatch(r"[0-9]+\.[0-9]+", row.cells.get(name, "")) for row in rows for name in columns)
