import json
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import meshplan
from meshplan.models.catalogue import find_gpu
from meshplan.models.catalogue.cost_tables import builtin_table
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.planner.trials import choose

JOB = {
    "model": "llama-3.2-1b",
    "cluster": {"gpu": "H100", "num_gpus": 32},
    "train": {"seq_len": 2048, "global_batch_size": 64},
    "layout": {"cp": 1, "pp": 1, "zero": 1, "recompute": "none", "tp": [1, 2, 4]},
    "search": {"refine": False},
}


def job_of(tp, micro_batch_size=1):
    return JOB | {"layout": JOB["layout"] | {"tp": tp, "micro_batch_size": micro_batch_size}}


def write_lines(path, lines):
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def megatron_log(layout, step_s):
    """Its arguments, as far as a trial's own job does not tell them, and its steps."""
    arguments = {"tensor_model_parallel_size": layout["tp"], "micro_batch_size": layout["micro_batch_size"]}
    dump = [f"  {name} {'.' * 20} {value}" for name, value in arguments.items()]
    steps = [f" iteration {n}/ 20 | elapsed time per iteration (ms): {1000 * step_s:.2f} |" for n in range(1, 11)]
    return "\n".join([f"{'-' * 24} arguments {'-' * 24}", *dump, f"{'-' * 20} end of arguments {'-' * 21}", *steps, ""])


@pytest.mark.slow
def test_the_loop_from_folders_through_logs_ends_at_the_sites_best_layout(cli, tmp_path):
    site = builtin_table(find_gpu("H100")).with_factors("megatron", {"scaleout": 8, "launch": 0.5})
    plans = meshplan.search(JOB, store=False).plans
    true_s = {
        it.layout: estimate_job(meshplan.load_job(JOB | {"layout": dict(it.layout)}), site).step_time_s for it in plans
    }
    assert true_s[plans[0].layout] > 1.05 * min(true_s.values())

    (tmp_path / "job.json").write_text(json.dumps(JOB))
    ask = "trials", tmp_path / "job.json", "--dir", tmp_path / "trials", "--count", 1
    folders = []
    while (answer := cli(*ask, "--json").json)["status"] == "try":
        (trial,) = answer["trials"]
        folders.append(folder := Path(trial["folder"]))
        assert len(set(folders)) == len(folders) < 5
        assert f"--tensor-model-parallel-size {trial['layout']['tp']}" in (folder / "megatron.args").read_text()
        step_s = estimate_job(meshplan.load_job(folder / "trial-job.yaml"), site).step_time_s
        (folder / "slurm-1.out").write_text(megatron_log(trial["layout"], step_s))
        assert (
            cli("calibrate", "--runs", *(it / "slurm-1.out" for it in folders), "--accept", "--json").json["added"] == 1
        )
    assert (answer["trials"], answer["tried"]) == ([], len(folders))
    assert answer["best"]["measured_step_time_s"] < 1.01 * min(true_s.values())
    assert "No more trials are needed" in cli(*ask).out


def test_among_names_the_count_with_the_failed_layout_last(cli, tmp_path):
    path = write_lines(tmp_path / "among.jsonl", [{"id": f"tp{tp}", "job": job_of(tp)} for tp in (8, 2, 1)])

    def named(count):
        return [trial["id"] for trial in cli("trials", "--among", path, "--count", count, "--json").json["trials"]]

    first, second, third = named(5)
    assert first == f"tp{min((8, 2, 1), key=lambda tp: meshplan.estimate(job_of(tp)).expected_step_time_s)}"
    failed = {"job": job_of(int(first[2:])), "measured": {"oom": True}}
    cli("calibrate", "--runs", write_lines(tmp_path / "runs.jsonl", [failed]))
    assert named(3) == [second, third, first]


def test_a_folder_that_was_edited_is_kept_when_asked_again(tmp_path):
    def ask():
        return meshplan.trials(among=[(1, job_of(2))], folder=tmp_path).trials[0].folder

    settings = Path(ask(), "your_settings.sh")
    settings.write_text("mine")
    assert (ask(), settings.read_text()) == (str(settings.parent), "mine")


def test_the_gain_is_the_normal_laws_and_a_layout_that_is_unlike_comes_before_a_twin(monkeypatch):
    workload, layout = workload_of(meshplan.load_job(job_of(2))), meshplan.estimate(job_of(2)).layout
    monkeypatch.setattr(choose, "step_times_at", lambda *_: np.ones(choose.SITES))
    unlike = layout.model_copy(update={"tp": 4, "zero": 0, "micro_batch_size": 2})
    options = [choose.Option(workload, layout), choose.Option(workload, unlike), choose.Option(workload, layout, 1.0)]
    first, second = choose.choose(options, 2)
    own = choose.LAYOUT_ERROR_SHARE * workload.validated.sites.dense_run
    apart = np.sqrt(2 * own**2 * (1 - choose.LIKENESS**3) + 2 * choose.TIMING_NOISE**2)
    assert (first.option, second.option) == (1, 0)
    assert first.expected_gain == pytest.approx(apart * norm.pdf(0), rel=0.15)


@pytest.mark.parametrize(
    ("lines", "words", "message"),
    [
        ([], [], "no jobs"),
        ([{"id": 1}], [], "line 1: job: expected the job itself"),
        ([{"id": "a", "job": JOB}], [], "id a"),
        ([{"id": 1, "job": job_of(1)}], ["--gpu", "h100"], "Leave out JOB"),
    ],
)
def test_bad_choices_are_refused(cli, tmp_path, lines, words, message):
    outcome = cli("trials", "--among", write_lines(tmp_path / "among.jsonl", lines), *words)
    assert outcome.code == 2 and message in " ".join(outcome.err.split())
