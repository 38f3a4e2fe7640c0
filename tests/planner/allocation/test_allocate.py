"""`meshplan allocate`, from its file to the database and the report."""

import json
import re
from pathlib import Path
from xml.etree import ElementTree

import pytest

import meshplan
from meshplan.models.catalogue import find_gpu
from meshplan.models.inputs.fleets import fleet_to_dict, load_fleet
from meshplan.planner.calibration.tables import table_content
from meshplan.planner.sweeps import local
from meshplan.planner.sweeps.tasks import run_task
from meshplan.storage.cost_tables import save_table, set_active_table
from meshplan.storage.store import open_store

H100, A100 = "H100_80G_SXM", "A100_80G_SXM"
ODD_NAME = "<b>'fp8' & more"
JOB = {
    "model": "llama-3.2-1b",
    "train": {"seq_len": 2048, "global_batch_size": 64, "total_tokens": "100B"},
    "layout": {"tp": 1, "pp": 1, "cp": 1, "zero": 1, "recompute": "none", "micro_batch_size": 1},
    "search": {"top": 1, "refine": False},
}
FAILING = JOB | {"reliability": {"failures_per_gpu_year": 50, "checkpoint_gb_per_s": 1, "restart_s": 900}}
POOLS = [
    {"gpu": "h100", "num_gpus": 8, "price_per_gpu_hour": 2},
    {"gpu": A100, "num_gpus": 4, "price_per_gpu_hour": 1},
]
JOBS = [
    {"name": "base", "job": FAILING, "num_gpus": [4, 8], "deadline_days": 30},
    {"name": "anneal", "job": FAILING, "num_gpus": [4, 8], "after": "base"},
    {"name": ODD_NAME, "job": JOB | {"train": JOB["train"] | {"precision": "fp8"}}, "num_gpus": 4},
]


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    monkeypatch.setattr(local, "run_locally", lambda tasks, workers, stop: ((task, run_task(task)) for task in tasks))


@pytest.fixture
def fleet_file(tmp_path):
    def write(**fields):
        (tmp_path / "fleet.json").write_text(json.dumps({"fleet": POOLS, "jobs": JOBS} | fields))
        return tmp_path / "fleet.json"

    return write


def test_an_allocation_rests_on_stored_plans_and_is_stored_and_drawn(cli, fleet_file, any_db, tmp_path):
    def sql(query):
        return cli("sql", query, "--json", "--db", any_db).json

    outcome = cli("allocate", fleet_file(), "--json", "--db", any_db, "--report", tmp_path / "report.html")
    found = outcome.json
    assert (outcome.code, found["status"], found["reasons"]) == (0, "proven", [])
    base, anneal, fp8 = found["jobs"]
    assert base["end_day"] <= anneal["start_day"] and fp8["gpu"] == H100
    assert found["makespan_days"] == max(job["end_day"] for job in found["jobs"])

    rows = sql("SELECT j.*, p.* FROM allocation_jobs j JOIN plans p USING (plan_id)")
    assert {row["name"]: row["start_day"] for row in rows} == {job["name"]: job["start_day"] for job in found["jobs"]}
    for row in rows:
        on_paper = row["train_days_with_failures"] or row["train_days"]
        expected_days = on_paper * row["expected_step_time_s"] / row["step_time_s"]
        assert row["recommended"] and row["end_day"] - row["start_day"] == pytest.approx(expected_days)
    assert found["cost"] == pytest.approx(sum(row["expected_cost"] for row in rows))

    report = (tmp_path / "report.html").read_text()
    assert "<b>" not in report and not re.search(r"<script|https?:|src=", report)
    chart = ElementTree.fromstring(re.search(r"<svg.*</svg>", report, re.DOTALL)[0])
    widths = {bar[0].text.partition(":")[0]: float(bar.get("width")) for bar in chart.iter("rect") if len(bar)}
    pixels_a_day = [widths[job["name"]] / (job["end_day"] - job["start_day"]) for job in found["jobs"]]
    assert min(pixels_a_day) == pytest.approx(max(pixels_a_day), rel=0.01)

    again = cli("allocate", fleet_file(max_cost=found["cost"]), "--db", any_db)
    assert again.code == 0 and "running" not in again.err
    assert max(map(len, again.out.splitlines())) <= 80 and "Proven" in again.out
    assert sql("SELECT count(*) AS n FROM searches") == [{"n": 4}]  # base and anneal share theirs


def test_what_it_says_would_do_does(cli, fleet_file):
    first, second = ({"name": name, "job": JOB, "num_gpus": 8} for name in ("first", "second"))
    days = meshplan.allocate({"fleet": POOLS[:1], "jobs": [first]}).makespan_days
    jobs = [first | {"deadline_days": 1.5 * days}, second | {"deadline_days": 1.6 * days}]
    jobs.append({"name": "easy", "job": JOB, "num_gpus": 8, "after": ["first"], "deadline_days": 9 * days})
    outcome = cli("allocate", fleet_file(fleet=POOLS[:1], jobs=jobs), "--json")
    found = outcome.json
    assert (outcome.code, found["status"], found["jobs"]) == (3, "infeasible", [])
    assert [(clash["demand"], clash["job"]) for clash in found["clashes"]] == [
        ("deadline_days", "first"),
        ("deadline_days", "second"),
    ]
    assert (found["more_gpus"], found["more_days"]) == ({H100: 8}, {"second": pytest.approx(0.4 * days, rel=0.02)})
    assert "8 more GPUs" in found["reasons"][1] and "easy" not in found["reasons"][0]
    assert meshplan.allocate({"fleet": [POOLS[0] | {"num_gpus": 16}], "jobs": jobs}).status == "proven"
    jobs[1]["deadline_days"] += found["more_days"]["second"]
    assert meshplan.allocate({"fleet": POOLS[:1], "jobs": jobs}).status == "proven"


