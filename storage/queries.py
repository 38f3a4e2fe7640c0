"""The user's own SQL, read-only. The database enforces that; the query's text is never inspected."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from sqlalchemy import Connection

from ..models.base.errors import InputError
from .errors import explain_fault, first_line, sqlite_code
from .store import Store

_READ_ONLY = "Only one query that reads is allowed; it cannot write or attach."
_VIEWS = (
    "The views are plans, searches, allocations, allocation_jobs, measurements, cost_tables, verifications "
    "and failed_cells."
)
_SQLITE_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
_SQLITE_DESCRIPTIONS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "integrity_check"}
_SQLITE_QUERY_ERRORS = {0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_TOOBIG, sqlite3.SQLITE_MISMATCH}
_SQLITE_STEPS_BETWEEN_SIGNALS = 100_000
_POSTGRES_FAULT_CLASSES = ("08", "53", "57", "58", "XX")  # connection, resources, shutdown, system, internal


class QueryResult(NamedTuple):
    columns: list[str]
    rows: Iterator[tuple[Any, ...]]  # fetched as they are read, inside the `with` block


@contextmanager
def run_query(store: Store, query: str) -> Iterator[QueryResult]:
    if not query.strip(" \t\r\n;") or "\0" in query:
        raise InputError("there is no query", field="query", fix='Try "SELECT * FROM plans".')
    with store.reading() as connection:
        cursor_for = _sqlite_cursor if connection.dialect.name == "sqlite" else _postgres_cursor
        try:
            with cursor_for(store, connection) as cursor:
                cursor.execute(query)
                yield QueryResult([column[0] for column in cursor.description or ()], iter(cursor))
        except UnicodeEncodeError:
            raise InputError("the query is not valid text", field="query", fix="Type it as UTF-8.") from None
        finally:
            connection.rollback()


@contextmanager
def _sqlite_cursor(store: Store, connection: Connection) -> Iterator[sqlite3.Cursor]:
    driver: Any = connection.connection.driver_connection
    driver.execute("PRAGMA query_only = ON")
    driver.set_authorizer(_authorize)
    driver.set_progress_handler(lambda: 0, _SQLITE_STEPS_BETWEEN_SIGNALS)  # Python must run to notice Ctrl-C
    cursor = driver.cursor()
    try:
        yield cursor
    except sqlite3.Error as error:
        code = sqlite_code(error)
        if code == sqlite3.SQLITE_INTERRUPT:
            raise KeyboardInterrupt from None
        if code in (sqlite3.SQLITE_AUTH, sqlite3.SQLITE_READONLY) or code in _SQLITE_QUERY_ERRORS:
            raise _bad_query(error) from None
        raise explain_fault(store.label, error) from error
    finally:
        cursor.close()
        driver.set_progress_handler(None, 0)
        driver.set_authorizer(None)
        driver.execute("PRAGMA query_only = OFF")


def _authorize(action: int, subject: str | None, *_: str | None) -> int:
    allowed = (
        action in _SQLITE_READS
        or (action == sqlite3.SQLITE_PRAGMA and str(subject).lower() in _SQLITE_DESCRIPTIONS)
        # Asked, though nothing is written, when a function such as json_each is first used.
        or (action == sqlite3.SQLITE_UPDATE and subject == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


@contextmanager
def _postgres_cursor(store: Store, connection: Connection) -> Iterator[Any]:
    """The transaction is read-only, and a named cursor takes a single SELECT, so nothing can end that transaction."""
    import psycopg

    driver: Any = connection.connection.driver_connection
    try:
        with driver.cursor(name="user_query") as cursor:
            yield cursor
    except psycopg.Error as error:
        if error.sqlstate and not error.sqlstate.startswith(_POSTGRES_FAULT_CLASSES):
            raise _bad_query(error) from None
        raise explain_fault(store.label, error) from error


def _bad_query(error: Exception) -> InputError:
    return InputError(first_line(error), field="query", fix=f"{_READ_ONLY} {_VIEWS}")
