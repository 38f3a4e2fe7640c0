import json

import pytest

import meshplan
from meshplan.planner.api import job_of_plan


@pytest.fixture
def report(cli, tmp_path):
    def calibrate(*pairs):
        path = tmp_path / "runs.jsonl"
        path.write_text("".join(json.dumps({"job": job, "measured": measured}) + "\n" for job, measured in pairs))
        outcome = cli("calibrate", "--runs", path, "--json")
        assert outcome.code == 0, outcome.err
        return outcome.json

    return calibrate


def with_layout(job, **changes):
    return job | {"layout": job["layout"] | changes}


def with_room(job, share):
    """On a GPU of which its layout needs this share."""
    gpu = {"base": "H100", "name": "ours", "memory_gib": round(meshplan.estimate(job).peak_memory_gib / share, 1)}
    return job | {"cluster": job["cluster"] | {"gpu": gpu}}


@pytest.mark.parametrize("refine", [False, True])
def test_a_layout_that_ran_out_is_not_offered_again_however_roomy_it_seemed(report, job, refine):
    job = with_layout(job, tp=4, micro_batch_size=[1, 2]) | {"search": {"top": 2, "refine": refine}}
    first = meshplan.search(job, store=False).plans[0]
    assert first.peak_memory_gib < 0.7 * first.capacity_gib
    failed = job | {"layout": first.layout.model_dump(mode="json")}
    (conflict,) = report((failed, {"oom": True}))["conflicts"]
    assert "ran out of memory, though" in conflict
    again = meshplan.estimate(job_of_plan(meshplan.load_job(job), first))
    assert not again.fits and "reported to run out" in again.warnings[0]
    plans = meshplan.search(job, store=False).plans
    assert plans and all(plan.fits and plan.layout != first.layout for plan in plans)
    assert meshplan.estimate(failed | {"train": job["train"] | {"seq_len": 2048}}).fits


def test_a_job_whose_only_layout_ran_out_is_told_so(report, job):
    job = job | {"model": "llama-3.2-1b"}
    job = job | {"layout": meshplan.estimate(job).layout.model_dump(mode="json")}
    report((job, {"oom": True}))
    assert "reported to run out" in " ".join(meshplan.search(job, store=False).reasons)


def test_running_out_raises_the_margin_for_other_models_of_that_framework(report, job):
    job = with_room(job, 0.9)
    other = job | {"model": "qwen3-8b"}
    stranger = other | {"software": {"framework": "generic"}}
    before = [meshplan.estimate(it).peak_memory_gib for it in (other, stranger)]
    margin = report((job, {"oom": True}))["site_memory"]["megatron"]["margin"]
    assert 1 / 0.9 - 1 < margin < 0.3
    assert meshplan.estimate(other).peak_memory_gib == pytest.approx(before[0] * (1 + margin), rel=0.002)
    assert f"a margin of {margin:+.0%}" in meshplan.estimate(other).warnings[-1]
    assert meshplan.estimate(stranger).peak_memory_gib == before[1]


@pytest.mark.parametrize("more_gib", [-3, 0, 8])
def test_measured_memory_moves_the_estimate_to_it(report, job, more_gib):
    before = meshplan.estimate(job)
    report((job, {"peak_allocated_gib": before.peak_allocated_gib + more_gib}))
    assert meshplan.estimate(job).peak_memory_gib == pytest.approx(before.peak_memory_gib + more_gib, abs=0.8)


def test_neither_a_run_that_fitted_nor_a_light_stage_lowers_the_margin(report, job):
    staged = with_layout(job, pp=2)
    light = {"peak_allocated_gib": 0.7 * meshplan.estimate(staged).peak_allocated_gib}
    result = report((job, {"step_time_s": meshplan.estimate(job).step_time_s}), (staged, light))
    assert result["site_memory"]["megatron"]["margin"] == 0


def test_the_newer_of_a_failure_and_a_success_counts(report, job):
    report((job, {"oom": True}))
    priced = job | {"cluster": job["cluster"] | {"price_per_gpu_hour": 2}}  # the same run, told otherwise
    ran = report((priced, {"step_time_s": meshplan.estimate(job).step_time_s}))
    assert "offered again" in ran["conflicts"][0] and meshplan.estimate(job).fits
    failed = report((priced, {"oom": True}))
    assert "both run and run out" in failed["conflicts"][0] and not meshplan.estimate(job).fits


def test_memory_beyond_the_gpus_is_set_aside(report, job):
    result = report((job, {"peak_allocated_gib": 400}))
    assert result["cost_table_id"] is None and "of one GPU" in result["set_aside"][0]["reason"]
