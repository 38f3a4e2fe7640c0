"""What a sweep runs, stores and prints."""

import csv
import json
import random
import re
import signal
import sqlite3
from contextlib import closing
from html.parser import HTMLParser

import pytest

import meshplan
from meshplan.models.catalogue import find_gpu
from meshplan.models.inputs.jobs import load_sweep
from meshplan.planner.calibration.tables import table_content
from meshplan.planner.cli import sweeping
from meshplan.planner.search import run
from meshplan.planner.sweeps.summary import Point, Series, pareto_front
from meshplan.storage import cells
from meshplan.storage.cost_tables import save_table, set_active_table
from meshplan.storage.errors import StoreError
from meshplan.storage.store import open_store

pytestmark = pytest.mark.usefixtures("no_processes")


def counts(outcome):
    return [outcome.json[key] for key in ("total", "done_before", "done_now", "failed")]


def test_each_cell_is_the_search_of_its_own_job(cli, sweep_file, any_db):
    path = sweep_file(model=["llama-3.2-1b", "qwen3-0.6b"], software__compiled=[False, True])
    outcome = cli("sweep", path, "--json", "--db", any_db)
    assert (outcome.code, counts(outcome)) == (0, [8, 0, 8, 0])
    assert len({(cell["model"], cell["num_gpus"], cell["compiled"]) for cell in outcome.json["cells"]}) == 8
    for cell in outcome.json["cells"][::3]:
        one = {"model": cell["model"], "cluster.num_gpus": cell["num_gpus"], "software.compiled": cell["compiled"]}
        best = meshplan.search(meshplan.load_job(path, overrides=one), store=False).plans[0]
        assert (cell["step_time_s"], cell["tp"]) == (best.step_time_s, best.layout.tp)
        assert cli("show", cell["plan_id"], "--json", "--db", any_db).json["step_time_s"] == best.step_time_s


def test_a_cell_is_known_by_its_content(cli, sweep_file):
    first = cli("sweep", sweep_file(), "--json")
    respelt = sweep_file("other", cluster__gpu="h100", cluster__num_gpus=[8, 16, 4], train__total_tokens=10**11)
    again = cli("sweep", respelt, "--json")
    assert counts(again) == [3, 2, 1, 0]
    assert {cell["plan_id"] for cell in first.json["cells"]} < {cell["plan_id"] for cell in again.json["cells"]}
    assert counts(cli("sweep", sweep_file(), "--json", "--price-per-gpu-hour", 3)) == [2, 0, 2, 0]


def test_a_new_cost_table_makes_new_cells_of_its_gpu_alone(cli, sweep_file, db):
    path = sweep_file(cluster__gpu=["H100_80G_SXM", "B200"], cluster__num_gpus=8)
    before = cli("sweep", path, "--json").json["cells"]
    gpu = meshplan.load_job(sweep_file("one")).cluster.gpus[0]
    with open_store(db) as store:
        table_id = save_table(
            store, gpu.name, "test", table_content(gpu, [], None, {}, {}), {"megatron": {"matmul": 2.0}}
        )
        set_active_table(store, gpu.name, table_id)
        after = cli("sweep", path, "--json")
        assert counts(after) == [2, 1, 1, 0]
        assert after.json["cells"][0]["step_time_s"] > 1.2 * before[0]["step_time_s"]
        assert cli("show", after.json["cells"][0]["plan_id"], "--json").json["cost_table_id"] == table_id
        set_active_table(store, gpu.name, None)
    assert cli("sweep", path, "--json").json["cells"] == before


def slow_down(store, gpu):
    table_id = save_table(store, gpu.name, "test", table_content(gpu, [], None, {}, {}), {"megatron": {"matmul": 2.0}})
    set_active_table(store, gpu.name, table_id)


@pytest.mark.parametrize("order", [("replan", "sweep"), ("sweep", "replan")])
def test_replan_and_sweep_store_a_search_once_also_after_a_rollback(cli, sweep_file, db, order):
    path, gpu = sweep_file(cluster__num_gpus=4), find_gpu("h100")

    def searches_after_both():
        assert [cli(command, *[path] * (command == "sweep")).code for command in order] == [0, 0]
        return len(cli("sql", "SELECT 1 FROM searches", "--json").json)

    assert searches_after_both() == 1
    with open_store(db) as store:
        slow_down(store, gpu)
        assert searches_after_both() == 2
        set_active_table(store, gpu.name, None)
    assert searches_after_both() == 2


def test_a_sweep_that_went_stale_midway_says_so(cli, sweep_file, db, monkeypatch):
    search = run.run_search

    def search_while_calibrating(job, **given):
        with open_store(db) as store:
            slow_down(store, job.cluster.gpus[0])
        return search(job, **given)

    monkeypatch.setattr(run, "run_search", search_while_calibrating)
    outcome = cli("sweep", sweep_file(cluster__num_gpus=4), "--json")
    assert "H100_80G_SXM changed meanwhile" in outcome.err and outcome.json["warnings"]


