"""Files as text, however they were saved."""

import codecs
import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import BinaryIO, cast

from charset_normalizer import from_bytes

from ..base.errors import InputError
from ..base.limits import MAX_DATA_BYTES, check_limit
from ..base.messages import located

PathLike = str | os.PathLike[str]

# Among all encodings, a short file's one accent is often misread. Windows-1256 has a character for every byte, so a
# file in any other Windows code page still gives its ASCII keys and numbers.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1256"]
_GZIP = b"\x1f\x8b"
_CONTAINERS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    _GZIP: "a gzip archive",
}
_SAVE_AS_TEXT = "Save it as plain text in UTF-8; from a spreadsheet, as CSV."
_CODE_FENCE = re.compile(r"^```\w*+ *+$", re.MULTILINE)
_COLOURS = re.compile(r"(?:\x1b|\^\[|#033|\u241b|\ufffd)\[[\d;?]{0,20}+[A-Za-z]")  # as sent, and as pasted
_PIECE_BYTES = 2**16


def read_text(path: PathLike, max_bytes: int = MAX_DATA_BYTES) -> str:
    """The file's text, with "\\n" for every line ending."""
    with opened(path) as file:
        return decode_text(_read_at_most(file, max_bytes))


def read_start(path: PathLike, max_bytes: int) -> str:
    with opened(path) as file:
        return next(text_blocks(file, max_bytes), "")


def text_blocks(file: BinaryIO, block_bytes: int) -> Iterator[str]:
    """A log of any size, in blocks that end where a line does. The stray bytes that crashes leave are no error."""
    if isinstance(file, io.BufferedReader) and file.peek(2).startswith(_GZIP):
        file = cast(BinaryIO, gzip.GzipFile(fileobj=file))
    data, rest = file.read(block_bytes), ""
    _refuse_containers(data)
    match = from_bytes(data[:_PIECE_BYTES], cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False).best()
    wide = match is not None and match.encoding.startswith(("utf_16", "utf_32")) and data.count(0) > len(data) / 8
    decoder = codecs.getincrementaldecoder(match.encoding if match and wide else "utf_8")(errors="replace")
    while data:
        text, data = rest + _with_plain_lines(decoder.decode(data)).replace("\0", ""), file.read(block_bytes)
        end = (text.rfind("\n") + 1 or len(text)) if data else len(text)
        rest = text[end:]
        yield text[:end]


@contextmanager
def opened(path: PathLike) -> Iterator[BinaryIO]:
    with located(file=os.fspath(path)):
        try:
            with _open(path) as file:
                yield file
        except FileNotFoundError:
            raise InputError("no such file", fix="Check the path.") from None
        except IsADirectoryError:
            raise InputError("this is a folder", fix="Name a file in it.") from None
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _open(path: PathLike) -> BinaryIO:
    try:
        return Path(os.path.expanduser(path)).open("rb")  # noqa: PTH111 (Path's raises on unknown users)
    except ValueError as error:
        raise InputError(f"cannot be read: {error}") from None


def _read_at_most(file: BinaryIO, max_bytes: int) -> bytes:
    pieces, size = [], 0
    stated_size = os.fstat(file.fileno()).st_size  # a pipe has none
    while max(size, stated_size) <= max_bytes and (piece := file.read(_PIECE_BYTES)):
        pieces.append(piece)
        size += len(piece)
    check_limit(max(size, stated_size), max_bytes, "bytes in such a file")
    return b"".join(pieces)


def _refuse_containers(data: bytes) -> None:
    for signature, kind in _CONTAINERS.items():
        if data.startswith(signature):
            raise InputError(f"this is {kind}, not text", fix=_SAVE_AS_TEXT)


def _with_plain_lines(text: str) -> str:
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")  # joined files have marks in the middle


def decode_text(data: bytes) -> str:
    _refuse_containers(data)
    # No threshold: a table of numbers or a line of JSON looks like noise to a detector that is made for prose.
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError("this holds NUL bytes, so it is not text in one encoding", fix=_SAVE_AS_TEXT)
    return plain_text(text)


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text) if any(sign in text for sign in ("\x1b", "[0m", "[39m")) else text


def plain_text(text: str) -> str:
    text = _with_plain_lines(text)
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text  # pasted from Markdown
