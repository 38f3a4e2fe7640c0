"""`size` against a search at every GPU count."""

import json

import pytest

import meshplan
from meshplan.planner.search.run import run_search

MOST_GPUS = 48
COUNTS = [*range(1, 8), *range(8, MOST_GPUS + 1, 8)]
JOB = {
    "model": "qwen3-4b",
    "cluster": {"gpu": {"base": "h100", "memory_gib": 20}, "price_per_gpu_hour": 2},
    "train": {"seq_len": 2048, "global_batch_size": 64, "total_tokens": "100B"},
    "layout": {"schedule": "1f1b", "micro_batch_size": 1, "zero": 1},
    "search": {"max_gpus": MOST_GPUS, "top": 1, "refine": False},
}
FAILURES = {"failures_per_gpu_year": 500, "checkpoint_gb_per_s": 1, "restart_s": 300}


@pytest.fixture(scope="module")
def best_plans():
    """By GPU count, with `with_failures`."""
    jobs = {n: meshplan.load_job(JOB | {"reliability": FAILURES}, overrides={"cluster.num_gpus": n}) for n in COUNTS}
    return {count: result.plans[0] for count, job in jobs.items() if (result := run_search(job)).plans}


@pytest.fixture
def size(cli, tmp_path):
    def run(*flags, **sections):
        path = tmp_path / "job.json"
        path.write_text(json.dumps(JOB | sections))
        return cli("size", path, *flags)

    return run


def test_the_fewest_that_fit(size, best_plans, cli):
    (answer,) = size("--json").json["sizes"]
    best = best_plans[min(best_plans)]
    assert 1 < best.num_gpus == answer["num_gpus"]
    assert (answer["status"], answer["cost"], answer["train_days"]) == ("proven", best.cost, best.train_days)
    assert cli("show", answer["plan"]["plan_id"], "--json").json["layout"] == answer["plan"]["layout"]


@pytest.mark.parametrize(("count", "margin", "failures"), [(16, 0.9999, False), (16, 1.0001, True), (24, 1.0001, True)])
def test_the_fewest_that_finish_in_time(size, best_plans, count, margin, failures):
    days = {n: (plan.with_failures if failures else plan).train_days for n, plan in best_plans.items()}
    deadline = days[count] * margin
    outcome = size("--deadline-days", deadline, "--json", **({"reliability": FAILURES} if failures else {}))
    (answer,) = outcome.json["sizes"]
    assert answer["num_gpus"] == min(n for n in days if days[n] <= deadline)
    assert answer["train_days"] == days[answer["num_gpus"]]


def test_a_size_that_is_late_at_its_slow_end_comes_with_one_that_is_not(size, best_plans):
    def slow_days(plan):
        return plan.train_days * plan.step_time_interval_s[1] / plan.step_time_s

    deadline = 1.001 * best_plans[16].train_days
    (answer,) = size("--deadline-days", deadline, "--json").json["sizes"]
    assert (answer["num_gpus"], answer["meets_at_slow_end"]) == (16, False)
    assert answer["likely_days"][1] == pytest.approx(slow_days(best_plans[16]))
    assert answer["safe"]["num_gpus"] == min(n for n, plan in best_plans.items() if slow_days(plan) <= deadline)
    assert answer["safe"]["likely_days"][1] <= deadline


@pytest.mark.parametrize("margin", [1.0001, 0.9999])
def test_the_soonest_for_a_cost(size, best_plans, margin):
    """Failures make more GPUs dearer."""
    runs = {n: plan.with_failures for n, plan in best_plans.items() if n not in (5, 7, 40)}  # the plain counts
    most = runs[32].cost * margin
    (answer,) = size("--max-cost", most, "--json", reliability=FAILURES).json["sizes"]
    assert answer["train_days"] == min(run.train_days for run in runs.values() if run.cost <= most)


def test_a_cost_that_nothing_meets_or_that_has_no_price(size):
    outcome = size("--max-cost", "0.1k", "--max-gpus", 8)
    assert (outcome.code, "the cheapest" in " ".join(outcome.out.split())) == (3, True)
    outcome = size("--max-cost", 100, cluster={"gpu": "h100"})
    assert (outcome.code, "needs a price" in outcome.err) == (2, True)


