"""Hints are followed, and must give what they promised."""

import re

import pytest

import meshplan
from meshplan.models.inputs.jobs import load_job
from meshplan.planner.api import opened
from meshplan.planner.search.run import run_search
from meshplan.storage.searches import load_search

TOO_LONG = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 8},
    "train": {"seq_len": 65536, "global_batch_size": 8},
    "software": {"framework": "transformers"},
    "layout": {"cp": 1, "tp": 1},
    "search": {"top": 1, "refine": True},
}


def searched(changes, hints=False):
    return run_search(load_job(TOO_LONG, overrides=changes), hints=hints)


def test_what_the_search_chooses_is_no_hint():
    result = searched({}, hints=True)
    assert result.plans[0].layout.fused_loss
    assert not [key for hint in result.hints for key in hint.change if "fused_loss" in key or "offload" in key]


@pytest.mark.parametrize("section", ["software", "layout"])
def test_a_switch_or_a_pin_that_keeps_a_job_from_fitting_is_named(section):
    stated = {f"{section}.fused_loss": False}
    result = searched(stated, hints=True)
    assert result.status == "infeasible"
    assert [list(hint.change) for hint in result.hints] == [[f"{section}.fused_loss"], ["layout.cp"]]
    for hint in result.hints:
        assert searched(stated | hint.change).plans[0].step_time_s <= hint.step_time_s * (1 + 1e-9)


def test_a_count_that_fits_only_with_the_searchs_own_choices_is_found():
    few = {"cluster.num_gpus": 1, "layout.offload": False}
    result = searched(few, hints=True)
    fewest = int(re.search(r"would do: (\d+)", result.reasons[-1])[1])
    assert {"cluster.num_gpus": fewest} in [hint.change for hint in result.hints]
    assert searched(few | {"cluster.num_gpus": fewest}).plans
    assert not searched(few | {"cluster.num_gpus": fewest // 2}).plans
    assert "No other GPU count" in searched(few | {"search.refine": False}).reasons[-1]


def test_bf16_moments_are_hinted_where_they_free_a_quicker_layout():
    job = {"model": "llama-3.1-70b", "cluster": {"gpu": "h100", "num_gpus": 24}, "layout": {"cp": 1, "vpp": 1}}
    job |= {"train": {"seq_len": 4096, "global_batch_size": 64}, "search": {"top": 1, "refine": False}}
    result = run_search(load_job(job), hints=True)
    [hint] = [hint for hint in result.hints if hint.change == {"train.optimizer_state_dtype": "bf16"}]
    followed = run_search(load_job(job, overrides=hint.change)).plans[0]
    assert followed.step_time_s <= hint.step_time_s * (1 + 1e-9) <= 0.97 * result.plans[0].step_time_s


def test_an_unrefined_search_hints_at_the_fused_loss(tmp_path):
    result = meshplan.search(load_job(TOO_LONG, overrides={"search.refine": False}), tmp_path / "plans.db")
    assert result.status == "infeasible"
    with opened(tmp_path / "plans.db") as store:
        hints = load_search(store, result.search_id).result.hints
    assert hints == result.hints
    assert {"software.fused_loss": True} in [hint.change for hint in hints]
    for hint in hints:
        assert searched({"search.refine": False} | hint.change).plans[0].step_time_s <= hint.step_time_s * (1 + 1e-9)


@pytest.mark.parametrize(
    ("overrides", "changes"),
    [
        ({"cluster.num_gpus": 56}, [{"cluster.num_gpus": 48}, {"train.global_batch_size": 112}]),
        ({"train.precision": "fp8", "software.framework": "deepspeed"}, [{"train.precision": "bf16"}]),
        ({"model": "olmoe-1b-7b", "train.lora.rank": 8}, [{"train.lora.targets": "attention"}]),
    ],
)
def test_a_job_that_cannot_launch_gets_the_nearest_that_can(overrides, changes):
    stated = {"train.seq_len": 2048, "train.global_batch_size": 96, "search.refine": False} | overrides
    result = searched(stated, hints=True)
    assert result.status == "infeasible"
    assert sorted((hint.change for hint in result.hints), key=str) == changes
    assert all(searched(stated | change).plans for change in changes)
