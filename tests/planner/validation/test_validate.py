import json
from dataclasses import fields
from math import log
from xml.etree import ElementTree

import pytest

from meshplan.models.catalogue.fitted import DEFAULT_CONSTANTS, FITTED_PATH
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.runs import read_runs
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.workload.constants import Constants
from meshplan.planner.validation import BUILTIN_RUNS_PATH, OTHER_RUNS_PATH
from meshplan.planner.validation.score import by_source, predict, score

# In percent. A change that needs one of these raised has made the model worse.
TUNED_CEILINGS = {
    "unanswered": 0,
    "time_mean": 8.4,
    "time_median": 6.5,
    "time_moe_mean": 11.5,
    "compute_mean": 4,
    "memory_mean": 1,
    "regret_of_sources": 3,
    "said_fits_but_oom": 6,
    "said_oom_but_ran": 5.5,
}
ORDINARY_CEILINGS = {"unanswered": 0, "time_mean": 18, "regret_of_sources": 4, "said_oom_but_ran": 6}


def job(gpu="H100", **layout):
    train = {"seq_len": 4096, "global_batch_size": 64}
    return {"model": "llama-3.1-8b", "cluster": {"gpu": gpu, "num_gpus": 8}, "train": train, "layout": layout}


def write_runs(path, runs):
    path.write_text("".join(json.dumps(run) + "\n" for run in runs))
    return path


@pytest.fixture(scope="module")
def builtin():
    return predict(read_runs(BUILTIN_RUNS_PATH), {})


def over(predictions, ceilings):
    scores = score(predictions).model_dump()
    return {name: scores[name] for name, ceiling in ceilings.items() if scores[name] > ceiling}


def test_accuracy_on_tuned_runs_has_not_fallen_back(builtin):
    assert over(builtin, TUNED_CEILINGS) == {}
    assert score(builtin).interval_holds > 80 and score(builtin).interval_width < 1.5


def test_accuracy_on_ordinary_runs_has_not_fallen_back():
    others = predict(read_runs(OTHER_RUNS_PATH), {})
    assert over(others, ORDINARY_CEILINGS) == {} and all(each.run.credit for each in others)
    assert score(others).interval_holds > 70 and score(others).interval_width < 1.8
    scores = {source: score(own) for source, own in by_source(others).items()}
    assert scores["one-rank-deepspeed"].memory_mean < 2 and scores["one-rank-deepspeed"].compute_mean < 10
    assert scores["one-rank-peft"].memory_mean < 2 and scores["one-rank-peft"].compute_mean < 6
    assert scores["kwai"].memory_mean < 3
    assert scores["titan-moe"].said_oom_but_ran == 0


def test_the_largest_moe_run_is_within_a_tenth(builtin):
    (deepseek,) = (each for each in builtin if each.run.source == "deepseek-v3")
    assert abs(deepseek.error("step_time_s")) < 10


def test_every_builtin_run_is_credited(builtin):
    assert all(each.run.credit for each in builtin)


def test_every_constant_is_fitted():
    assert set(json.loads(FITTED_PATH.read_text())) == {field.name for field in fields(Constants)}


def test_the_runs_push_few_constants_to_the_end_of_their_range():
    """The fit cannot leave a range. A constant that rests at one end stands in for a cause that the model lacks."""
    at_an_end = []
    for field in fields(Constants):
        low, high = field.metadata["range"]
        if not 0.01 < log(getattr(DEFAULT_CONSTANTS, field.name) / low) / log(high / low) < 0.99:
            at_an_end.append(field.name)
    assert len(at_an_end) <= 2, at_an_end


def changed_by(predictions, **renamed):
    """The runs whose estimate changes when the job and these fields of its model are renamed."""
    changed = []
    for each in predictions:
        model = each.run.job.model.model_copy(update=renamed)
        after = estimate_job(each.run.job.model_copy(update={"model": model, "name": "z"}))
        if (after.step_time_s, after.peak_allocated_gib) != (each.step_time_s, each.peak_allocated_gib):
            changed.append(each.run)
    return changed


def test_no_estimate_depends_on_a_name(builtin):
    assert [run.id for run in changed_by(builtin[::5], name="x")] == []


