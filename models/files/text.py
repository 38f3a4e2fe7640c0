"""Files as text, however they were saved."""

import os
import re
from math import inf
from pathlib import Path
from typing import BinaryIO

from charset_normalizer import from_bytes

from ..base.errors import InputError
from ..base.limits import MAX_DATA_BYTES, check_limit
from ..base.messages import located

PathLike = str | os.PathLike[str]

# Among all encodings, a short file's one accent is often misread. Windows-1256 has a character for every byte, so a
# file in any other Windows code page still gives its ASCII keys and numbers.
_ENCODINGS = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252", "cp1256"]
_CONTAINERS = {
    b"PK\x03\x04": "a workbook or a zip archive",
    b"\xd0\xcf\x11\xe0": "an Office document",
    b"\x1f\x8b": "a gzip archive",
}
_SAVE_AS_TEXT = "Save it as plain text in UTF-8; from a spreadsheet, as CSV."
_CODE_FENCE = re.compile(r"^```\w*+ *+$", re.MULTILINE)
_PIECE_BYTES = 2**16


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
    for signature, kind in _CONTAINERS.items():
        if data.startswith(signature):
            raise InputError(f"this is {kind}, not text", fix=_SAVE_AS_TEXT)
    # No threshold: a table of numbers or a line of JSON looks like noise to a detector that is made for prose.
    match = from_bytes(data, cp_isolation=_ENCODINGS, threshold=inf, preemptive_behaviour=False).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError("this holds NUL bytes, so it is not text in one encoding", fix=_SAVE_AS_TEXT)
    text = text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")  # joined files have marks in the middle
    return _CODE_FENCE.sub("", text) if text.lstrip().startswith("```") else text  # pasted from Markdown
