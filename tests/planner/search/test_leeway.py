"""A cluster that has lost a node: fewer GPUs, a nearby batch, and the hints that say so."""

import pytest

import meshplan
from meshplan.models.inputs.jobs import load_job
from meshplan.planner.api import opened
from meshplan.planner.search.run import run_search
from meshplan.storage.searches import load_search

SHORT_OF_A_NODE = {  # 88 is 8 x 11, and the batch has no 11 in it
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 88},
    "train": {"seq_len": 2048, "global_batch_size": 1040},
    "layout": {"cp": 1, "tp": [1, 2], "recompute": "none", "micro_batch_size": 1},
    "search": {"top": 1},
}
TOO_LONG = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 8},
    "train": {"seq_len": 65536, "global_batch_size": 8},
    "software": {"framework": "transformers"},
    "layout": {"cp": 1, "tp": 1},
    "search": {"top": 1, "refine": False},
}


def best(job, changes):
    return next(iter(run_search(load_job(job, overrides=changes)).plans), None)


def test_a_ceiling_finds_the_best_of_the_counts_below_it():
    each = [best(SHORT_OF_A_NODE, {"cluster.num_gpus": count}) for count in range(8, 89, 8)]
    found = best(SHORT_OF_A_NODE, {"search.use_all_gpus": False})
    assert found.num_gpus < 88
    assert found.step_time_s == min(plan.step_time_s for plan in each if plan)


def test_a_tolerance_compares_nearby_batches_by_tokens_a_second():
    found = best(SHORT_OF_A_NODE, {"search.batch_tolerance": "2%"})
    each = [best(SHORT_OF_A_NODE, {"train.global_batch_size": batch}) for batch in (1034, 1040, 1045, 1056)]
    assert found.global_batch_size == 1056  # 12 x 88
    assert found.tokens_per_s == pytest.approx(max(plan.tokens_per_s for plan in each if plan))


def test_a_plan_with_a_moved_batch_is_stored_and_exported_with_it(tmp_path):
    db = tmp_path / "plans.db"
    (plan,) = meshplan.search(load_job(SHORT_OF_A_NODE, overrides={"search.batch_tolerance": 0.02}), db).plans
    assert "--global-batch-size 1056" in meshplan.export_plan(plan.plan_id, "megatron", db).text


@pytest.mark.parametrize("job", [SHORT_OF_A_NODE, TOO_LONG], ids=["short of a node", "too long"])
def test_following_a_hint_gives_what_it_promised(job, tmp_path):
    result = meshplan.search(job, tmp_path / "plans.db")
    assert result.hints
    with opened(tmp_path / "plans.db") as store:
        assert load_search(store, result.search_id).result.hints == result.hints
    for hint in result.hints:
        followed = best(job, hint.change)
        assert followed.step_time_s <= hint.step_time_s * (1 + 1e-9)
        assert not result.plans or followed.tokens_per_s > 1.03 * result.plans[0].tokens_per_s


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ({"cluster.num_gpus": 56}, [{"cluster.num_gpus": 48}, {"train.global_batch_size": 112}]),
        ({"train.precision": "fp8", "software.framework": "deepspeed"}, [{"train.precision": "bf16"}]),
        ({"model": "olmoe-1b-7b", "train.lora.rank": 8}, [{"train.lora.targets": "attention"}]),
    ],
)
def test_a_job_that_cannot_launch_gets_the_nearest_that_can(overrides, changes):
    job = load_job(TOO_LONG, overrides={"train.seq_len": 2048, "train.global_batch_size": 96} | overrides)
    result = run_search(job, hints=True)
    assert result.status == "infeasible"
    assert sorted((hint.change for hint in result.hints), key=str) == changes
    assert all(run_search(load_job(job, overrides=change)).plans for change in changes)


def test_the_hints_name_the_cause():
    def keys(job):
        return {key for hint in run_search(load_job(job), hints=True).hints for key in hint.change}

    assert keys(SHORT_OF_A_NODE) >= {"cluster.num_gpus", "train.global_batch_size"}
    assert "software.fused_loss" in keys(TOO_LONG)