def test_the_family_matters_only_where_hugging_faces_model_code_runs(builtin):
    assert {run.job.software.framework for run in changed_by(builtin[::5], family="y")} == {"deepspeed", "transformers"}


@pytest.mark.parametrize(
    ("gpu", "validated"), [("H100", True), ("H20", False), ("MI300X", False), ("Ascend 910B", False)]
)
def test_an_estimate_says_when_no_run_backs_it(gpu, validated):
    assert (estimate_job(load_job(job(gpu))).outside_validation == ()) == validated


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"train.optimizer_state_dtype": "int8"}, "8-bit"),
        ({"train.mean_document_len": 64}, "packed documents"),
    ],
)
def test_an_estimate_names_a_technique_that_no_fitted_run_uses(settings, named):
    (reason,) = estimate_job(load_job(job("H100"), overrides=settings)).outside_validation
    assert named in reason


def test_scores_of_runs_with_known_errors(cli, tmp_path):
    layouts = [{"tp": tp} for tp in (1, 2, 4, 8)]
    times_s = [estimate_job(load_job(job(**layout))).step_time_s for layout in layouts]
    # The layout predicted best runs twice as long as predicted; the others run as predicted.
    measured_s = [time_s * (2 if time_s == min(times_s) else 1) for time_s in times_s]
    runs = [
        {"source": "sweep", "group": "g", "job": job(**layout), "measured": {"step_time_s": time_s}}
        for layout, time_s in zip(layouts, measured_s, strict=True)
    ]
    runs.append({"source": "single", "job": job(tp=8), "measured": {"step_time_s": times_s[3] / 1.25}})
    runs.append({"source": "single", "job": job(tp=8), "measured": {"oom": True}})
    report = cli("validate", write_runs(tmp_path / "runs.jsonl", runs), "--json").json
    assert report["sources"]["sweep"]["time_mean"] == pytest.approx(50 / 4)
    assert report["overall"]["time_mean"] == pytest.approx((50 / 4 + 25) / 2)
    assert report["overall"]["regret_mean"] == pytest.approx(100 * (2 * min(times_s) / min(measured_s) - 1))
    assert report["overall"]["said_fits_but_oom"] == 100
    assert report["overall"]["memory_mean"] is None


def test_a_run_with_no_estimate_is_named_and_counts_as_wrong(cli, tmp_path):
    runs = [{"id": "odd", "job": job(tp=3), "measured": {"step_time_s": 1}}]
    result = cli("validate", write_runs(tmp_path / "runs.jsonl", runs), "--json")
    assert (result.json["overall"]["unanswered"], result.json["overall"]["time_mean"]) == (1, 100)
    assert "odd" in result.err


def test_csv_runs_are_scored_and_drawn(cli, tmp_path):
    runs = tmp_path / "runs.csv"
    runs.write_text(
        "source,model,gpu,num_gpus,seq_len,global_batch_size,step_time_s\n$a^<b>$,gpt2,H100,8,1024,64,0.1\n"
    )
    result = cli("validate", runs, "--plot", tmp_path / "plot.svg")
    assert result.code == 0 and "$a^<b>$" in result.out
    assert ElementTree.parse(tmp_path / "plot.svg").getroot().tag.endswith("svg")


def test_an_ignored_column_is_named_once(cli, tmp_path):
    runs = tmp_path / "runs.csv"
    runs.write_text(
        "model,gpu,num_gpus,seq_len,global_batch_size,step_time_s,operator\n" + "gpt2,H100,8,1024,64,0.1,ops\n" * 2
    )
    result = cli("validate", runs)
    assert result.code == 0 and result.err.count("operator") == 1


@pytest.mark.parametrize("plot", ["plot.txt", "absent/plot.png"])
def test_a_plot_that_cannot_be_written_is_bad_input(cli, tmp_path, plot):
    runs = write_runs(tmp_path / "runs.jsonl", [{"job": job(), "measured": {"step_time_s": 1}}])
    result = cli("validate", runs, "--plot", tmp_path / plot)
    assert result.code == 2 and "--plot" in result.err
