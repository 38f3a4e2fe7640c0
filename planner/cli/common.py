"""What all commands share: options, exit codes, and one look.

Results go to stdout; progress, notes and errors to stderr. Text is never read as Rich markup.
"""

import csv
import json
import os
import re
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from itertools import zip_longest
from types import SimpleNamespace
from typing import Annotated, Any

import typer
from rich.cells import cell_len
from rich.color import ColorSystem
from rich.console import Console
from rich.style import Style

from ...models.base.errors import InputError
from ...storage.location import is_absent, locate

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_NOTHING_FITS = 3
MISSING = "-"

DbOption = Annotated[
    str | None,
    typer.Option(
        "--db",
        metavar="PATH_OR_URL",
        help="An SQLite file or a postgresql:// URL. Default: MESHPLAN_DB, else your data folder.",
        show_default=False,
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]
CsvOption = Annotated[bool, typer.Option("--csv", help="Print CSV.")]

_COLUMN_GAP = "  "
_NARROWEST_WRAPPED_COLUMN = 16
_DEEPEST_INDENT = 6
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]")
_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@]")


def refuse_two_formats(as_csv: bool, as_json: bool) -> None:
    if as_csv and as_json:
        raise InputError("--csv and --json exclude each other", fix="Give one of them.")


def note_missing_database(db: str | None) -> None:
    """A missing file reads as an empty database, which must not hide a mistyped path."""
    if is_absent(location := locate(db)):
        print_note(f"there is no database at {location} yet")


def write(text: str) -> None:
    """To stdout, at once. When the reader has left, as `head` does, the program ends quietly."""
    encoding = sys.stdout.encoding or "utf-8"
    try:
        sys.stdout.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()
    except OSError as error:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python's own last flush fails again
        if isinstance(error, BrokenPipeError):
            sys.exit(0)
        print_error(f"cannot write the output: {error.strerror}")
        sys.exit(EXIT_FAILED)


def print_json(document: Any, *, one_line: bool = False) -> None:
    """Pydantic values and times may stand anywhere in `document`."""
    write(json.dumps(document, indent=None if one_line else 2, allow_nan=False, default=_as_json) + "\n")


def csv_text(rows: Iterable[Sequence[Any]]) -> str:
    """Text that a spreadsheet would run as a formula gets an apostrophe in front. Numbers stay numbers."""
    lines: list[str] = []
    defused = ([f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell for cell in row] for row in rows)
    csv.writer(SimpleNamespace(write=lines.append)).writerows(defused)
    # Its own line ending makes the writer quote both CR and LF; ours suits pipes and files opened as text.
    return "".join(line.removesuffix("\r\n") + "\n" for line in lines)


def print_text(text: str = "", style: str | None = None) -> None:
    """Prose on stdout, wrapped to the terminal. A line that starts with "- " wraps as an item of a list."""
    console = Console()
    lines = ("\n".join(_wrapped(line, console.width, "  " * line.startswith("- "))) for line in text.split("\n"))
    write(_styled(console, "\n".join(lines), style) + "\n")


def print_heading(text: str) -> None:
    print_text(text, "bold")


def print_note(text: str) -> None:
    _to_stderr("note:", "cyan", text)


def print_warning(text: str) -> None:
    _to_stderr("warning:", "yellow", text)


def print_error(text: str) -> None:
    _to_stderr("error:", "bold red", text)


def print_table(
    headers: Sequence[str],
    rows: Iterable[Sequence[str]],
    *,
    left: Sequence[int] = (0,),
    wrap: int | None = None,
    below: int | None = None,
) -> None:
    """Columns are right-aligned but for those in `left`. A header may hold a newline; there may be no headers.

    No cell is ever cut, as Rich's tables would. In a table that is too wide, column `below` moves to a line of its own
    under each row, and column `wrap` folds at spaces. Past that the table runs wide.
    """
    console = Console()
    head = [header.split("\n") for header in headers]
    body = [[_printable(cell).split("\n") for cell in row] for row in rows]
    widths, under = _widths([head, *body]), [""] * len(body)
    spare = console.width - sum(widths) - len(_COLUMN_GAP) * (len(widths) - 1)
    if spare < 0 and below is not None:
        indent = " " * min(widths[0] + len(_COLUMN_GAP), _DEEPEST_INDENT)
        lines = (_wrapped(" ".join(row.pop(below)), console.width - len(indent)) for row in body)
        under = ["".join(f"{indent}{line}\n" for line in own) for own in lines]
        del head[below]
        left = [column - (column > below) for column in left if column != below]
    elif spare < 0 and wrap is not None:
        for row in body:
            row[wrap] = _wrapped(" ".join(row[wrap]), max(widths[wrap] + spare, _NARROWEST_WRAPPED_COLUMN))
    widths = _widths([head, *body])
    if head:
        write(_styled(console, _aligned(head, widths, left), "bold") + "\n")
    write("".join(_aligned(row, widths, left) + "\n" + more for row, more in zip(body, under, strict=True)))


def print_facts(facts: Iterable[tuple[str, str]]) -> None:
    """Names beside their values."""
    print_table([], facts, left=(0, 1), wrap=1)


def number(value: float | None, digits: int = 3) -> str:
    """At least `digits` significant digits, with thousands separators: 0.0123, 12.3, 1,234,567."""
    if value is None:
        return MISSING
    exponent = int(f"{value:.{digits - 1}e}".partition("e")[2] or 0)
    return f"{value:,.{max(digits - 1 - exponent, 0)}f}" if value else "0"


def percent(fraction: float | None) -> str:
    return MISSING if fraction is None else f"{fraction:.1%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


@contextmanager
def progress_bar(*, show: bool = True) -> Iterator[Callable[[str, int, int], None]]:
    """Yields `update(phase, done, total)`. It draws on stderr, with the time left, and only on a terminal."""
    console = Console(stderr=True)
    if not (show and console.is_terminal):
        yield lambda phase, done, total: None
        return
    from rich import progress

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("starting", total=None)
        yield lambda phase, done, total: bar.update(task, description=phase, completed=done, total=total or None)


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime):
        return value.isoformat()
    return value.model_dump(mode="json")


def _printable(text: str) -> str:
    """A name must not be able to send the terminal commands."""
    return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], text)


def _wrapped(text: str, width: int, indent: str = "") -> list[str]:
    return textwrap.wrap(text, max(width, 1), subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)


def _styled(console: Console, text: str, style: str | None) -> str:
    plain = not console.color_system or console.no_color or console.legacy_windows
    return Style.parse(style or "none").render(_printable(text), color_system=None if plain else ColorSystem.STANDARD)


def _to_stderr(label: str, style: str, text: str) -> None:
    print(_styled(Console(stderr=True), label, style), _printable(text), file=sys.stderr, flush=True)


def _widths(rows: Iterable[list[list[str]]]) -> list[int]:
    columns = zip_longest(*rows, fillvalue=[""])
    return [max((cell_len(line) for cell in column for line in cell), default=0) for column in columns]


def _aligned(row: list[list[str]], widths: list[int], left: Sequence[int]) -> str:
    def pad(index: int, text: str) -> str:
        space = " " * (widths[index] - cell_len(text))
        return text + space if index in left else space + text

    lines = zip_longest(*row, fillvalue="")
    return "\n".join(_COLUMN_GAP.join(pad(*cell) for cell in enumerate(line)).rstrip() for line in lines)