def test_a_job_that_fits_in_no_pool_is_told_why():
    found = meshplan.allocate({"fleet": POOLS, "jobs": [JOBS[2] | {"num_gpus": 32}]})
    assert (found.status, found.more_gpus) == ("infeasible", {H100: 24})
    assert "no fp8" in " ".join(found.reasons) and "asks for 32" in " ".join(found.reasons)


def test_it_goes_stale_with_a_cost_table_and_is_replanned_once(cli, any_db):
    def stale():
        return [bool(row["stale"]) for row in cli("sql", query, "--json", "--db", any_db).json]

    query = "SELECT stale FROM allocations ORDER BY allocation_id"
    old = meshplan.allocate({"fleet": POOLS, "jobs": [{"job": JOB, "num_gpus": 4}]}, any_db)
    assert (old.jobs[0].gpu, stale()) == (H100, [False])
    with open_store(any_db) as store:
        slowed = save_table(
            store, H100, "test", table_content(find_gpu(H100), [], None, {}, {}), {"megatron": {"matmul": 9.0}}
        )
        set_active_table(store, H100, slowed)
        assert stale() == [True]
        (report,) = cli("replan", "--json", "--db", any_db).json["allocations"]
        assert (report["new"]["jobs"][0]["gpu"], stale()) == (A100, [True, False])
        set_active_table(store, H100, None)
    assert cli("replan", "--json", "--db", any_db).json["allocations"] == []
    assert cli("sql", "SELECT count(*) AS n FROM searches", "--json", "--db", any_db).json == [{"n": 3}]


def test_jobs_are_read_beside_the_file_and_stored_whole(fleet_file, tmp_path):
    (tmp_path / "own.json").write_text(json.dumps(JOB | {"cluster": {"gpu": "b200", "num_gpus": 512}}))
    (tmp_path / "bare.json").write_text(json.dumps(JOB | {"cluster": {"num_gpus": 4}}))
    pools = [*POOLS, {"gpu": {"base": "h100", "memory_gib": 94}, "num_gpus": "1k", "scaleout_gbps": 100}, POOLS[0]]
    fleet = load_fleet(fleet_file(fleet=pools, jobs=[{"job": "own.json"}, {"job": "bare.json", "gpu": "a100 80g"}]))
    assert [(job.name, job.num_gpus, len(job.pools)) for job in fleet.jobs] == [("own", (), 4), ("bare", (4,), 1)]
    assert any("gives way" in note for note in fleet.notes)
    stored = load_fleet(fleet_to_dict(fleet), allow_files=False)
    assert (stored.pools, fleet_to_dict(stored)) == (fleet.pools, fleet_to_dict(fleet))
    with pytest.raises(meshplan.InputError, match="inline"):
        load_fleet({"fleet": POOLS, "jobs": [{"job": str(tmp_path / "own.json")}]}, allow_files=False)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"jobs": []}, "jobs: the list is empty"),
        ({"jobs": [JOBS[0], JOBS[0]]}, "jobs.2.name: two jobs"),
        ({"jobs": [JOBS[0] | {"after": "aneal"}, JOBS[1]]}, "Did you mean anneal"),
        ({"jobs": [JOBS[0] | {"after": "anneal"}, JOBS[1]]}, "base after anneal after base"),
        ({"jobs": [JOBS[0] | {"deadline": 3}]}, "Did you mean deadline_days"),
        ({"jobs": [JOBS[0] | {"gpu": "b200"}]}, "jobs.1.gpu: the fleet has no"),
        ({"jobs": [{"job": "gone.yaml"}]}, "gone.yaml"),
        ({"jobs": [{"job": JOB | {"train": {"seq_len": 8, "global_batch_size": 8}}}]}, "jobs.1.job.train.total_tokens"),
        ({"fleet": POOLS[1:]}, "jobs.3.job.train.precision"),
        ({"fleet": [{"gpu": "h100"}]}, "fleet.1.num_gpus"),
        ({"fleet": [{"gpu": "h1000", "num_gpus": 8}]}, "fleet.1.gpu"),
        ({"fleet": [{"gpu": "h100", "num_gpus": 8}], "max_cost": "5e6"}, "max_cost needs a price"),
    ],
)
def test_a_bad_file_names_its_field_and_stores_nothing(cli, fleet_file, db, fields, message):
    outcome = cli("allocate", fleet_file(**fields))
    assert outcome.code == 2 and message in outcome.err
    assert not db.exists()


def test_the_manual_names_every_key():
    from meshplan.models.jobs import fleet

    manual = (Path(__file__).parents[3] / "docs" / "commands.md").read_text()
    kinds = (fleet.Allocation, fleet.Booking, fleet.PoolUse, fleet.Clash)
    assert [key for kind in kinds for key in kind.model_fields if f"`{key}`" not in manual] == []
