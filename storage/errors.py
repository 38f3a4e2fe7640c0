"""Database faults, in words that say what to do."""

import os
import sqlite3

from ..models.base.errors import InputError, MeshplanError

ELSEWHERE = "choose another database with --db or MESHPLAN_DB"
LOCKED = "another program keeps the database locked. End its transaction, then try again."
_NO_SPACE = f"Nothing was changed. Free some space, or {ELSEWHERE}."
_NO_ACCESS = f"Check the permissions of the file and of its folder, or {ELSEWHERE}."
_SQLITE_FAULTS = {
    sqlite3.SQLITE_FULL: f"the disk is full. {_NO_SPACE}",
    sqlite3.SQLITE_IOERR: f"the disk failed a read or a write; it may be full or over quota. {_NO_SPACE}",
    sqlite3.SQLITE_READONLY: f"the database or its folder is read-only. {_NO_ACCESS}",
    sqlite3.SQLITE_CANTOPEN: f"cannot open or create the database; its folder may be read-only. {_NO_ACCESS}",
    sqlite3.SQLITE_BUSY: LOCKED,
    sqlite3.SQLITE_CORRUPT: f"the database is damaged. Restore a backup, or {ELSEWHERE}.",
}


class StoreError(MeshplanError):
    """The database could not be read or written."""


class NoSpaceError(StoreError):
    """The disk is full, or refused a write as it does over a quota."""


class NotFoundError(InputError):
    """No stored record has this id."""


def not_our_database(label: str, problem: str) -> InputError:
    return InputError(problem, file=label, fix=f"It was left as it is; {ELSEWHERE}.")


def sqlite_code(cause: BaseException | None) -> int:
    """SQLite's primary result code; 0 for any other error."""
    return getattr(cause, "sqlite_errorcode", 0) & 0xFF


def explain_fault(label: str, cause: BaseException | None) -> MeshplanError:
    """`cause` is the driver's own error."""
    code = sqlite_code(cause)
    if code == sqlite3.SQLITE_NOTADB:
        return not_our_database(label, "this file is not a database")
    if code == sqlite3.SQLITE_BUSY and os.access(f"{label}.lock", os.F_OK):
        return StoreError(f"{label}: {LOCKED} If none is running on any machine, remove the folder {label}.lock.")
    kind = NoSpaceError if code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR) else StoreError
    return kind(f"{label}: {_SQLITE_FAULTS.get(code) or first_line(cause)}")


def first_line(cause: BaseException | None) -> str:
    return str(cause).strip().partition("\n")[0]
