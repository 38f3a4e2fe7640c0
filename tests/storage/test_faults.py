"""Other writers, crashes, full disks, and files that are not ours."""

import itertools
import multiprocessing
import os
import resource
import signal
import sqlite3
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from sqlalchemy import Engine, MetaData, event, func, inspect, select

from meshplan import InputError, MeshplanError
from meshplan.storage import engines, mounts, schema
from meshplan.storage.errors import StoreError
from meshplan.storage.location import locate
from meshplan.storage.plans import count_plans
from meshplan.storage.searches import load_search, save_search
from meshplan.storage.store import Store, open_store

FORK = multiprocessing.get_context("fork")
NOBODY = 65534
RELEASED = Path(__file__).parent / "formats" / "0001.db"
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def start(function, *args):
    process = FORK.Process(target=function, args=args, daemon=True)
    process.start()
    return process


def exit_code(process):
    process.join(60)
    return process.exitcode


def in_child(function):
    """What it returns, or its error's message."""
    answers = FORK.SimpleQueue()

    def run():
        try:
            answers.put(function())
        except MeshplanError as error:
            answers.put(str(error))

    assert exit_code(start(run)) == 0
    return answers.get()


def killed_after(statements, function):
    """Runs it in a child that gets SIGKILL after that many statements. False if it finished first."""

    def run():
        counter = itertools.count(1)
        event.listen(
            Engine,
            "after_cursor_execute",
            lambda *_: next(counter) == statements and os.kill(os.getpid(), signal.SIGKILL),
        )
        function()

    code = exit_code(start(run))
    assert code in (0, -signal.SIGKILL)
    return code != 0


def save(db, job, result):
    with open_store(db) as store:
        return save_search(store, job, result)


def row_counts(db):
    tables = (schema.search_records, schema.search_trials, schema.plan_records, schema.plan_details)
    with open_store(db) as store, store.reading() as connection:
        if connection.dialect.name == "sqlite":
            assert connection.exec_driver_sql("PRAGMA integrity_check").scalar() == "ok"
        return [connection.scalar(select(func.count()).select_from(table)) for table in tables]


def whole_searches(count):
    return [count, 2 * count, 3 * count, 3 * count]


@pytest.mark.parametrize("exists", [False, True])
def test_eight_processes_write_at_once(any_db, job, result, exists):
    if exists:
        open_store(any_db).close()
    together = FORK.Barrier(8)

    def write():
        together.wait()
        for _ in range(3):
            save(any_db, job, result)

    assert [exit_code(process) for process in [start(write) for _ in range(8)]] == [0] * 8
    assert row_counts(any_db) == whole_searches(24)


def test_threads_share_a_store(store, job, result):
    with ThreadPoolExecutor(8) as threads:
        saved = list(threads.map(lambda _: save_search(store, job, result), range(16)))
    assert [load_search(store, search.search_id).result for search in saved] == saved


def test_a_kill_at_any_point_of_a_write_leaves_whole_searches(any_db, job, result):
    save(any_db, job, result)
    statements = 1
    while killed_after(statements, lambda: save(any_db, job, result)):
        assert row_counts(any_db) == whole_searches(1)
        statements += 1
    assert statements > 5
    assert row_counts(any_db) == whole_searches(2)


def test_a_kill_during_a_migration_leaves_no_half_schema(any_db, job, result):
    statements = 1
    while killed_after(statements, lambda: open_store(any_db)):
        with Store(locate(any_db)) as unmigrated, unmigrated.reading() as connection:
            assert inspect(connection).get_table_names() == []
        statements += 11
    assert statements > len(schema.metadata.tables)
    save(any_db, job, result)
    assert row_counts(any_db) == whole_searches(1)


@pytest.fixture
def released_db(any_db):
    """The rows of release 0.1's database, in its format."""
    if isinstance(any_db, Path):
        any_db.write_bytes(RELEASED.read_bytes())
        return any_db
    from alembic import command

    from meshplan.storage.migrations import _config

    with Store(locate(any_db)) as store, store.writing() as target, Store(RELEASED, no_space=StoreError()) as source:
        config, tables = _config(), MetaData()
        config.attributes["connection"] = target
        command.upgrade(config, "0001")
        tables.reflect(target, only=lambda name, _: name != "alembic_version")
        with source.reading() as connection:
            for table in tables.sorted_tables:
                target.execute(table.insert(), connection.execute(table.select()).mappings().all())
    return any_db


