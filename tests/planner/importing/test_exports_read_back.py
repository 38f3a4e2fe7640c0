"""Each torchtitan, DeepSpeed and accelerate export is imported as the plan that it was written from."""

import random

import pytest

import meshplan
from meshplan.models.base.errors import InputError
from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.planner.exports.run import launch_folder
from meshplan.planner.importing.imported import IncompleteError
from meshplan.planner.importing.run import import_run, import_texts

OWN_MODEL = {"model_type": "llama", "hidden_size": 1024, "num_hidden_layers": 12, "num_attention_heads": 8}
OWN_MODEL |= {"num_key_value_heads": 4, "intermediate_size": 3072, "vocab_size": 32000}
MODELS = ("llama-3.1-8b", "qwen3-8b", "qwen3-30b-a3b", "deepseek-v2-lite", "qwen3.5-27b", OWN_MODEL)
PLANS = 12
# Each change is drawn with the same chance, and a job that its framework would refuse is drawn again.
CHANGES = [
    *({"layout.tp": tp} for tp in (2, 4)),
    *({"layout.zero": zero} for zero in (0, 1, 2, 3)),
    *({"layout.recompute": mode} for mode in ("selective", "full")),
    *({"layout.cp": 2, "software.cp_kind": kind} for kind in (None, "ring", "all_to_all")),
    *({"layout.ep": 4, "software.dispatcher": name} for name in (None, "deepep", "hybridep")),
    *({"software.routing": routing} for routing in ("dropless", "capacity")),
    *({"train.precision": precision} for precision in ("fp8", "fp4", "fp16", "fp32")),
    *({"train.optimizer_state_dtype": dtype} for dtype in ("bf16", "int8")),
    *({"train.gradient_dtype": dtype} for dtype in ("bf16", "fp32")),
    *({"train.lora": {"rank": 16, "targets": targets}} for targets in ("all", "attention", ["q_proj", "v_proj"])),
    *({"train.lora": {"rank": 8, "base_dtype": dtype}} for dtype in ("nf4", "fp32")),
    *({f"software.{name}": True} for name in ("compiled", "fused_loss", "tp_overlap")),
    *({"layout.pp": 2, "layout.schedule": name} for name in ("1f1b", "gpipe", "zbv", "dualpipev")),
    {"layout.pp": 2, "layout.vpp": 3, "layout.pipeline_micro_batches": 4},
    {"layout.micro_batch_size": 2},
    {"layout.shard_size": 4},
    {"layout.tp": 2, "layout.sequence_parallel": False},
    {"layout.recompute_layers": [3]},
    {"layout.offload.optimizer": True},
    {"layout.offload.optimizer": 0.5, "layout.zero": 3},
    {"layout.offload.optimizer": True, "layout.offload.weights": True, "layout.zero": 3},
    {"layout.offload.activations": 0.3, "layout.recompute": "full"},
    {"train.optimizer": "muon"},
    {"train.master_weights": False, "train.optimizer_state_dtype": "bf16"},
    {"train.mean_document_len": 512},
    {"software.dp_overlap": False},
    {"software.year": 2025},
    {"software.cuda_graphs": "full"},
    {"software.attention": "unfused"},
]


def planned(job):
    workload = workload_of(job)
    layout = layout_of_job(workload, job)
    return workload, layout, estimate_layout(workload, layout)


def launchable_plans(framework, count=PLANS, seed=0):
    draw = random.Random(f"{framework} {seed}")
    while count:
        job = {"model": draw.choice(MODELS), "software.framework": framework, "cluster.num_gpus": draw.choice((8, 16))}
        job |= {"cluster.gpu": draw.choice(("h100", "b200")), "train.seq_len": 2048, "train.global_batch_size": 128}
        plan = None
        for change in draw.sample(CHANGES, 7):
            try:
                tried = planned(meshplan.load_job(job | change))
                if tried[2].launchable:
                    job, plan = job | change, (*tried, launch_folder(*tried[:2], None).files)
            except InputError:
                continue
        if plan:
            count -= 1
            yield job, *plan[1:]


