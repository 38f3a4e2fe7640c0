"""Files as text, however they were saved."""

import codecs
import os
import re
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from .limits import MAX_DATA_BYTES, check_limit
from .messages import located

PathLike = str | os.PathLike[str]

_BYTE_ORDER_MARKS = (  # UTF-32's marks begin with UTF-16's, so they come first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_CONTAINERS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "a gzip archive",
}
_SAVE_AS_TEXT = "Save it as plain text in UTF-8; from a spreadsheet, as CSV."
_CODE_FENCE = re.compile(r"^```\w*+ *+$", re.MULTILINE)
_PIECE_BYTES = 2**16
_SNIFFED_BYTES = 256


def read_text(path: PathLike, max_bytes: int = MAX_DATA_BYTES) -> str:
    """The file's text, with "\\n" for every line ending."""
    with located(file=os.fspath(path)):
        try:
            with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111 (Path's raises on unknown users)
                data = _read_at_most(file, max_bytes)
        except InputError:
            raise
        except FileNotFoundError:
            raise InputError("no such file", fix="Check the path.") from None
        except IsADirectoryError:
            raise InputError("this is a folder", fix="Name a file in it.") from None
        except (OSError, ValueError) as error:
            raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}") from None
        return decode_text(data)


def _read_at_most(file: BinaryIO, max_bytes: int) -> bytes:
    pieces, size = [], 0
    stated_size = os.fstat(file.fileno()).st_size  # a pipe has none
    while max(size, stated_size) <= max_bytes and (piece := file.read(_PIECE_BYTES)):
        pieces.append(piece)
        size += len(piece)
    check_limit(max(size, stated_size), max_bytes, "bytes in such a file")
    return b"".join(pieces)


def decode_text(data: bytes) -> str:
    """Reads UTF-8, UTF-16 and UTF-32, and what is none of these as Windows-1252."""
    for signature, kind in _CONTAINERS.items():
        if data.startswith(signature):
            raise InputError(f"this is {kind}, not text", fix=_SAVE_AS_TEXT)
    encoding = _evident_encoding(data)
    try:
        text = data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        if encoding:
            raise InputError(f"broken {encoding.upper()} at byte {error.start}", fix=_SAVE_AS_TEXT) from None
        text = data.decode("cp1252", errors="replace")
    if "\0" in text:
        raise InputError("this holds NUL bytes, so it is not text in one encoding", fix=_SAVE_AS_TEXT)
    # Files that were joined have marks in the middle too; old Windows tools end a file with Ctrl-Z.
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text  # pasted from Markdown


def _evident_encoding(data: bytes) -> str | None:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return encoding
    head = data[:_SNIFFED_BYTES]
    for offset, encoding in ((1, "utf-16-le"), (0, "utf-16-be")):
        if head[offset::2].count(0) > len(head) // 4:  # the high bytes of mostly ASCII text
            return encoding
    return None