@pytest.mark.slow
def test_a_kill_while_a_released_database_is_migrated_leaves_it_as_it_was(released_db):
    def contents():
        with Store(locate(released_db)) as store, store.reading() as connection:
            names = [*inspect(connection).get_table_names(), "plans", "searches"]
            return {name: connection.exec_driver_sql(f"SELECT * FROM {name} ORDER BY 1").all() for name in names}

    before, statements = contents(), 1
    while killed_after(statements, lambda: open_store(released_db)):
        assert contents() == before
        statements += 19
    assert statements > 60
    plans = contents()["plans"]
    assert [plan[: len(old)] for plan, old in zip(plans, before["plans"], strict=True)] == before["plans"]
    assert all(bool(plan.recommended) == (plan.rank == 1) for plan in plans)
    assert all(plan.step_time_low_s < plan.step_time_s < plan.step_time_high_s for plan in plans)
    priced = [plan for plan in plans if plan.cost]
    assert priced and all(plan.cost == pytest.approx(plan.gpu_hours * plan.price_per_gpu_hour) for plan in priced)


@pytest.mark.parametrize("released", [False, True])
def test_with_no_byte_free_a_database_is_still_read(db, job, result, released):
    db.write_bytes(RELEASED.read_bytes()) if released else save(db, job, result)
    write_sqlite(db, "PRAGMA journal_mode = WAL")

    def read():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        with open_store(db) as store, pytest.raises(StoreError, match="may be full"):
            plans = count_plans(store)
            save_search(store, job, result)
        return plans

    assert in_child(read) == (16 if released else 3)


def test_a_full_disk_is_named_and_loses_nothing(db, job, result):
    save(db, job, result)
    with open_store(db) as store:
        with store.connect() as connection:  # SQLite then fails as it does on ENOSPC
            connection.exec_driver_sql("PRAGMA max_page_count = 1")
        with pytest.raises(StoreError, match="disk is full"), store.writing():
            for _ in range(10):
                save_search(store, job, result)
    assert row_counts(db) == whole_searches(1)


@pytest.mark.parametrize("exists", [False, True])
@pytest.mark.parametrize("limit_bytes", [0, 40_000])
def test_a_write_that_the_system_refuses_is_named_and_loses_nothing(db, job, result, exists, limit_bytes):
    if exists:
        save(db, job, result)

    def write():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))
        return save(db, job, result)

    assert "may be full" in in_child(write)
    assert row_counts(db) == whole_searches(exists)


@pytest.fixture
def read_only_folder(job, result):
    with tempfile.TemporaryDirectory() as name:  # pytest's own folders are closed to other users
        folder = Path(name)
        save(folder / "old.db", job, result)
        (folder / "old.db").chmod(0o444)
        folder.chmod(0o555)
        yield folder
        folder.chmod(0o755)


def without_privileges(function):
    def run():
        if os.geteuid() == 0:  # root ignores permissions
            os.setuid(NOBODY)
        return function()

    return in_child(run)


def test_a_read_only_folder_can_be_read_but_not_written(read_only_folder, job, result):
    old = read_only_folder / "old.db"
    before = old.read_bytes()
    assert without_privileges(lambda: count_plans(open_store(old))) == 3
    assert "read-only" in without_privileges(lambda: save(old, job, result))
    assert "read-only" in without_privileges(lambda: open_store(read_only_folder / "new.db"))
    assert "Permission denied" in without_privileges(lambda: open_store(read_only_folder / "more" / "new.db"))
    assert (list(read_only_folder.iterdir()), old.read_bytes()) == ([old], before)


def test_a_read_only_database_of_an_older_format_can_be_read(read_only_folder, job, result):
    old, released = read_only_folder / "old.db", RELEASED
    for path, mode in ((read_only_folder, 0o755), (old, 0o644)):
        path.chmod(mode)
    old.write_bytes(released.read_bytes())
    for path, mode in ((read_only_folder, 0o555), (old, 0o444)):
        path.chmod(mode)
    assert without_privileges(lambda: count_plans(open_store(old))) == 16
    assert "read-only" in without_privileges(lambda: save(old, job, result))
    assert old.read_bytes() == released.read_bytes()


def write_sqlite(path, script):
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)


def from_a_newer_meshplan(path):
    open_store(path).close()
    write_sqlite(path, "UPDATE alembic_version SET version_num = '9999'")


