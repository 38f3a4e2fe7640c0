import json

import pytest

import meshplan
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import load_model
from meshplan.planner.exports.stored import export_plan

TARGETS = {"megatron": "megatron", "torchtitan": "torchtitan", "deepspeed": "deepspeed", "transformers": "accelerate"}


def stored_plans(framework, model="llama-3.2-1b", top=1):
    job = {
        "model": model,
        "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 16 if top == 1 else 64},
        "train": {"seq_len": 4096, "global_batch_size": 128},
        "software": {"framework": framework},
        "search": {"top": top, "refine": False},
    }
    return [plan.plan_id for plan in meshplan.search(job).plans]


def test_settings_go_to_stdout_and_notes_to_stderr(cli):
    [plan_id] = stored_plans("megatron")
    plain = cli("export", plan_id, "--to", "megatron")
    document = cli("export", plan_id, "--to", "megatron", "--json").json
    assert plain.code == 0
    assert plain.out == document["text"]
    assert plain.out.startswith("--num-layers 16 ")
    assert all(note in plain.err for note in document["notes"])
    assert json.loads(cli("export", plan_id, "--to", "trace").out)["traceEvents"]


@pytest.mark.parametrize(("framework", "to"), [("deepspeed", "megatron"), ("generic", "accelerate")])
def test_another_framework_is_refused_with_the_reason(cli, framework, to):
    outcome = cli("export", *stored_plans(framework), "--to", to)
    assert (outcome.code, outcome.out) == (2, "")
    assert f"made for {framework}" in outcome.err


def test_an_unknown_plan_or_target_is_bad_input(cli):
    assert cli("export", 7, "--to", "trace").code == 2
    assert cli("export", 7, "--to", "jax").code == 2


@pytest.mark.parametrize("framework", TARGETS)
def test_whatever_a_search_offers_can_be_exported(framework):
    model = "olmoe-1b-7b" if framework == "transformers" else "mixtral-8x7b"  # whose experts need ep to fit
    plan_ids = stored_plans(framework, model, top=15)
    assert len({export_plan(plan_id, TARGETS[framework]).text for plan_id in plan_ids}) > 1


def test_a_layout_that_the_framework_would_refuse_is_refused(exported):
    with pytest.raises(InputError, match=r"would refuse.*pipeline"):
        exported("deepspeed", "llama-2-7b", 8, {"pp": 2, "zero": 2})


@pytest.mark.parametrize("to", TARGETS.values())
def test_a_models_name_never_reaches_a_launch_file(exported, to):
    model = load_model("llama-3.2-1b").model_copy(update={"name": 'boom""" $(boom) `boom`', "family": "boom"})
    assert "boom" not in exported(to, model, 8, {}).export.text