def test_one_ctrl_c_ends_a_sweep_that_waits_for_the_write_lock(cli, sweep_file, db, monkeypatch):
    with open_store(db), closing(sqlite3.connect(db)) as other_program:
        other_program.execute("BEGIN IMMEDIATE")
        monkeypatch.setattr(sweeping, "CTRL_C_GRACE_S", 0.05)
        monkeypatch.setattr(run, "run_search", lambda job, **given: signal.raise_signal(signal.SIGINT) or 1 / 0)
        assert cli("sweep", sweep_file(cluster__num_gpus=4)).code == 130  # not 1, as when the wait runs out


def test_the_recommended_plan_and_an_unmeasured_gpu_are_marked_everywhere(cli, sweep_file, tmp_path, monkeypatch):
    search, advice = run.run_search, {"recommended_rank": 2, "recommended_because": "it leans less on the host"}
    monkeypatch.setattr(run, "run_search", lambda job, **given: search(job, **given).model_copy(update=advice))
    path = sweep_file(cluster__num_gpus=4, cluster__gpu={"base": "mi325x", "name": "new"})
    out = cli("sweep", path, "--report", tmp_path / "report.html", "--csv", tmp_path / "cells.csv").out
    for text in (" ".join(out.split()), (tmp_path / "report.html").read_text()):
        assert "In place of plan 1, run plan 2" in text and "leans less" in text
        assert "4 x new~" in text and "datasheet" in text
    (row,) = csv.DictReader((tmp_path / "cells.csv").read_text().splitlines())
    assert (row["plan_id"], row["recommended_plan_id"], row["datasheet_only"]) == ("1", "2", "True")
    assert "recommends plan 2: it leans less" in cli("show", 1).out
    assert [plan["plan_id"] for plan in cli("plans", "--recommended", "--json").json] == [2]
    assert "leans less" in " ".join(cli("plans").out.split())


def test_a_failure_is_recorded_and_nothing_fitting_is_a_result(cli, sweep_file, any_db):
    path = sweep_file(
        model=["llama-3.2-1b", "llama-3.1-70b"],
        cluster__gpu="a100",
        cluster__num_gpus=4,
        train__precision=["bf16", "fp8"],
    )
    for expected in ([4, 0, 2, 2], [4, 2, 0, 2]):
        outcome = cli("sweep", path, "--json", "--db", any_db)
        assert (outcome.code, counts(outcome)) == (0, expected)
    assert [cell["status"] for cell in outcome.json["cells"]] == ["proven", "failed", "infeasible", "failed"]
    assert "memory" in outcome.json["cells"][2]["reason"]
    assert "and 1 more failed" in outcome.err
    recorded = cli("sql", "SELECT * FROM failed_cells", "--json", "--db", any_db).json
    assert ["no fp8" in row["reason"] for row in recorded] == [True, True]


def test_a_bug_in_one_cell_spares_the_rest_and_is_tried_again(cli, sweep_file, monkeypatch):
    search = run.run_search
    with monkeypatch.context() as patch:
        patch.setattr(
            run, "run_search", lambda job, **given: search(job, **given) if job.cluster.num_gpus[0] > 4 else 1 / 0
        )
        outcome = cli("sweep", sweep_file(), "--json")
    assert (outcome.code, counts(outcome)) == (1, [2, 0, 1, 1])
    assert "ZeroDivisionError" in outcome.err
    assert counts(cli("sweep", sweep_file(), "--json")) == [2, 1, 1, 0]
    assert cli("sql", "SELECT * FROM failed_cells", "--json").json == []


def test_a_cell_and_its_search_are_one_transaction(cli, sweep_file, any_db, stored, monkeypatch):
    save = cells.save_search

    def save_then_fail(*args, **keywords):
        save(*args, **keywords)
        raise StoreError("the disk is full")

    monkeypatch.setattr(cells, "save_search", save_then_fail)
    assert cli("sweep", sweep_file(), "--db", any_db).code == 1
    assert stored(any_db) == {}


def test_two_coordinators_store_a_cell_once(sweep_file, any_db, stored):
    from meshplan.planner.sweeps.run import Sweep
    from meshplan.planner.sweeps.tasks import run_task

    with open_store(any_db) as store:
        sweeps = [Sweep(load_sweep(sweep_file()), store) for _ in range(2)]
        for sweep in sweeps:
            sweep.store(((task, run_task(task)) for task in sweep.tasks()), lambda done: None)
    assert [(sweep.counts.done_now, sweep.counts.done_before) for sweep in sweeps] == [(2, 0), (0, 2)]
    assert len(stored(any_db)) == 2


