"""Where a plan says that its groups lie, against the process groups that megatron-core makes of its exported flags."""

import csv
import json
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

FRAMEWORKS = Path(sys.prefix) / "frameworks"
REORDERED = {"rank_order": "tp-cp-pp-dp"}
SERVERS = {"gpu": "h100", "num_gpus": 96, "pod_gpus": 16, "oversubscription": 4}
RACKS = {"gpu": "gb200", "num_gpus": 288, "pod_gpus": 144, "oversubscription": 4}
CASES = {
    "usual": ("llama-3.1-8b", SERVERS, {"tp": 4, "pp": 6}),
    "reordered": ("llama-3.1-8b", SERVERS, {"tp": 4, "pp": 4} | REORDERED),
    "reordered with cp": ("llama-3.1-8b", SERVERS, {"tp": 2, "cp": 2, "pp": 3} | REORDERED),
    "reordered experts": ("mixtral-8x7b", SERVERS, {"tp": 4, "ep": 2, "etp": 2, "pp": 2} | REORDERED),
    "straddling": ("qwen3-30b-a3b", RACKS, {"ep": 32, "pp": 3}),
    "idle": ("qwen3-30b-a3b", RACKS, {"ep": 32, "pp": 4, "gpus_per_rack": 64}),
    "refused": ("mixtral-8x7b", SERVERS, {"tp": 2, "ep": 8, "pp": 2} | REORDERED),
}
GROUPS = {
    "tp": "TENSOR_MODEL_PARALLEL_GROUP",
    "cp": "CONTEXT_PARALLEL_GROUP",
    "ep": "EXPERT_MODEL_PARALLEL_GROUP",
    "dp": "DATA_PARALLEL_GROUP",
    "pp": "PIPELINE_MODEL_PARALLEL_GROUP",
}


@pytest.fixture(scope="module")
def launched(needs, exported_folder, tmp_path_factory):
    needs((FRAMEWORKS / "megatron").exists(), "megatron-core 0.21.0")
    train, folders, cases = {"seq_len": 4096, "global_batch_size": 576}, {}, []
    for name, (model, cluster, layout) in CASES.items():
        job = {"model": model, "cluster": cluster, "train": train, "layout": layout}
        folder = folders[name] = exported_folder(job, stored=True)
        variables = (shlex.split(line)[-1] for line in (folder.path / "environment.sh").read_text().splitlines()[2:])
        cases.append(
            {
                "script": "pretrain_gpt.py",
                "flags": [*shlex.split((folder.path / "megatron.args").read_text()), "--mock-data", "--train-iters=1"],
                "environment": dict(variable.split("=", 1) for variable in variables),
                "world": folder.estimate.layout.num_gpus,
                "generation": folder.workload.gpu.generation,
            }
        )
    given, found = (tmp_path_factory.mktemp("groups") / name for name in ("cases.json", "found.json"))
    given.write_text(json.dumps(cases))
    script = Path(__file__).parent / "megatron_cpu" / "rank_groups.py"
    done = subprocess.run([sys.executable, script, FRAMEWORKS, given, found], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return dict(zip(CASES, zip(folders.values(), json.loads(found.read_text()), strict=True), strict=True))


@pytest.mark.parametrize("name", [name for name in CASES if name != "refused"])
def test_groups_lie_where_the_plan_says(launched, name):
    folder, groups = launched[name]
    assert folder.estimate.launchable and "refusal" not in groups, groups
    rows = list(csv.DictReader((folder.path / "placement.csv").read_text().splitlines()))
    host_of = {rank: row for row in rows for rank in range(int(row["first_rank"]), int(row["last_rank"]) + 1)}
    seats = folder.estimate.placement
    for island, said in (("rack", seats.across_racks), ("pod", seats.across_pods)):
        spans = {axis: max(len({host_of[at][island] for at in it}) for it in groups[GROUPS[axis]]) for axis in GROUPS}
        assert {axis for axis, count in spans.items() if count > 1} == set(said)
    stages = list(zip(*groups[GROUPS["pp"]], strict=True))
    assert all(str(stage) in host_of[rank]["stages"].split() for stage, ranks in enumerate(stages) for rank in ranks)
    assert seats.stage_pods == tuple((int(host_of[min(it)]["pod"]), int(host_of[max(it)]["pod"])) for it in stages)


def test_it_refuses_experts_that_do_not_match_the_order(launched):
    folder, groups = launched["refused"]
    assert folder.estimate.warnings[0].startswith("rank_order_matches_experts")
    assert "pp-last rank ordering" in groups["refusal"]
