import json
from statistics import mean

import pytest

import meshplan
from meshplan.models.catalogue import find_gpu
from meshplan.models.catalogue.cost_tables import builtin_table
from meshplan.models.inputs.workloads import estimate_job

# model, GPUs, tp, pp, sequence
FITTED = [("llama-3.1-8b", 8, 1, 1, 4096), ("llama-3.1-8b", 64, 8, 1, 16384), ("llama-3.1-70b", 64, 8, 4, 4096)]
FITTED += [("llama-2-7b", 128, 1, 1, 2048), ("llama-3.2-1b", 16, 2, 1, 8192)]
OTHERS = [("llama-3.1-70b", 128, 4, 8, 8192), ("qwen3-8b", 32, 2, 1, 4096), ("llama-2-7b", 64, 4, 2, 2048)]
SITE = {"matmul": 1.15, "memory_bound": 1.5, "attention": 1.2, "scaleout": 1.8, "scaleup": 1.3, "launch": 1.2}


def job_of(model, num_gpus, tp, pp, seq_len, framework="megatron", gpu="H100"):
    return {
        "model": model,
        "cluster": {"gpu": gpu, "num_gpus": num_gpus},
        "train": {"seq_len": seq_len, "global_batch_size": 128},
        "software": {"framework": framework},
        "layout": {"tp": tp, "pp": pp},
    }


def site_time_s(case):
    table = builtin_table(find_gpu("H100")).with_factors("megatron", SITE)
    return estimate_job(meshplan.load_job(job_of(*case)), table).step_time_s


def mean_error():
    return mean(abs(meshplan.estimate(job_of(*case)).step_time_s / site_time_s(case) - 1) for case in OTHERS)


@pytest.fixture
def runs_file(tmp_path):
    def write(times_s, cases=FITTED, field="step_time_s"):
        runs = [{"job": job_of(*case), "measured": {field: s}} for case, s in zip(cases, times_s, strict=True)]
        (tmp_path / "runs.jsonl").write_text("".join(json.dumps(run) + "\n" for run in runs))
        return tmp_path / "runs.jsonl"

    return write


def test_five_runs_predict_the_sites_others_and_nobody_elses(cli, runs_file):
    strangers = [job_of(*OTHERS[1], framework="torchtitan"), job_of(*OTHERS[1], gpu="H200")]
    before = [meshplan.estimate(job).step_time_s for job in strangers]
    assert mean_error() > 0.12
    path = runs_file(map(site_time_s, FITTED))
    assert cli("calibrate", "--runs", path, "--json").json["status"] == "activated"
    assert mean_error() < 0.07
    assert [meshplan.estimate(job).step_time_s for job in strangers] == before
    assert cli("calibrate", "--runs", path, "--json").json["status"] == "unchanged"


def test_one_odd_run_does_not_drag_the_rest(cli, runs_file):
    times_s = list(map(site_time_s, FITTED))
    times_s[0] *= 2
    assert cli("calibrate", "--runs", runs_file(times_s)).code == 0
    assert mean_error() < 0.08


def test_runs_as_predicted_leave_the_defaults(cli, runs_file):
    path = runs_file([meshplan.estimate(job_of(*case)).step_time_s for case in FITTED])
    factors = cli("calibrate", "--runs", path, "--json").json["site_fits"]["megatron"]["factors"]
    assert list(factors.values()) == pytest.approx([1] * len(factors), abs=1e-3)


def test_compute_times_say_nothing_of_the_links(cli, runs_file):
    path = runs_file([1.3 * meshplan.estimate(job_of(*case)).compute_time_s for case in FITTED], field="compute_time_s")
    factors = cli("calibrate", "--runs", path, "--json").json["site_fits"]["megatron"]["factors"]
    assert (factors["scaleup"], factors["scaleout"]) == (1, 1) and factors["matmul"] > 1.2


def test_a_slowdown_that_is_later_measured_does_not_count_twice(cli, runs_file, profile):
    cli("calibrate", "--runs", runs_file(map(site_time_s, FITTED)))
    assert cli("calibrate", "--from", profile(SITE["matmul"]), "--json").json["active"]
    times_s = [meshplan.estimate(job_of(*case)).step_time_s for case in FITTED]
    assert times_s == pytest.approx(list(map(site_time_s, FITTED)), rel=0.03)


def test_times_in_the_wrong_unit_are_set_aside(cli, runs_file):
    time_s = site_time_s(FITTED[0])
    outcome = cli("calibrate", "--runs", runs_file([time_s * 1000, time_s / 60], [FITTED[0]] * 2))
    assert "no new table" in outcome.err and "in seconds?" in outcome.err and "datasheet peak" in outcome.err
    assert cli("tables", "--json").json == []