def test_a_gpu_without_the_precision_gets_a_row_and_an_unmeasured_one_a_mark(size):
    cluster = {"gpu": ["a100", "mi325x"], "price_per_gpu_hour": {"a100": 1, "mi325x": 2}}
    outcome = size("--precision", "fp8", cluster=cluster)
    assert outcome.code == 0 and "A100_80G_SXM: It has no fp8" in outcome.out and "MI325X~" in outcome.out
    assert max(map(len, outcome.out.splitlines())) <= 80


@pytest.mark.slow
def test_a_smaller_count_that_only_a_refined_search_gets_in_time_is_found(size):
    """Three stages hold the head beside as many layers as the others, unless they are split unevenly."""
    job = {"cluster": {"gpu": "h100", "num_gpus": [6, 9]}, "layout": JOB["layout"] | {"pp": 3, "tp": 1, "cp": 1}}
    job["train"] = JOB["train"] | {"global_batch_size": 48}
    balanced, refined = (
        run_search(meshplan.load_job(JOB | job, overrides={"cluster.num_gpus": 6, "search.refine": refine})).plans[0]
        for refine in (False, True)
    )
    deadline = (balanced.train_days + refined.train_days) / 2
    answers = [size("--deadline-days", deadline, "--json", flag, **job).json for flag in ("--no-refine", "--refine")]
    assert [answer["sizes"][0]["num_gpus"] for answer in answers] == [9, 6]


def test_a_larger_count_that_costs_less_is_offered(size):
    """Seven stages of 36 layers are uneven; eight GPUs need no pipeline."""
    flags = ["--num-gpus", 7, "--num-gpus", 8, "--deadline-days", 1000]
    cluster = {"gpu": "h100", "price_per_gpu_hour": 2}
    (answer,) = size(*flags, "--json", cluster=cluster).json["sizes"]
    assert (answer["num_gpus"], answer["cheaper"]["num_gpus"]) == (7, 8)
    assert answer["cheaper"]["cost"] < answer["cost"] and answer["cheaper"]["train_days"] < answer["train_days"]
    assert "cheapest of these: 8 x" in size(*flags, cluster=cluster).out


def test_a_list_of_counts_is_kept_and_one_count_is_not(size, best_plans):
    assert size("--num-gpus", 40, "--num-gpus", 1, "--num-gpus", 16, "--json").json["sizes"][0]["num_gpus"] == 16
    outcome = size("--num-gpus", 40, "--json")
    assert (outcome.json["sizes"][0]["num_gpus"], "left aside" in outcome.err) == (min(best_plans), True)


def test_pins_and_degrees_narrow_the_counts(size):
    assert size("--pp", 3, "--tp", 4, "--json").json["sizes"][0]["num_gpus"] == 24
    assert size("--set", "search.degrees=pow2", "--json").json["sizes"][0]["num_gpus"].bit_count() == 1
    assert size("--pp", 100).code == 2


def test_each_gpu_type_gets_its_own_answer(size, db):
    gpus = ["b200", {"base": "h100", "memory_gib": 1}]
    outcome = size("--no-store", "--json", cluster={"gpu": gpus})
    assert [answer["num_gpus"] for answer in outcome.json["sizes"]] == [1, None]
    assert "memory" in outcome.json["sizes"][1]["reasons"][0]
    assert (outcome.code, db.exists()) == (0, False)


def test_it_names_the_cheapest(size):
    out = size(cluster={"gpu": ["h200", "b200"], "price_per_gpu_hour": {"h200": 90, "b200": 1}}).out
    assert "cheapest of these: 1 x B200_180G_SXM. `meshplan show 2`" in out


def test_a_deadline_that_nothing_meets(size):
    outcome = size("--deadline-days", 0.001)
    assert (outcome.code, "No count up to 48 finishes in time" in outcome.out) == (3, True)


def test_with_no_time_the_answer_is_a_power_of_two_and_unproven(size, best_plans):
    outcome = size("--deadline-days", 1.01 * best_plans[24].train_days, "--time-budget-s", 0, "--json")
    assert [outcome.json["sizes"][0][key] for key in ("num_gpus", "status")] == [32, "budget"]


def test_bad_deadlines(size):
    for days in (0, -1, "nan", "inf", "soon"):
        assert size("--deadline-days", days).code == 2
    outcome = size("--deadline-days", 30, train={"seq_len": 2048, "global_batch_size": 64})
    assert (outcome.code, "total_tokens" in outcome.err) == (2, True)
