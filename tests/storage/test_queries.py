import pytest

from meshplan import InputError
from meshplan.storage.plans import count_plans
from meshplan.storage.queries import run_query
from meshplan.storage.searches import save_search
from meshplan.storage.store import open_store

WRITES = [
    "DELETE FROM plan_details",
    "UPDATE plan_records SET cost = 0",
    "INSERT INTO sweep_cells (cell_key, created_at) VALUES ('a', '2026-01-01')",
    "WITH one AS (SELECT 1) DELETE FROM plan_details",
    "WITH gone AS (DELETE FROM plan_details RETURNING 1) SELECT * FROM gone",
    "SELECT 1; DELETE FROM plan_details",
    "SELECT 1; COMMIT; DELETE FROM plan_details",
    "COMMIT",
    "DROP VIEW plans",
    "CREATE TABLE copy AS SELECT * FROM plans",
    "CREATE TEMP TABLE copy AS SELECT * FROM plans",
    "SELECT * INTO copy FROM plans",
    "SELECT nextval('plan_records_plan_id_seq')",
    "UPDATE sqlite_master SET sql = ''",
    "PRAGMA query_only = OFF",
    "PRAGMA user_version = 7",
    "PRAGMA journal_mode = DELETE",
    "ATTACH '{other}' AS other",
    "VACUUM INTO '{other}'",
    "VACUUM",
    "ANALYZE",
]


def rows(store, text):
    with run_query(store, text) as result:
        return list(result.rows)


def test_a_query_cannot_write_or_attach(store, job, result, tmp_path):
    save_search(store, job, result)
    everything = "SELECT * FROM plans JOIN plan_details USING (plan_id) ORDER BY plan_id"
    before = rows(store, everything)
    for statement in WRITES:
        with pytest.raises(InputError, match="cannot write or attach"):
            rows(store, statement.format(other=tmp_path / "other.db"))
    assert rows(store, everything) == before
    assert list(tmp_path.iterdir()) == []
    save_search(store, job, result)  # the guards left the pooled connection usable
    assert count_plans(store) == 6


def test_ordinary_queries_run(store, job, result):
    save_search(store, job, result)
    assert rows(store, "SELECT count(*) FROM plans WHERE model LIKE 'llama%' AND gpu <> ':x ?';") == [(3,)]
    counting = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 500) SELECT i FROM n"
    assert rows(store, counting) == [(i,) for i in range(1, 501)]
    with run_query(store, "SELECT rank, cost AS price FROM plans WHERE rank > 3") as empty:
        assert (empty.columns, list(empty.rows)) == (["rank", "price"], [])


def test_sqlite_can_describe_a_view_and_unpack_a_job(db, job, result):
    with open_store(db) as store:
        save_search(store, job, result)
        assert rows(store, "PRAGMA table_info(cost_tables)")[0][1] == "cost_table_id"
        assert ("train",) in rows(store, "SELECT key FROM searches, json_each(job_json)")


@pytest.mark.parametrize(
    ("text", "named"), [("SELECT nope FROM plans", "nope"), ("SELECT 1 FORM plans x", "syntax"), (" ;", "no query")]
)
def test_a_mistake_is_bad_input(store, text, named):
    with pytest.raises(InputError, match=named):
        rows(store, text)
