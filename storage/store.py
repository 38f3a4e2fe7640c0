"""An open database and its transactions."""

import os
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Self

from sqlalchemy import Connection, inspect
from sqlalchemy.exc import DBAPIError

from .. import __version__
from .engines import begin, is_complete, is_read_only, label_of, leave_write_ahead_log, make_engine, use_write_ahead_log
from .errors import ELSEWHERE, NoSpaceError, StoreError, explain_fault, not_our_database
from .location import Location, is_absent, locate
from .schema import REVISION, search_records


class Store:
    """Threads may share one. Each process opens its own, from `location`."""

    def __init__(self, location: Location, *, in_memory: bool = False, no_space: NoSpaceError | None = None):
        """With `no_space`, the file is only read, and every write fails with that error."""
        self.location = location
        self.label = label_of(location)
        self.engine = make_engine(None if in_memory else location, sealed=bool(no_space))
        self.no_space = no_space
        self._thread = threading.local()
        # The last connection to close folds SQLite's log into the file, which can then be copied alone.
        weakref.finalize(self, self.engine.dispose)

    def reading(self) -> AbstractContextManager[Connection]:
        """One consistent snapshot. Inside another transaction, it joins that."""
        return self._transaction(write=False)

    def writing(self) -> AbstractContextManager[Connection]:
        """All or nothing, one writer at a time. Inside another `writing()`, it joins that."""
        if self.no_space:
            raise self.no_space
        return self._transaction(write=True)

    @contextmanager
    def connect(self) -> Iterator[Connection]:
        """A connection outside any transaction, whose faults become clear errors."""
        try:
            with self.engine.connect() as connection:
                yield connection
        except DBAPIError as error:
            raise explain_fault(self.label, error.orig) from error

    def close(self) -> None:
        self.engine.dispose()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _transaction(self, *, write: bool) -> Iterator[Connection]:
        if outer := getattr(self._thread, "connection", None):
            assert self._thread.writes or not write, "writing() inside reading() could deadlock"
            yield outer
            return
        with self.connect() as connection:
            begin(connection, write=write)
            self._thread.connection, self._thread.writes = connection, write
            try:
                yield connection
                connection.commit()
            finally:
                self._thread.connection = None


def open_store(db: str | os.PathLike[str] | None = None, *, create: bool = True) -> Store:
    """Opens a database, migrating it if it is behind. With `create=False`, a missing file reads as an empty one."""
    location = locate(db)
    in_memory = not create and is_absent(location)
    if isinstance(location, Path) and not in_memory:
        _prepare_path(location)
        leave_write_ahead_log(location, search_records.name)
    try:
        read_only = isinstance(location, Path) and not in_memory and is_read_only(location)
        return _up_to_date(Store(location, in_memory=in_memory), read_only=read_only)
    except NoSpaceError as error:
        # Even a reader needs room for SQLite's shared memory, unless the file is sealed.
        if not (isinstance(location, Path) and location.exists() and location.stat().st_size and is_complete(location)):
            raise
        return _up_to_date(Store(location, no_space=error), read_only=True)


def _up_to_date(store: Store, *, read_only: bool) -> Store:
    try:
        if _is_behind(store):
            if read_only:
                return _migrated_copy(store)
            _migrate(store)
    except BaseException:
        store.close()
        raise
    return store


def _prepare_path(path: Path) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_dir():
            raise not_our_database(str(path), "this is a folder, not a database file")
        # SQLite takes a file of one byte for an empty one, and would write over it.
        if path.exists() and (not path.is_file() or path.stat().st_size == 1):
            raise not_our_database(str(path), "this file is not a database")
    except OSError as error:
        raise StoreError(f"{path}: cannot make or enter its folder ({error.strerror}); {ELSEWHERE}.") from error


def _is_behind(store: Store) -> bool:
    """Refuses, before anything is written, a database that is another program's or a newer meshplan's."""
    with store.reading() as connection:
        tables = inspect(connection).get_table_names()
        stamped = "alembic_version" in tables
        revision = connection.exec_driver_sql("SELECT version_num FROM alembic_version").scalar() if stamped else None
    if not stamped or search_records.name not in tables:
        # A PostgreSQL database may be shared with other programs; a file never is.
        if stamped or (tables and isinstance(store.location, Path)):
            raise not_our_database(store.label, "this is not a meshplan database: it holds another program's tables")
        return True
    if revision == REVISION:
        return False
    from .migrations import revisions

    if revision not in revisions():
        raise StoreError(
            f"{store.label}: a newer meshplan wrote this database (format {revision}; meshplan {__version__} reads up "
            f"to {REVISION}). It was left as it is. Upgrade meshplan, or {ELSEWHERE}."
        )
    return True


def _migrated_copy(store: Store) -> Store:
    """An older database that may not be written is migrated in memory. Writing to the copy fails as it would have."""
    copy = Store(store.location, in_memory=True)
    with store, store.connect() as source, copy.connect() as target:
        source.connection.backup(target.connection.dbapi_connection)
    _migrate(copy)
    with copy.connect() as connection:
        connection.exec_driver_sql("PRAGMA query_only = ON")
    copy.no_space = store.no_space
    return copy


def _migrate(store: Store) -> None:
    from .migrations import upgrade

    with store.connect() as connection:
        use_write_ahead_log(connection, store.location)
    with store.writing() as connection:
        if _is_behind(store):  # another process may have been first
            upgrade(connection)
