"""Every Megatron export reads back as its plan: the flags alone, and the launch folder."""

import os
import random
from contextlib import suppress

import pytest

import meshplan
from meshplan.models.architecture.counts import parameter_counts
from meshplan.models.base.errors import InputError
from meshplan.models.catalogue import builtin_models, load_model, numerics_of
from meshplan.models.catalogue.huggingface.writer import transformers_config
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.models.workload.workload import features_of
from meshplan.planner.exports.megatron import write
from meshplan.planner.exports.megatron.limits import refuse_unbuildable
from meshplan.planner.exports.run import launch_folder
from meshplan.planner.importing.run import import_texts

SEED = int(os.environ.get("MESHPLAN_TEST_SEED", "0"))
PLANS = int(os.environ.get("MESHPLAN_TEST_PLANS", "24"))
AXES = (
    "dp",
    "tp",
    "pp",
    "cp",
    "ep",
    "etp",
    "vpp",
    "zero",
    "shard_size",
    "micro_batch_size",
    "schedule",
    "stage_layers",
)
# None leaves the key out.
CHOICES = {
    "model": ["llama-3.2-1b", "qwen3-0.6b", "qwen1.5-moe-a2.7b", "gpt-oss-20b", "glm-4.7-flash", "qwen3.5-35b-a3b"],
    "cluster.gpu": ["h100", "a100", "b200", "gb200"],
    "cluster.num_gpus": [8, 16, 24, 64],
    "train.precision": ["bf16", "bf16", "fp8", "fp16"],
    "train.optimizer": [None] * 5 + ["muon"],
    "train.optimizer_state_dtype": [None] * 5 + ["bf16"],
    "train.gradient_dtype": [None, None, "bf16", "fp32"],
    "train.mean_document_len": [None] * 5 + [512],
    "software.year": [None] * 3 + [2024],
    "software.attention": [None] * 7 + ["unfused"],
    "software.fp8_recipe": [None, "delayed", "blockwise"],
    "software.routing": [None, None, "capacity", "dropless"],
    "software.dispatcher": [None, None, "allgather", "alltoall"],
    "software.cuda_graphs": [None] * 3 + ["none", "partial", "full"],
    "software.cp_kind": [None, None, "all_to_all", "all_gather"],
    **{f"software.{switch}": [None, None, True, False] for switch in ("tp_overlap", "dp_overlap", "fused_loss")},
    "software.ep_overlap": [None, None, True],
    "layout.tp": [1, 1, 2],
    "layout.pp": [1, 2, 4],
    "layout.vpp": [None, None, 2],
    "layout.cp": [1, 1, 2],
    "layout.ep": [1, 1, 2, 4],
    "layout.zero": [0, 1, 1, 1, 2, 3],
    "layout.shard_size": [None] * 4 + [2],
    "layout.micro_batch_size": [1, 2],
    "layout.sequence_parallel": [None, None, False],
    "layout.recompute": [None, "selective", "full"],
    "layout.recompute_modules": [None, None, ["layernorm"], ["core_attn"]],
    "layout.offload": [None] * 6 + [{"optimizer": 0.5}, {"activations": 0.3}, {"activations": ["core_attn"]}],
    "layout.rank_order": [None] * 4 + ["tp-cp-pp-dp"],
}
NOT_IN_THE_FLAGS = ("cluster.gpu", "cluster.num_gpus", "train.mean_document_len", "software.year")


def planned(keys):
    job = meshplan.load_job({"train.seq_len": 2048, "train.global_batch_size": 192} | keys)
    workload = workload_of(job)
    return job, workload, layout_of_job(workload, job)


def launchable_plans(count):
    draw = random.Random(SEED)
    while count:
        keys = {key: value for key, values in CHOICES.items() if (value := draw.choice(values)) is not None}
        if keys["layout.zero"] == 0:
            keys.pop("layout.shard_size", None)
        if keys["train.precision"] == "fp8":  # an old release's recipe has no flag
            keys.pop("software.year", None)
        if draw.random() < 0.2:
            keys |= {"layout.recompute": "none", "layout.recompute_layers": [2] * keys["layout.pp"]}
        with suppress(InputError):
            _, workload, layout = planned(keys)
            folder = launch_folder(workload, layout, None)
            features = features_of(workload, layout)  # the flags state what a job may leave to the preset
            chosen = {"software.dispatcher": features.dispatcher, "software.cp_kind": features.full_cp_kind}
            job = planned(keys | chosen)[0]
            count -= 1
            yield keys, job, folder.files


def assert_same_plan(run, job, keys):
    read, written = meshplan.estimate(run.load()), meshplan.estimate(job)
    assert [getattr(read.layout, axis) for axis in AXES] == [getattr(written.layout, axis) for axis in AXES], keys
    assert read.launchable, (keys, read.warnings)
    assert read.step_time_s == pytest.approx(written.step_time_s, rel=1e-9), keys
    assert read.peak_memory_gib == pytest.approx(written.peak_memory_gib, rel=1e-9), keys
    assert not run.unmodelled, keys


def test_a_launch_folder_and_its_flags_read_back_as_their_plan():
    for number, (keys, job, files) in enumerate(launchable_plans(PLANS)):
        if number % 2:
            assert_same_plan(import_texts(files.items()), job, keys)
        else:
            given = {key: keys[key] for key in NOT_IN_THE_FLAGS if key in keys}
            given |= (
                {"layout.offload": keys["layout.offload"]} if keys.get("layout.offload") == {"activations": 0.3} else {}
            )
            assert_same_plan(import_texts([("pasted", files["megatron.args"])], given), job, keys)


def buildable_models():
    for model in builtin_models():
        with suppress(InputError):
            refuse_unbuildable(model, numerics_of(model), 1024)
            yield model.name


@pytest.mark.parametrize("name", list(buildable_models()))
def test_every_model_reads_back_by_name_and_as_a_shape_of_its_own(name):
    def read_back(model):
        keys = {"model": model, "cluster.gpu": "h100", "cluster.num_gpus": 8, "train.seq_len": 1024}
        flags = write(*planned(keys)[1:]).text
        return flags, import_texts([("flags", flags)], {"cluster.gpu": "h100", "cluster.num_gpus": 8}).job["model"]

    assert read_back(name)[1] == name
    config = transformers_config(load_model(name)) | {"vocab_size": 12_800, "pad_token_id": None}
    flags, shape = read_back(config)
    assert parameter_counts(load_model(shape)) == parameter_counts(load_model(config))
    assert set(read_back(shape)[0].split(" --")) ^ set(flags.split(" --")) <= {"dsa-indexer-rope-interleaved"}
