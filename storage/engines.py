"""What differs between SQLite and PostgreSQL in connecting and locking."""

import os
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self, TypeVar

from sqlalchemy import URL, Connection, Engine, QueuePool, StaticPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError

from ..models.base.errors import InputError
from .errors import StoreError, sqlite_code
from .location import Location
from .mounts import mount_of

T = TypeVar("T")

LOCK_WAIT_S = 60.0
_DEAF_WAIT_S = 0.2
CONNECT_WAIT_S = 10
_POSTGRES_WRITE_LOCK = int.from_bytes(b"meshplan", "big")  # any number that other programs are unlikely to choose


def make_engine(location: Location | None, *, sealed: bool = False) -> Engine:
    """None gives an empty database in memory. A `sealed` file is only read, without locks or files beside it."""
    if location is None:
        return create_engine("sqlite://", creator=lambda: _connect_sqlite(":memory:"), poolclass=StaticPool)
    if isinstance(location, Path):
        return create_engine(
            "sqlite://",
            creator=lambda: _connect_sqlite(_sqlite_uri(location, sealed=sealed)),
            poolclass=QueuePool,
            max_overflow=-1,
        )
    url = _postgres_url(location)
    query = {"connect_timeout": str(CONNECT_WAIT_S), **url.query}
    try:
        return create_engine(url.set(drivername="postgresql+psycopg", query=query), pool_pre_ping=True)
    except ImportError:
        raise StoreError("PostgreSQL needs psycopg. Install it with: pip install 'meshplan[postgres]'") from None


def label_of(location: Location) -> str:
    """For messages: never with a password."""
    return str(location) if isinstance(location, Path) else _postgres_url(location).set(query={}).render_as_string()


def begin(connection: Connection, *, write: bool) -> None:
    """Writers take one lock up front, so they queue instead of deadlocking and may check before they insert."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
    elif write:
        connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({_POSTGRES_WRITE_LOCK})")
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")


def use_write_ahead_log(connection: Connection, location: Location) -> None:
    """Lets readers run beside a writer. It rests on shared memory, which machines on a network do not have."""
    if isinstance(location, Path) and not mount_of(location).is_network:
        connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()


def leave_write_ahead_log(path: Path, our_table: str) -> None:
    """For a database that release 0.1 made on a network, or that was copied there. One in use waits for next time."""
    if mount_of(path).is_network and path.exists() and not is_read_only(path):
        with suppress(sqlite3.Error), closing(sqlite3.connect(_sqlite_uri(path), uri=True, timeout=0)) as connection:
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # the log is then read without shared memory
            if connection.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (our_table,)).fetchall():
                connection.execute("PRAGMA journal_mode = DELETE")


def is_read_only(path: Path) -> bool:
    real = Path(os.path.realpath(path))
    return os.access(real, os.R_OK) and not (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK))


def is_complete(path: Path) -> bool:
    """No log beside it holds a transaction, so the file can be read alone."""
    logs = (f"{os.path.realpath(path)}-{kind}" for kind in ("wal", "journal"))
    return not any(os.access(log, os.F_OK) and Path(log).stat().st_size for log in logs)


def _patiently(attempt: Callable[[], T]) -> T:
    """SQLite's own wait for a lock is deaf to Ctrl-C, so it is kept short and repeated."""
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            return attempt()
        except sqlite3.OperationalError as error:
            if sqlite_code(error) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)  # for some locks SQLite does not wait at all


class _PatientCursor(sqlite3.Cursor):
    def execute(self, *args: Any) -> Self:
        return _patiently(partial(super().execute, *args))


class _PatientConnection(sqlite3.Connection):
    def cursor(self, factory: Any = _PatientCursor) -> Any:
        return super().cursor(factory)

    def commit(self) -> None:
        _patiently(super().commit)


def _connect_sqlite(uri: str) -> sqlite3.Connection:
    # isolation_level=None: `begin` opens transactions, as the driver's own would leave DDL and reads outside them.
    connection = sqlite3.connect(
        uri, uri=True, timeout=_DEAF_WAIT_S, isolation_level=None, check_same_thread=False, factory=_PatientConnection
    )
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def _sqlite_uri(path: Path, *, sealed: bool = False) -> str:
    # Reading in WAL mode creates files beside the database. Where we cannot, a complete file is read as it lies.
    if sealed or (not os.access(Path(os.path.realpath(path)).parent, os.W_OK) and is_complete(path)):
        return f"{path.as_uri()}?mode=ro&immutable=1"
    # This kind of lock is a folder beside the file, which every machine sees.
    return path.as_uri() + ("" if mount_of(path).locks_reach_others else "?vfs=unix-dotfile")


def _postgres_url(location: str) -> URL:
    try:
        return make_url(location)
    except (ArgumentError, ValueError):
        fix = "Write it as postgresql://USER@HOST:PORT/DATABASE."
        raise InputError("cannot read the URL", field="db", fix=fix) from None
