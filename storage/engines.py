"""What differs between SQLite and PostgreSQL in connecting and locking."""

import os
import sqlite3
import time
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, QueuePool, StaticPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, OperationalError

from ..models.base.errors import InputError
from .errors import StoreError, sqlite_code
from .location import Location

LOCK_WAIT_S = 60.0
CONNECT_WAIT_S = 10
_POSTGRES_WRITE_LOCK = int.from_bytes(b"meshplan", "big")  # any number that other programs are unlikely to choose


def make_engine(location: Location | None) -> Engine:
    """None gives an empty database in memory."""
    if location is None:
        return create_engine("sqlite://", creator=lambda: _connect_sqlite(":memory:"), poolclass=StaticPool)
    if isinstance(location, Path):
        return create_engine(
            "sqlite://", creator=lambda: _connect_sqlite(_sqlite_uri(location)), poolclass=QueuePool, max_overflow=-1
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


def use_write_ahead_log(connection: Connection) -> None:
    """Lets readers run beside a writer. SQLite does not wait for the lock that this switch needs, so we do."""
    if connection.dialect.name != "sqlite":
        return
    deadline = time.monotonic() + LOCK_WAIT_S
    while True:
        try:
            connection.exec_driver_sql("PRAGMA journal_mode = WAL").all()
            return
        except OperationalError as error:
            if sqlite_code(error.orig) != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def is_read_only(path: Path) -> bool:
    real = Path(os.path.realpath(path))
    return os.access(real, os.R_OK) and not (os.access(real, os.W_OK) and os.access(real.parent, os.W_OK))


def _connect_sqlite(uri: str) -> sqlite3.Connection:
    # isolation_level=None: `begin` opens transactions, as the driver's own would leave DDL and reads outside them.
    connection = sqlite3.connect(uri, uri=True, timeout=LOCK_WAIT_S, isolation_level=None, check_same_thread=False)
    connection.execute("PRAGMA foreign_keys = ON")
    return connection


def _sqlite_uri(path: Path) -> str:
    # Reading in WAL mode creates files beside the database. Where we cannot, and no log exists, the file is complete.
    folder = Path(os.path.realpath(path)).parent
    sealed = not os.access(folder, os.W_OK) and not os.access(f"{os.path.realpath(path)}-wal", os.F_OK)
    return path.as_uri() + ("?mode=ro&immutable=1" if sealed else "")


def _postgres_url(location: str) -> URL:
    try:
        return make_url(location)
    except (ArgumentError, ValueError):
        fix = "Write it as postgresql://USER@HOST:PORT/DATABASE."
        raise InputError("cannot read the URL", field="db", fix=fix) from None
