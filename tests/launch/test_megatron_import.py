"""The import against megatron-core 0.21.0: its parser's defaults, and the dump that it logs."""

import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import meshplan
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.planner.exports.megatron.table import ARGUMENTS
from meshplan.planner.exports.run import export_layout
from meshplan.planner.importing.run import import_texts

MEGATRON = Path(sys.prefix) / "frameworks" / "megatron"
RING = {"software.cp_kind": "ring"}
PLANS = [
    {"model": "llama-3.1-8b", "layout": {"tp": 2, "pp": 4, "vpp": 2, "cp": 2, "recompute": "selective"}} | RING,
    {"model": "llama-3.1-8b", "layout": {"pp": 4, "stage_layers": [7, 9, 9, 7], "recompute_layers": [2, 2, 2, 2]}},
    {"model": "llama-2-7b", "layout": {"zero": 3}, "train.gradient_dtype": "bf16"},
    {"model": "llama-2-7b", "layout": {"zero": 0}, "train.precision": "fp16", "software.attention": "unfused"},
    {"model": "qwen3-8b", "layout": {"shard_size": 8, "offload": {"optimizer": 0.5}}},
    {"model": "qwen3-8b", "train.optimizer": "muon"},
    {"model": "qwen3-30b-a3b", "layout": {"ep": 8, "recompute": "selective"}, "train.precision": "fp8"},
    {"model": "deepseek-v3", "layout": {"pp": 4, "vpp": 4, "ep": 8}, "software.ep_overlap": True},
    {"model": "deepseek-v3.2", "layout": {"pp": 4, "ep": 8}},
    {"model": "deepseek-v4-flash", "layout": {"pp": 2, "ep": 8}},
    {"model": "gpt-oss-20b", "layout": {"ep": 4, "offload": {"activations": ["core_attn", "moe_act"]}}},
    {"model": "qwen3-next-80b-a3b", "layout": {"ep": 8, "recompute": "full"}},
    {"model": "nemotron-3-super-120b-a12b", "layout": {"pp": 2, "ep": 8}, "train.optimizer_state_dtype": "bf16"},
]
PRINT_ARGUMENTS = """
import argparse, json, sys, typing
sys.path.insert(0, sys.argv[1])
typing.override = getattr(typing, "override", lambda function: function)
from megatron.training.arguments import add_megatron_arguments
parser = add_megatron_arguments(argparse.ArgumentParser())
defaults = vars(parser.parse_args([]))
found = {flag: (it.dest, defaults.get(it.dest), it.nargs == 0) for it in parser._actions for flag in it.option_strings}
print(json.dumps(found, default=lambda value: getattr(value, "name", None)))
"""


def test_each_argument_has_megatrons_name_and_default(needs):
    needs(MEGATRON.exists(), "megatron-core 0.21.0")
    done = subprocess.run([sys.executable, "-c", PRINT_ARGUMENTS, MEGATRON], capture_output=True, text=True, check=True)
    theirs = json.loads(done.stdout.splitlines()[-1])

    def plain(default):
        default = default[0] if isinstance(default, list) and default else default or None
        return str(float(default)) if isinstance(default, int) else str(default)

    for argument in ARGUMENTS:
        name, default, is_switch = theirs[argument.flag]
        assert (argument.name, argument.kind is bool) == (name, is_switch), argument.flag
        if name not in ("moe_layer_freq", "yarn_correction_range_round_to_int"):  # 1 as text; None, taken as true
            assert plain(argument.default) == plain(default), argument.flag


def test_a_plan_reads_back_from_the_arguments_that_megatron_logs(needs, tmp_path):
    needs(MEGATRON.exists(), "megatron-core 0.21.0")
    base = {"cluster": {"gpu": "h100", "num_gpus": 32}, "train.seq_len": 4096, "train.global_batch_size": 256}
    base |= {"software.routing": "dropless"}  # as a real run's is
    jobs, cases = [meshplan.load_job(base | plan) for plan in PLANS], []
    for job in jobs:
        export = export_layout(workload := workload_of(job), layout_of_job(workload, job), None)
        flags = [*shlex.split(export.text), "--train-iters", "10", "--lr", "1e-4", "--mock-data"]
        cases.append({"script": "x", "flags": flags, "environment": export.environment, "world": 32})
    (asked := tmp_path / "cases.json").write_text(json.dumps([case | {"generation": "hopper"} for case in cases]))
    program = Path(__file__).parent / "megatron_cpu" / "print_arguments.py"
    subprocess.run([sys.executable, program, MEGATRON.parent, asked, tmp_path / "found.json"], check=True)
    for job, found in zip(jobs, json.loads((tmp_path / "found.json").read_text()), strict=True):
        run = import_texts([("log", found.get("log") or pytest.fail(str(found)))], {"cluster.gpu": "h100"})
        read, planned = meshplan.estimate(run.load()), meshplan.estimate(job)
        assert (run.job["model"], run.unmodelled) == (job.model.name, ()), run.notes
        assert read.step_time_s == pytest.approx(planned.step_time_s, rel=1e-9), run.job
        assert read.peak_memory_gib == pytest.approx(planned.peak_memory_gib, rel=1e-9), run.job
