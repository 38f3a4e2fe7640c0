"""A database of each released format must go on opening, whole. formats/make_database.py writes them."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

import meshplan
from meshplan.planner.exports.run import targets_for
from meshplan.storage import migrations, schema
from meshplan.storage.searches import load_search
from meshplan.storage.settings import latest_rank_weights
from meshplan.storage.store import open_store
from meshplan.storage.tasks import load_task

FORMATS = Path(__file__).parent / "formats"


def as_written(path, query):
    """Reads the file as the meshplan of its day left it."""
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(query)]


def keeps(now, then):
    """Whether `now` has all that `then` had. It may have more keys."""
    if isinstance(then, dict):
        return all(key in now and keeps(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(keeps, now, then))
    return now == then


@pytest.fixture(params=migrations.revisions())
def written(request, db):
    """Puts a copy where the commands look, and queries the original."""
    original = FORMATS / f"{request.param}.db"
    shutil.copyfile(original, db)
    return lambda query: as_written(original, query)


@pytest.fixture
def done(cli):
    def run(*args):
        outcome = cli(*args, "--json")
        assert outcome.code == 0, outcome.err
        return outcome.json

    return run


def test_the_newest_format_has_rows_in_every_table():
    path = FORMATS / f"{schema.REVISION}.db"
    assert [table for table in schema.metadata.tables if not as_written(path, f"SELECT 1 FROM {table}")] == []


def test_it_is_migrated_to_the_tables_of_a_new_database(written, db, tmp_path):
    def columns(path):
        open_store(path).close()
        query = "SELECT m.name, c.name FROM sqlite_master m, pragma_table_info(m.name) c"
        with closing(sqlite3.connect(path)) as connection:
            assert connection.execute("PRAGMA foreign_key_check").fetchall() == []
            return set(connection.execute(query))

    assert columns(db) == columns(tmp_path / "new.db")


def test_every_view_keeps_its_rows(written, done):
    for view in written("SELECT name FROM sqlite_master WHERE type = 'view'"):
        query = f"SELECT * FROM {view['name']} ORDER BY 1"
        assert written(query) and keeps(done("sql", query), written(query)), view


def test_every_plan_is_shown_as_stored_estimated_and_exported(written, cli, done):
    stored = written("SELECT plan_id, estimate_json FROM plan_details")
    assert {plan["plan_id"] for plan in done("plans")} == {row["plan_id"] for row in stored}
    for row in stored:
        shown = done("show", row["plan_id"])
        assert keeps(shown, json.loads(row["estimate_json"]))
        assert shown["model"] in cli("show", row["plan_id"]).out
        assert keeps(meshplan.estimate(shown["job"]).layout.model_dump(mode="json"), shown["layout"])
        for target in targets_for(shown["framework"]) if shown["rank"] == 1 else ():
            assert done("export", row["plan_id"], "--to", target)["text"]


def test_searches_tasks_and_tuned_weights_are_read(written, db):
    with open_store(db) as store:
        for row in written("SELECT * FROM searches"):
            search = load_search(store, row["search_id"])
            assert (search.job.name, search.result.status) == (row["name"], row["status"])
            assert meshplan.load_job(json.loads(row["job_json"])).model == search.job.model
        for row in written("SELECT * FROM search_tasks"):
            assert load_task(store, row["task_id"])[:3] == (row["state"], row["search_id"], row["error"])
        weights = written("SELECT weights_json FROM rank_weight_records")[-1]["weights_json"]
        assert latest_rank_weights(store).weights == json.loads(weights)


def test_the_cost_tables_still_price_and_roll_back(written, done):
    tables = done("tables")
    assert keeps(tables, written("SELECT cost_table_id, gpu, active FROM cost_tables ORDER BY 1"))
    active, waiting = (next(it for it in tables if it[key]) for key in ("active", "needs_accept"))
    assert active["site_factors"] and done("tables", "compare", active["cost_table_id"])["changes"]
    job = done("show", 1)["job"]
    before = meshplan.estimate(job)
    assert done("calibrate", "--accept")["cost_table_id"] == waiting["cost_table_id"]
    assert meshplan.estimate(job).step_time_s > before.step_time_s  # its links are slower
    assert done("tables", "rollback")["cost_table_id"] == before.cost_table_id == active["cost_table_id"]


def test_stale_plans_are_replanned_and_kept(written, done):
    unreplaced = "search_id NOT IN (SELECT coalesce(replaces_search_id, 0) FROM searches)"
    stale = {row["search_id"] for row in written(f"SELECT search_id FROM plans WHERE stale AND {unreplaced}")}
    report = done("replan")
    assert report["failed"] == 0
    assert stale and stale <= {search["search_id"] for search in report["searches"] if search["new_best"]}
    old_plans = written("SELECT * FROM plans ORDER BY plan_id")
    assert keeps(done("sql", "SELECT * FROM plans ORDER BY plan_id")[: len(old_plans)], old_plans)
    assert done("replan")["replanned"] == 0
    if written("SELECT 1 FROM sqlite_master WHERE name = 'allocations'"):
        ((then,), (redone,)) = written("SELECT result_json FROM allocations WHERE stale"), report["allocations"]
        assert keeps(redone["old"], json.loads(then["result_json"])) and redone["new"]["status"] == "proven"
