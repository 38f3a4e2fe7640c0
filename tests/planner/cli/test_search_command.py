import json

import pytest

from meshplan.planner.cli.common import number
from meshplan.planner.cli.search import print_search
from meshplan.storage import searches
from meshplan.storage.errors import StoreError
from meshplan.storage.store import open_store

FLAGS = ["--model", "llama-3.2-1b", "--gpu", "h100", "--num-gpus", 8, "--seq-len", 2048, "--global-batch-size", 64]


def test_a_search_prints_its_ranking_and_stores_it(cli, job_file):
    outcome = cli("search", job_file)
    assert outcome.code == 0
    assert "Ranking proven" in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 80
    rows = cli("plans", "--json").json
    assert [row["rank"] for row in rows] == [1, 2, 3]
    for row in rows:
        line = next(line for line in outcome.out.splitlines() if line.strip(" >").split()[:2] == [str(row["rank"])] * 2)
        assert line.split()[-3:] == [number(row[name]) for name in ("train_days", "gpu_hours", "cost")]


def test_a_ranking_with_failures_shows_the_figures_that_count_them(cli, job_file):
    failures = "reliability={failures_per_gpu_year: 50, checkpoint_gb_per_s: 0.1, restart_s: 600}"
    text = cli("search", job_file, "--set", failures).out
    best = cli("show", 1, "--json").json
    assert number(best["with_failures"]["cost"]) in text.split()
    assert number(best["cost"]) not in text.split()
    assert "count failures" in text


def test_flags_alone_give_what_the_file_gives(cli, searched):
    flagged = cli("search", *FLAGS, "--top", 3, "--no-refine", "--json").json
    assert {"search_id", "status", "gap", "feasible_layouts", "simulated", "plans"} <= set(flagged)
    assert flagged["search_id"] == searched["search_id"] + 1
    assert [plan["layout"] for plan in flagged["plans"]] == [plan["layout"] for plan in searched["plans"]]


def test_flags_override_the_file(cli, job_file):
    flags = ["--seq-len", "1,024", "--tp", 2, "--tp", 4, "--zero", "0, 1", "--seed", 5, "--no-refine", "--name", "mine"]
    settings = ["--set", "software.compiled=yes", "--set", "cluster.gpu={base: h100, memory_gib: 60}"]
    result = cli("search", job_file, *flags, *settings, "--json").json
    assert {plan["layout"]["tp"] for plan in result["plans"]} <= {2, 4}
    assert {plan["capacity_gib"] for plan in result["plans"]} == {60}
    [stored] = cli("sql", "SELECT * FROM searches", "--json").json
    job = json.loads(stored["job_json"])
    assert (stored["name"], stored["seed"]) == ("mine", 5)
    assert (job["train"]["seq_len"], job["train"]["global_batch_size"]) == (1024, 64)
    assert (job["layout"], job["software"]["compiled"]) == ({"tp": [2, 4], "zero": [0, 1]}, True)


def test_refine_reaches_the_stored_job(cli, job_file):
    assert cli("search", job_file, "--refine", "--top", 1).code == 0
    [stored] = cli("sql", "SELECT job_json FROM searches", "--json").json
    assert json.loads(stored["job_json"])["search"]["refine"] is True


def test_nothing_fits_exits_3_with_the_reasons(cli, job_file):
    outcome = cli("search", job_file, "--model", "llama-3.1-405b", "--json")
    assert (outcome.code, outcome.json["status"], outcome.json["plans"]) == (3, "infeasible", [])
    printed = cli("search", job_file, "--model", "llama-3.1-405b")
    assert printed.code == 3
    assert outcome.json["reasons"]
    assert all(reason in " ".join(printed.out.split()) for reason in outcome.json["reasons"])


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--seq-len", "-1"], "command line: train.seq_len"),
        (["--gpu", "H1000"], "cluster.gpu"),
        (["--objective", "speed"], "search.objective"),
        (["--set", "train.seq_length=1"], "seq_len?"),
        (["--set", "nonsense"], "KEY=VALUE"),
        (["--gpu", "A100 80G", "--precision", "fp8"], "train.precision"),
    ],
)
def test_bad_input_exits_2_and_stores_nothing(cli, job_file, db, flags, named):
    outcome = cli("search", job_file, *flags, "--json")
    assert (outcome.code, outcome.out) == (2, "")
    assert named in outcome.err
    assert not db.exists()


def test_missing_flags_are_named_together(cli):
    outcome = cli("search", "--model", "gpt2", "--gpu", "h100")
    assert outcome.code == 2
    assert "--seq-len, --global-batch-size" in outcome.err


def test_no_store_creates_no_database(cli, job_file, db):
    result = cli("search", job_file, "--no-store", "--json").json
    assert (result["search_id"], result["plans"][0]["plan_id"], db.exists()) == (None, None, False)


def test_a_search_that_cannot_be_stored_is_still_printed(cli, job_file, monkeypatch):
    def full_disk(*_, **__):
        raise StoreError("the disk is full")

    monkeypatch.setattr(searches, "save_search", full_disk)
    outcome = cli("search", job_file, "--json")
    assert (outcome.code, outcome.json["search_id"], len(outcome.json["plans"])) == (1, None, 3)
    assert "not stored: the disk is full" in outcome.err


def test_an_unproven_ranking_says_so_with_its_gap(searched, capsys):
    stored = searches.load_search(open_store(), searched["search_id"])
    print_search(stored.result.model_copy(update={"status": "budget", "gap": 0.034}), stored.job, as_json=False)
    text = " ".join(capsys.readouterr().out.split())
    assert "NOT proven" in text
    assert "3.4% better" in text


def test_a_ranking_says_how_far_to_trust_it(cli, job_file):
    search = "search", job_file, "--gpu", "mi300x"
    best = cli(*search, "--json").json["plans"][0]
    printed = " ".join(cli(*search).out.split())
    assert " to ".join(map(number, best["step_time_interval_s"])) in printed
    assert best["outside_validation"]
    assert all(reason in printed for reason in best["outside_validation"])


@pytest.mark.parametrize(("model", "warned"), [("gemma-2-2b", True), ("llama-3.2-1b", False)])
def test_a_model_that_the_framework_cannot_build_is_warned_of(cli, model, warned):
    job = "--model", model, "--gpu", "h100", "--num-gpus", 8, "--seq-len", 1024, "--global-batch-size", 8
    outcome = cli("search", *job, "--pp", 1, "--no-refine", "--no-store")
    assert (outcome.code, "cannot be exported" in outcome.err) == (0, warned)
    warnings = cli("search", *job, "--pp", 1, "--no-refine", "--json").json["warnings"]
    assert ("cannot be exported" in str(warnings)) == warned
