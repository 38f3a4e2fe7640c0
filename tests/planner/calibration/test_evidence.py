"""Newer evidence against older, and fits that must not get in anyone's way."""

import json
import sqlite3
from contextlib import closing

import pytest

import meshplan
from meshplan.planner.calibration import learning, replan


@pytest.fixture
def job(job):
    """A good part of its step is on the network."""
    return job | {"software": {"dp_overlap": False}}


@pytest.fixture
def log(tmp_path, nccl_text):
    def write(op="all_reduce", bus_gb_per_s=330, ranks=16, nodes=2):
        path = tmp_path / f"{op}-{bus_gb_per_s}-{ranks}.log"
        path.write_text(nccl_text(op, ranks, nodes, bus_gb_per_s, sizes=[2**24, 2**27, 2**30, 2**33]))
        return path

    return write


@pytest.fixture
def runs(tmp_path):
    def write(*pairs):
        path = tmp_path / "runs.jsonl"
        path.write_text("".join(json.dumps({"job": job, "measured": {"step_time_s": s}}) + "\n" for job, s in pairs))
        return path

    return write


@pytest.fixture
def accept(cli):
    return lambda *words: cli("calibrate", *words, "--accept", "--json").json


def step_s(job, db=None):
    return meshplan.estimate(job, db).step_time_s