def cut_short(path):
    open_store(path).close()
    path.write_bytes(path.read_bytes()[:5000])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.write_text("model: llama-3.1-8b\n" * 100), "not a database"),
        (lambda path: path.write_text("x"), "not a database"),
        (lambda path: write_sqlite(path, "CREATE TABLE recipes (name)"), "another program"),
        (lambda path: write_sqlite(path, "CREATE TABLE alembic_version (version_num)"), "another program"),
        (from_a_newer_meshplan, "newer meshplan"),
        (cut_short, "damaged"),
    ],
)
def test_a_file_that_we_cannot_use_is_named_and_left_whole(db, cli, make, message):
    make(db)
    before = db.read_bytes()
    with pytest.raises(MeshplanError, match=message):
        open_store(db)
    outcome = cli("plans", "--json")
    assert outcome.code != 0
    assert outcome.out == ""
    assert message in outcome.err
    assert str(db) in outcome.err
    assert (list(db.parent.iterdir()), db.read_bytes()) == ([db], before)


def test_a_lock_that_is_never_released_is_named(db, job, result, monkeypatch):
    monkeypatch.setattr(engines, "LOCK_WAIT_S", 0.05)
    save(db, job, result)
    with open_store(db) as holder, holder.writing():
        with pytest.raises(StoreError, match="locked"):
            save(db, job, result)
        assert row_counts(db) == whole_searches(1)  # readers go on


def test_ctrl_c_ends_the_wait_for_a_lock(db, job, result):
    def wait():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with open_store(db) as holder, holder.writing(), pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            save(db, job, result)

    waiter = start(wait)
    waiter.join(engines.LOCK_WAIT_S / 2)
    assert waiter.exitcode == 0


@pytest.fixture
def mount(db, tmp_path, monkeypatch):
    """mount(type and options) makes the database's folder look like such a mount."""
    monkeypatch.setattr(mounts, "MOUNTS", tmp_path / "mounts")
    return lambda how: mounts.MOUNTS.write_text(f"disk / ext4 rw 0 0\nhome {db.parent} {how} 0 0\nx {db}2 xfs rw 0 0\n")


@pytest.mark.parametrize(
    ("how", "lock_is_a_folder"),
    [("nfs4 rw,local_lock=none", False), ("lustre rw,flock", False), ("nfs rw,nolock", True), ("lustre rw", True)],
)
@pytest.mark.parametrize("made_on_a_local_disk", [False, True])
def test_a_network_file_system_gets_no_shared_memory(
    db, job, result, mount, how, lock_is_a_folder, made_on_a_local_disk
):
    if made_on_a_local_disk:
        save(db, job, result)
    mount(how)
    with open_store(db) as store, store.writing():
        save_search(store, job, result)
        beside = {path.name.removeprefix(db.name) for path in db.parent.iterdir()}
    assert beside == {"", "-journal", *[".lock"] * lock_is_a_folder}
    assert row_counts(db) == whole_searches(1 + made_on_a_local_disk)


def test_writers_take_turns_where_locks_stay_on_one_machine_and_a_lock_left_behind_is_named(
    db, job, result, mount, monkeypatch
):
    mount("nfs rw,nolock")
    assert [exit_code(writer) for writer in [start(save, db, job, result) for _ in range(3)]] == [0] * 3
    assert row_counts(db) == whole_searches(3)
    Path(f"{db}.lock").mkdir()
    monkeypatch.setattr(engines, "LOCK_WAIT_S", 0.01)
    with pytest.raises(StoreError, match=r"remove the folder .*\.lock"):
        open_store(db)


def test_a_server_that_is_down_is_named_without_the_password(tmp_path):
    pytest.importorskip("psycopg")
    with pytest.raises(StoreError, match="connection") as raised:
        open_store(f"postgresql://ann:hunter2@/plans?host={tmp_path}")
    assert "hunter2" not in str(raised.value)


def test_postgresql_without_its_driver_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(StoreError, match=r"meshplan\[postgres\]"):
        open_store(f"postgresql:///plans?host={tmp_path}")


@pytest.mark.parametrize("name", ["", ":memory:", "mysql:///plans", "sqlite://", "."])
def test_what_names_no_database_is_bad_input(name):
    with pytest.raises(InputError):
        open_store(name)


def test_any_file_name_works(tmp_path, job, result):
    path = tmp_path / "new folder" / "données 100%?#.db"
    save(path, job, result)
    assert row_counts(f"sqlite:///{tmp_path}/new folder/../other.db") == whole_searches(0)
    assert row_counts(path) == whole_searches(1)
    assert list(path.parent.iterdir()) == [path]


def test_reading_a_missing_database_creates_nothing(db):
    assert count_plans(open_store(db, create=False)) == 0
    assert not db.exists()
