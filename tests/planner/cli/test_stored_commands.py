import csv
import io
import json

import pytest
from sqlalchemy import insert

from meshplan.storage import schema
from meshplan.storage.store import open_store


def csv_rows(text):
    return list(csv.reader(io.StringIO(text, newline="")))


def test_plans_lists_the_view(cli, searched):
    listed = cli("plans", "--json").json
    queried = cli("sql", "SELECT * FROM plans ORDER BY rank", "--json").json
    assert [row | {"created_at": None} for row in listed] == [row | {"created_at": None} for row in queried]
    assert [row["step_time_s"] for row in listed] == [plan["step_time_s"] for plan in searched["plans"]]
    header, *rows = csv_rows(cli("plans", "--csv").out)
    assert [float(row[header.index("mfu")]) for row in rows] == [row["mfu"] for row in listed]


def test_plans_filters_by_loosely_typed_names(cli, searched):
    assert len(cli("plans", "--gpu", "h100", "--model", "Llama-3.2-1B", "--framework", "Megatron", "--json").json) == 3
    assert cli("plans", "--gpu", "h200", "--json").json == []
    assert "No stored plan" in cli("plans", "--num-gpus", 16).out


def test_plans_says_when_there_are_more(cli, searched):
    first, last = cli("plans", "--limit", 2, "--json"), cli("plans", "--limit", 2, "--offset", 2, "--json")
    assert [row["rank"] for row in first.json + last.json] == [1, 2, 3]
    assert "--offset 2" in first.err
    assert last.err == ""


def test_stale_plans_are_marked(cli, searched):
    assert "stale" not in cli("plans").out + cli("show", 1).err
    with open_store() as store, store.writing() as connection:
        connection.execute(insert(schema.cost_table_records).values(gpu="H100_80G_SXM", source="", content_json="{}"))
        connection.execute(insert(schema.active_cost_tables).values(gpu="H100_80G_SXM", cost_table_id=1))
    assert "*1" in cli("plans", "--stale").out
    assert cli("plans", "--fresh", "--json").json == []
    assert "stale" in cli("show", 1).err


def test_show_gives_the_plan_and_a_job_that_reproduces_it(cli, searched, tmp_path):
    plan = searched["plans"][1]
    shown = cli("show", plan["plan_id"], "--json").json
    assert {key: shown[key] for key in plan} == plan
    path = tmp_path / "again.json"
    path.write_text(json.dumps(shown["job"]))
    ranking = {"plan_id": plan["plan_id"], "rank": 2, "refined_from": None}
    assert cli("estimate", path, "--json").json | ranking == plan
    assert cli("show", plan["plan_id"]).out.endswith(cli("estimate", path).out)


def test_show_names_an_unknown_plan(cli, searched):
    outcome = cli("show", 99)
    assert (outcome.code, outcome.out) == (2, "")
    assert "no plan 99" in outcome.err


def test_a_mistyped_database_is_pointed_out_and_not_created(cli, tmp_path):
    outcome = cli("sql", "SELECT * FROM plans", "--json", "--db", tmp_path / "typo.db")
    assert (outcome.code, outcome.json, list(tmp_path.iterdir())) == (0, [], [])
    assert "no database at" in outcome.err


def test_sql_refuses_a_write(cli, searched, db):
    before = db.read_bytes()
    outcome = cli("sql", "DELETE FROM plan_details")
    assert (outcome.code, outcome.out, db.read_bytes()) == (2, "", before)


@pytest.mark.parametrize("name", ["=1+1", "+1+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\r=1"])
def test_csv_never_holds_a_formula(cli, db, name):
    open_store(db).close()
    outcome = cli("sql", f"SELECT '{name}' AS \"=header\", -1.5 AS number, 'a-b' AS name", "--csv")
    assert csv_rows(outcome.out) == [["'=header", "number", "name"], [f"'{name}", "-1.5", "a-b"]]


def test_sql_json_is_valid_and_keeps_every_column(cli):
    outcome = cli("sql", "SELECT 1 AS a, 2 AS a, x'ff' AS blob, 1e999 AS huge, NULL AS absent", "--json")
    assert outcome.json == [{"a": 1, "a_": 2, "blob": "ff", "huge": "inf", "absent": None}]


def test_sql_streams_many_rows_in_each_format(cli):
    query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 10001) SELECT i FROM n"
    numbers = list(range(1, 10002))
    assert cli("sql", query, "--json").json == [{"i": i} for i in numbers]
    assert cli("sql", query, "--csv").out.split() == ["i", *map(str, numbers)]
    assert [int(word) for word in cli("sql", query).out.split() if word != "i"] == numbers


def test_sql_gives_the_same_json_on_both_databases(cli, any_db, job_file):
    cli("search", job_file, "--db", any_db)
    query = "SELECT gpu, count(*) AS n, avg(rank) AS mean, sum(seq_len) AS tokens FROM plans WHERE NOT stale GROUP BY 1"
    assert cli("sql", query, "--json", "--db", any_db).json == [
        {"gpu": "H100_80G_SXM", "n": 3, "mean": 2, "tokens": 3 * 2048}
    ]


@pytest.mark.parametrize(("framework", "to"), [("megatron", "megatron"), ("transformers", "accelerate")])
def test_an_export_is_for_the_plans_framework_unless_told(cli, job_file, framework, to):
    cli("search", job_file, "--framework", framework)
    assert cli("export", 1) == cli("export", 1, "--to", to)


def test_a_generic_plan_is_not_exported_as_a_trace_unasked(cli, job_file):
    cli("search", job_file, "--framework", "generic")
    outcome = cli("export", 1)
    assert (outcome.code, outcome.out) == (2, "")
    assert "--to trace" in outcome.err


@pytest.mark.parametrize("sources", [[], ["--nccl", "a.log", "--runs", "b.csv"]])
def test_calibrate_does_not_guess_what_a_further_file_holds(cli, sources):
    outcome = cli("calibrate", *sources, "c.txt")
    assert outcome.code == 2
    assert "c.txt: it is unclear" in outcome.err