@pytest.mark.parametrize("seed", range(20))
def test_the_pareto_front_is_what_nothing_dominates(seed):
    dice = random.Random(seed)
    points = [Point(cell, dice.randint(1, 8), dice.randint(1, 8), None) for cell in range(15)]
    pairs = {(point.days, point.gpu_hours) for point in points}
    undominated = [pair for pair in sorted(pairs) if not any(a <= pair[0] and b <= pair[1] for a, b in pairs - {pair})]
    assert [(point.days, point.gpu_hours) for point in pareto_front(points, "gpu_hours")] == undominated


def test_scaling_pays_up_to_the_fastest_efficient_count():
    """An awkward count on the way, here the third, does not end it."""
    days_and_hours = [(100, 110), (45, 100), (40, 135), (27, 120), (20, 180), (21, 380)]
    series = Series("gpu", {}, [Point(cell, *pair, None) for cell, pair in enumerate(days_and_hours)])
    assert (series.knee.cell, series.past_knee.cell) == (3, 4)


@pytest.mark.parametrize(
    ("fields", "days", "spend"),
    [
        ({"cluster__price_per_gpu_hour": {"h100": 1, "b200": 9}}, "train_days", "cost"),
        ({}, "train_days", "gpu_hours"),
        (
            {"reliability": {"failures_per_gpu_year": 900, "checkpoint_gb_per_s": 0.1, "restart_s": 900}},
            "train_days_with_failures",
            "gpu_hours_with_failures",
        ),
    ],
)
def test_each_model_has_its_own_front(cli, sweep_file, fields, days, spend):
    path = sweep_file(
        model=["llama-3.2-1b", "gpt2"], cluster__gpu=["h100", "b200"], cluster__num_gpus=[4, 64], **fields
    )
    rows = cli("sweep", path, "--json").json["cells"]
    for row in rows:
        rivals = [other for other in rows if other["model"] == row["model"] and other is not row]
        assert row["pareto"] == (not any(o[days] <= row[days] and o[spend] <= row[spend] for o in rivals))
    text = cli("sweep", path).out
    listed = re.findall(r"^ *>?(\d+)  \d+ x ", text, re.MULTILINE)
    assert sorted(map(int, listed)) == sorted(row["plan_id"] for row in rows if row["pareto"])
    assert "Where scaling stops paying" in text
    assert max(map(len, text.splitlines())) <= 80


def test_without_total_tokens_the_summary_is_for_a_trillion(cli, sweep_file):
    assert "for each 1T tokens" in cli("sweep", sweep_file(train__total_tokens=None)).out


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_the_report_stands_alone_and_keeps_names_as_text(cli, sweep_file, tmp_path):
    name = "=1+1</title><script>alert(1)</script>"
    gpus = [{"base": "h100", "name": name}, "a100"]
    path = sweep_file(cluster__gpu=gpus, train__precision=["bf16", "fp8"])
    report, table = tmp_path / "report.html", tmp_path / "cells.csv"
    rows = cli("sweep", path, "--name", name, "--report", report, "--csv", table, "--json").json["cells"]

    page = Page(report.read_text())
    assert name in page.text
    assert "no fp8" in page.text
    assert not [tag for tag, given in page.tags if tag in ("script", "link") or {"src", "href"} & set(given)]
    plots = [given for tag, given in page.tags if tag == "svg" and "viewbox" in given]
    marks = [given["transform"] for tag, given in page.tags if tag == "g"]
    assert (len(plots), len(marks)) == (2, 2 * 6 + 3)  # each planned cell in each plot, and the legend
    for mark in marks:
        x, y = map(float, re.findall(r"[\d.]+", mark))
        assert 0 < x < 560 and 0 < y < 360

    written = list(csv.DictReader(table.read_text().splitlines()))
    assert [row["step_time_s"] for row in written] == [str(row["step_time_s"] or "") for row in rows]
    assert written[0]["gpu"] == "'" + name
    assert cli("sweep", path, "--csv", "-").out == table.read_text()


def test_a_report_of_one_cell_or_of_no_plan(cli, sweep_file, tmp_path):
    for model in ("gpt2", "llama-3.1-405b"):
        outcome = cli("sweep", sweep_file(model=model, cluster__num_gpus=4), "--report", tmp_path / "report.html")
        assert outcome.code == 0
        assert model in Page((tmp_path / "report.html").read_text()).text
    assert "No cell has a plan" in outcome.out


def test_bad_arguments_are_refused_before_any_work(cli, sweep_file, tmp_path, db):
    path, out = sweep_file(), tmp_path / "out"
    for flags in (
        ["--report", tmp_path / "absent" / "report.html"],
        ["--report", tmp_path],
        ["--csv", path],
        ["--csv", db],
        ["--csv", out, "--report", out],
        ["--csv", "-", "--json"],
        ["--workers", 0],
        ["--set", "train.seq_len=[]"],
    ):
        outcome = cli("sweep", path, *flags)
        assert (outcome.code, outcome.out) == (2, ""), flags
    assert not db.exists()
    assert json.loads(path.read_text())
