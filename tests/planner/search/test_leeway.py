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


def test_following_a_hint_gives_what_it_promised(tmp_path):
    result = meshplan.search(SHORT_OF_A_NODE, tmp_path / "plans.db")
    assert {key for hint in result.hints for key in hint.change} >= {"cluster.num_gpus", "train.global_batch_size"}
    with opened(tmp_path / "plans.db") as store:
        assert load_search(store, result.search_id).result.hints == result.hints
    for hint in result.hints:
        followed = best(SHORT_OF_A_NODE, hint.change)
        assert followed.step_time_s <= hint.step_time_s * (1 + 1e-9)
        assert not result.plans or followed.tokens_per_s > 1.03 * result.plans[0].tokens_per_s