@pytest.mark.parametrize("ranks", [16, 32])
@pytest.mark.parametrize(("older", "newer"), [(330, 110), (110, 330)])
def test_a_newer_log_outranks_three_older_ones(accept, log, job, tmp_path, older, newer, ranks):
    earlier = [log(op, older) for op in ("all_reduce", "all_gather", "reduce_scatter")]
    latest = log("all_reduce", newer, ranks, ranks // 8)
    assert accept("--nccl", *earlier)["conflicts"] == []
    before_s = step_s(job)
    (conflict,) = accept("--nccl", *earlier, latest)["conflicts"]  # as with *.log
    assert "the newer log counts" in conflict and "all_gather" in conflict
    accept("--nccl", latest, "--db", tmp_path / "alone.db")
    assert step_s(job) == pytest.approx(step_s(job, tmp_path / "alone.db")) != pytest.approx(before_s, rel=0.05)


def test_logs_that_agree_all_stay_and_a_conflict_in_one_import_is_said(cli, accept, log):
    accept("--nccl", log(), log("all_gather"), log(bus_gb_per_s=100, ranks=8, nodes=1))
    assert accept("--nccl", log(bus_gb_per_s=300))["conflicts"] == []
    assert cli("tables", "--json").json[-1]["measurements"] == 3 * 4
    assert any("count alike" in it for it in accept("--nccl", log(bus_gb_per_s=320), log(bus_gb_per_s=90))["conflicts"])


def test_earlier_runs_do_not_undo_a_newer_log_and_later_ones_outrank_it(accept, log, runs, job, tmp_path):
    jobs = [job | {"train": job["train"] | {"global_batch_size": size}} for size in (8, 32, 128)]
    healthy_s = list(map(step_s, jobs))
    accept("--runs", runs(*zip(jobs, healthy_s, strict=True)))
    assert "earlier megatron runs" in accept("--nccl", log(bus_gb_per_s=80))["conflicts"][0]
    accept("--nccl", log(bus_gb_per_s=80), "--db", tmp_path / "alone.db")
    assert step_s(jobs[0]) == pytest.approx(step_s(jobs[0], tmp_path / "alone.db"), rel=0.1)
    assert step_s(jobs[0]) > 1.25 * healthy_s[0]
    mended = accept("--runs", runs(*((it, 1.001 * s) for it, s in zip(jobs, healthy_s, strict=True))))
    assert "nccl-tests logs say" in mended["conflicts"][-1]
    assert step_s(jobs[0]) == pytest.approx(healthy_s[0], rel=0.1)


def test_a_log_and_a_run_each_narrow_the_likely_range(accept, log, runs, job):
    def width():
        low_s, high_s = meshplan.estimate(job).step_time_interval_s
        return high_s / low_s

    unknown = width()
    accept("--nccl", log())
    logged = width()
    accept("--runs", runs((job, step_s(job))))
    assert unknown - 0.03 > logged > width() + 0.03


def test_one_run_on_a_slow_network_hardly_moves_a_single_node(accept, runs, job):
    wide = job | {"cluster": {"gpu": "H100", "num_gpus": 64}}
    one_node = job | {"cluster": {"gpu": "H100", "num_gpus": 8}}
    slow_s, before_s = 1.8 * step_s(wide), step_s(one_node)
    accept("--runs", runs((wide, slow_s)))
    assert (step_s(wide), step_s(one_node)) == pytest.approx((slow_s, before_s), rel=0.12)


def test_runs_that_no_factor_reconciles_do_not_spoil_the_rest(accept, runs, job):
    jobs = [job | {"train": job["train"] | {"global_batch_size": 32 * size}} for size in range(1, 7)]
    right_s = list(map(step_s, jobs))
    result = accept("--runs", runs(*((jobs[n], right_s[n] * (1 if n % 2 else 3)) for n in range(5))))
    assert step_s(jobs[5]) == pytest.approx(right_s[5], rel=0.05)
    assert any("disagree" in conflict for conflict in result["conflicts"])


def test_the_fit_holds_no_lock_and_starts_over_if_another_import_was_quicker(cli, db, log, runs, job, monkeypatch):
    fit_site, fits = learning.fit_site, []

    def interrupted(*arguments):
        with closing(sqlite3.connect(db, timeout=0)) as other:
            other.execute("BEGIN IMMEDIATE")
        fits.append(arguments)
        if len(fits) == 1:
            cli("calibrate", "--nccl", log())
        return fit_site(*arguments)

    monkeypatch.setattr(learning, "fit_site", interrupted)
    assert cli("calibrate", "--runs", runs((job, step_s(job)))).code == 0
    assert [table["measurements"] for table in cli("tables", "--json").json] == [4, 4 + 1] and len(fits) == 2

    # Runs of another framework, and a report of memory, leave that fit alone.
    before_s, other = step_s(job), job | {"software": {"framework": "generic"}}
    path = runs((other, step_s(other)))
    path.write_text(path.read_text() + json.dumps({"job": job, "measured": {"peak_allocated_gib": 50}}))
    assert list(cli("calibrate", "--runs", path, "--json").json["site_fits"]) == ["generic"]
    assert step_s(job) == before_s


def test_a_table_that_waits_is_told_by_an_exit_code_on_request(cli, profile):
    far = "calibrate", "--from", profile(2), "--if-older-than", "1d"
    assert cli(*far, "--fail-if-waiting").code == 4
    fresh = cli(*far, "--fail-if-waiting", "--json")
    assert (fresh.code, fresh.json["skipped"], fresh.json["waiting"]) == (4, "fresh", [1])
    assert [cli(*far).code, cli("replan").code, cli("replan", "--fail-if-waiting").code] == [0, 0, 4]
    assert "--accept" in cli("replan").err
    assert cli("calibrate", "--accept", "--fail-if-waiting").code == cli("replan", "--fail-if-waiting").code == 0


def test_two_replans_at_once_store_each_search_once(cli, db, sql, profile, job):
    for size in (16, 32):
        meshplan.search(job | {"cluster": {"gpu": "H100", "num_gpus": size}, "search": {"top": 1, "refine": False}})
    cli("calibrate", "--from", profile())
    second = []
    first = replan.replan(
        db, lambda phase, done, total: done == 1 and second.extend(replan.replan(db, lambda *_: None))
    )
    assert (len(first), len(second), sql("SELECT COUNT(*) FROM searches")) == (1, 1, [(4,)])