def assert_same(run, job, layout, estimate):
    _, read_layout, read = planned(run.load())
    if layout.zero == 0 or layout.shard_size == 1:  # nothing is sharded, whichever way it is said
        read_layout = read_layout.model_copy(update={"zero": layout.zero, "shard_size": layout.shard_size})
    if layout.recompute == "full":  # further layers add nothing
        read_layout = read_layout.model_copy(update={"recompute_layers": layout.recompute_layers})
    assert read_layout == layout, job
    figures = [(it.peak_memory_gib, it.step_time_s, it.trainable_params, it.launchable) for it in (read, estimate)]
    assert figures[0] == pytest.approx(figures[1]), job
    assert run.unmodelled == (), job


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "file_name"),
    [("torchtitan", "meshplan_recipe.py"), ("deepspeed", "ds_config.json"), ("transformers", "accelerate.yaml")],
)
def test_an_export_and_its_folder_read_back_as_the_plan(framework, file_name, tmp_path):
    for index, (job, layout, estimate, files) in enumerate(launchable_plans(framework)):
        (folder := tmp_path / str(index)).mkdir()
        for name, text in files.items():
            (folder / name).write_text(text)
        entry = folder / (file_name, "launch.sh", "launch.sbatch")[index % 3]
        assert_same(import_run(entry, {"cluster.gpu": job["cluster.gpu"]}), job, layout, estimate)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["megatron", "torchtitan", "deepspeed", "transformers"])
@pytest.mark.parametrize(("model", "gpu"), [("llama-3.1-8b", "a100"), ("qwen3-30b-a3b", "h200")])
def test_a_searchs_plans_read_back_with_the_switches_that_it_chose(framework, model, gpu):
    job = {"model": model, "software.framework": framework, "cluster.gpu": gpu, "cluster.num_gpus": 8}
    job |= {"train.seq_len": 8192, "train.global_batch_size": 32}
    plans = meshplan.search(meshplan.load_job(job | {"search.top": 4}), store=False).plans
    assert plans
    for plan in plans:
        workload, layout, _ = planned(meshplan.load_job(job | {"layout": plan.layout.model_dump(mode="json")}))
        run = import_texts(launch_folder(workload, layout, None).files.items(), {"cluster.gpu": gpu})
        read = meshplan.estimate(run.load())
        assert (read.peak_memory_gib, read.step_time_s) == pytest.approx((plan.peak_memory_gib, plan.step_time_s))
        assert read.launchable and not run.unmodelled, layout


def exported(framework, **changes):
    job = {"model": "llama-3.1-8b", "cluster.gpu": "h100", "cluster.num_gpus": 16, "software.framework": framework}
    job |= {"train.seq_len": 2048, "train.global_batch_size": 128, "layout.micro_batch_size": 2}
    workload, layout, estimate = planned(meshplan.load_job(job | changes))
    return launch_folder(workload, layout, None).files, job, layout, estimate


@pytest.mark.parametrize(
    ("framework", "file_name", "untold"),
    [
        ("torchtitan", "meshplan_recipe.py", []),
        ("transformers", "accelerate.yaml", ["model"]),
        ("deepspeed", "ds_config.json", ["model", "train.seq_len"]),
    ],
)
def test_one_pasted_file_asks_only_for_what_it_cannot_hold(framework, file_name, untold):
    files, job, layout, estimate = exported(framework, **{"layout.recompute": "full", "layout.zero": 3})
    with pytest.raises(IncompleteError) as raised:
        import_texts([(file_name, files[file_name])])
    assert set(raised.value.missing) == {"cluster.gpu", *untold}
    run = import_texts([(file_name, files[file_name])], {key: job[key] for key in raised.value.missing})
    assert_same(run, job, layout, estimate)


def test_an_edit_to_an_export_wins_over_what_the_plan_assumed():
    recipe = exported("torchtitan")[0]["meshplan_recipe.py"]
    edited = recipe.replace("tensor_parallel_degree=1", "tensor_parallel_degree=2")
    assert import_texts([("r.py", edited)], {"cluster.gpu": "h100"}).job["cluster"]["num_gpus"] == 32
    for old, new in (("NUM_LAYERS = 32", "NUM_LAYERS = 8"), ("n_kv_heads=8", "n_kv_heads=2")):
        with pytest.raises(IncompleteError, match="builds another model"):
            import_texts([("r.py", recipe.replace(old, new))], {"cluster.gpu": "h100"})
    config = exported("transformers")[0]["accelerate.yaml"].replace("after_forward: true", "after_forward: false")
    assert import_texts([("a.yaml", config)], {"cluster.gpu": "h100", "model": "gpt2"}).job["layout"]["zero"] == 2
