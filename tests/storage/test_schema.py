import subprocess
import sys
from datetime import UTC, datetime, timedelta, timezone
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import delete, insert, inspect, select, update

from meshplan.storage import migrations, schema
from meshplan.storage.errors import StoreError
from meshplan.storage.plans import PLAN_COLUMNS
from meshplan.storage.store import open_store

PUBLIC_VIEWS = {
    "plans": """plan_id search_id created_at rank model gpu num_gpus framework precision seq_len global_batch_size dp tp
        pp cp ep vpp zero micro_batch_size recompute schedule step_time_s peak_memory_gib mfu train_days gpu_hours cost
        cost_table_id stale""",
    "searches": "search_id created_at name status feasible_layouts simulated job_json",
    "measurements": """measurement_id measured_at gpu op dtype shape_json size_bytes ranks nodes time_us spread_us
        source""",
    "cost_tables": "cost_table_id created_at gpu active",
}
MEASUREMENT = {"fingerprint": "a", "gpu": "H100", "op": "gemm", "shape_json": "{}", "time_us": 1.0, "source": "test"}


def view_columns(store, view):
    with store.reading() as connection:
        return list(connection.exec_driver_sql(f"SELECT * FROM {view}").keys())


def test_the_migrations_build_exactly_the_schema(store):
    with store.reading() as connection:
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        for table in schema.metadata.tables.values():  # Alembic does not compare primary keys
            key = inspect(connection).get_pk_constraint(table.name)["constrained_columns"]
            assert key == table.primary_key.columns.keys()


def test_the_schema_names_the_newest_migration():
    assert migrations.revisions()[0] == schema.REVISION


def test_the_views_begin_with_their_documented_columns(store):
    for view, names in PUBLIC_VIEWS.items():
        assert view_columns(store, view)[: len(names.split())] == names.split()
    assert view_columns(store, "plans") == list(PLAN_COLUMNS)


def test_the_manual_names_every_column(db):
    manual = (Path(__file__).parents[2] / "docs" / "database.md").read_text()
    with open_store(db) as store:
        views = inspect(store.engine).get_view_names()
        assert set(views) >= set(PUBLIC_VIEWS)
        assert [name for view in views for name in view_columns(store, view) if f"`{name}`" not in manual] == []


@pytest.mark.parametrize(
    "change", [update(schema.measurement_records).values(time_us=2), delete(schema.measurement_records)]
)
def test_measurements_are_append_only(store, change):
    with store.writing() as connection:
        connection.execute(insert(schema.measurement_records), MEASUREMENT)
    with pytest.raises(StoreError, match="append-only"), store.writing() as connection:
        connection.execute(change)


def test_times_come_back_in_utc(store):
    noon_in_tokyo = datetime(2026, 1, 2, 12, tzinfo=timezone(timedelta(hours=9)))
    with store.writing() as connection:
        connection.execute(insert(schema.measurement_records), MEASUREMENT | {"measured_at": noon_in_tokyo})
        stored = connection.scalar(select(schema.measurement_records.c.measured_at))
    assert (stored, stored.tzinfo) == (noon_in_tokyo, UTC)


def test_sqlite_uses_a_write_ahead_log(db):
    with open_store(db) as store, store.reading() as connection:
        assert connection.exec_driver_sql("PRAGMA journal_mode").scalar() == "wal"


def test_a_current_database_opens_without_alembic(db):
    open_store(db).close()
    code = "import sys; from meshplan.storage.store import open_store; open_store(); print('alembic' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
