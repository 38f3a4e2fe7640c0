"""The keys for optimizers, LoRA and offload, however they are written."""

import pytest

import meshplan
from meshplan.models.inputs.jobs import job_to_dict

JOB = {
    "model": "llama-3.2-1b",
    "cluster": {"gpu": "h100", "num_gpus": 8},
    "train": {"seq_len": 512, "global_batch_size": 8},
}
STATED = {
    "train": {"lora": {"rank": 8, "targets": ["q_proj", "v_proj"]}, "optimizer_state_dtype": "bf16"},
    "layout": {"offload": {"optimizer": 1.0, "activations": 0.5}, "recompute_modules": ["layernorm", "mlp"]},
    "cluster": {"host_memory_gib": 1000},
}


def test_dotted_and_loose_values_read_as_the_plain_ones():
    loose = {
        "train.lora.rank": "8",
        "train.LoRA.targets": "q_proj, v_proj",
        "train.optimizer_state_dtype": "BFloat16",
        "layout.offload.optimizer": "yes",
        "layout.offload.activations": "50%",
        "layout.recompute_modules": "mlp,LayerNorm",
        "cluster.host_memory_gib": "1000",
    }
    assert meshplan.load_job(JOB, overrides=loose) == meshplan.load_job(JOB, overrides=STATED)


def test_an_override_changes_one_field_of_an_inner_section():
    job = meshplan.load_job(meshplan.load_job(JOB, overrides=STATED), overrides={"train.lora.rank": 32})
    assert (job.train.lora.rank, job.train.lora.targets) == (32, ("q_proj", "v_proj"))


@pytest.mark.parametrize("activations", [True, 0.25, "core_attn, expert_fc1", ["core_attn"]])
def test_a_stored_job_and_a_pasted_layout_give_the_same_estimate(activations):
    job = meshplan.load_job(
        meshplan.load_job(JOB, overrides=STATED), overrides={"layout.offload.activations": activations}
    )
    assert meshplan.load_job(job_to_dict(job)) == job
    estimate = meshplan.estimate(job)
    assert estimate.layout.offload.activations
    assert meshplan.estimate(job_to_dict(job) | {"layout": estimate.layout.model_dump(mode="json")}) == estimate


@pytest.mark.parametrize(
    ("key", "value", "says"),
    [
        ("layout.offload.activations", 2, "share"),
        ("layout.offload.activations", "core_atn", "core_attn"),
        ("layout.offload.optimiser", True, "optimizer"),
        ("layout.recompute_modules", "mpl", "mlp"),
        ("layout.pipeline_micro_batches", 3, "must divide"),
        ("train.lora.targets", "all", "rank"),
        ("train.lora", 16, "lora"),
    ],
)
def test_a_bad_value_names_its_field_and_the_fix(key, value, says):
    with pytest.raises(meshplan.InputError, match=says) as refusal:
        meshplan.estimate(meshplan.load_job(JOB, overrides={key: value}))
    assert refusal.value.field.startswith(".".join(key.split(".")[:2]))


def test_the_settings_reach_sql_and_a_sweeps_cells(cli):
    flags = "--model llama-3.2-1b --gpu h100 --num-gpus 8 --seq-len 512 --global-batch-size 8 --top 1 --tp 1 --pp 1"
    more = "--framework generic --lora-rank 8 --offload-optimizer 0.5 --recompute-modules mlp --workers 1 --json"
    cells = cli("sweep", *flags.split(), *more.split(), "--optimizer", "adam", "--optimizer", "muon").json["cells"]
    columns = ("optimizer", "lora_rank", "offload_optimizer", "recompute_modules")
    rows = cli("sql", f"SELECT {', '.join(columns)} FROM plans ORDER BY 1", "--json").json
    expected = [dict(zip(columns, (optimizer, 8, 0.5, "mlp"), strict=True)) for optimizer in ("adam", "muon")]
    assert rows == expected == [{name: cell[name] for name in columns} for cell in cells]


@pytest.mark.parametrize(
    "change",
    [
        {"software.fp8_recipe": "delayed"},
        {"train.mean_document_len": 2048},
        {"software.dispatcher": "deepep"},
        {"layout.recompute_modules": ["mlp"], "layout.recompute": "full"},
    ],
)
def test_a_setting_that_changes_nothing_says_so(change):
    (note,) = meshplan.load_job(JOB, overrides=change).notes
    assert note.startswith(next(iter(change)).split(".")[1] + ": changes nothing")


def test_adapters_on_no_matrix_are_refused():
    with pytest.raises(meshplan.InputError, match=r"lora\.targets"):
        meshplan.load_job(JOB, overrides={"train.lora": {"rank": 8, "targets": []}})
