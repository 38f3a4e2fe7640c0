"""Racks and pods, from a job to its plans and their launch folders. test_flows.py checks the links' prices."""

import csv
import os
import shutil
import subprocess

import pytest

from meshplan.models.base.errors import InputError
from meshplan.models.inputs.jobs import job_to_dict, load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.planner.exports.folder import save_folder
from meshplan.planner.exports.run import launch_folder
from meshplan.planner.search.leeway import with_leeway
from meshplan.planner.search.run import run_search, spaces_of

REORDERED = "tp-cp-pp-dp"
RACKS = {
    "model": "deepseek-v3",
    "cluster": {"gpu": "gb200", "num_gpus": 576, "price_per_gpu_hour": 3},
    "train": {"seq_len": 4096, "global_batch_size": 1536, "total_tokens": "1T"},
    "layout": {"ep": 64, "tp": 1, "cp": 1, "vpp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "full"},
    "search": {"refine": False, "top": 4},
}
PODS = {
    "model": "llama-3.1-8b",
    "cluster": {"gpu": "h100", "num_gpus": 128, "pod_gpus": 32, "oversubscription": 8},
    "train": {"seq_len": 8192, "global_batch_size": 512},
    "layout": {"tp": 2, "cp": 1, "pp": 4, "vpp": 1, "zero": 1, "micro_batch_size": 1, "recompute": "none"},
    "search": {"refine": False, "top": 4, "distinct": False},
}
ONE_POD = PODS | {"cluster": {"gpu": "h100", "num_gpus": 128}}


def changed(job, **sections):
    return load_job(job, overrides=sections)


def estimate(job, **sections):
    return estimate_job(changed(job, **sections))


def assert_pastes(job, plan):
    again = estimate_job(changed(job | {"layout": plan.layout.model_dump()}, cluster={"num_gpus": plan.num_gpus}))
    assert dict(again) == {name: getattr(plan, name) for name in dict(again)}


def test_groups_straddle_the_racks_that_exist():
    eight, nine = estimate(RACKS, layout={"pp": 3}), estimate(RACKS, layout={"pp": 3}, cluster={"gpus_per_node": 64})
    assert (eight.placement.racks, nine.placement.racks) == (8, 9)
    assert ("ep" in eight.placement.across_racks, "ep" in nine.placement.across_racks) == (True, False)
    assert eight.placement.stage_racks == ((0, 2), (2, 5), (5, 7))
    assert eight.time_breakdown_s["ep"] > 3 * nine.time_breakdown_s["ep"]
    assert eight.launchable and "gpus_per_rack: 64" in eight.warnings[0] and not nine.warnings


def test_idle_gpus_are_paid_for():
    idle = estimate(RACKS, layout={"pp": 4, "gpus_per_rack": 64})
    rented = estimate(RACKS, layout={"pp": 4}, cluster={"num_gpus": 512})
    assert (idle.num_gpus, idle.layout.dp, idle.placement.idle_gpus, rented.placement.idle_gpus) == (576, 128, 64, 0)
    assert idle.step_time_s == rented.step_time_s
    assert (idle.gpu_hours, idle.cost) == pytest.approx((rented.gpu_hours * 9 / 8, rented.cost * 9 / 8))
    assert estimate(RACKS, layout={"pp": 4, "idle_gpus": 64}) == idle


@pytest.mark.parametrize(("num_gpus", "racks", "warns"), [(256, 4, False), (1024, 16, True)])
def test_a_count_that_is_not_whole_racks_takes_64_of_each(num_gpus, racks, warns):
    found = estimate(RACKS, layout={"pp": 4}, cluster={"num_gpus": num_gpus})
    tiled = estimate(RACKS, layout={"pp": 4}, cluster={"num_gpus": num_gpus, "gpus_per_node": 64})
    assert (found.placement.racks, found.layout.gpus_per_rack, found.num_gpus) == (racks, 64, num_gpus)
    assert found.step_time_s == tiled.step_time_s
    assert any("cluster.num_gpus: 1152" in warning for warning in found.warnings) == warns


def test_a_search_weighs_straddling_against_idle_gpus_at_their_cost():
    """A dense model gains little from whole groups, so the two kinds of plan lie close."""
    layout = {"ep": 1, "pp": [1, 2], "tp": [1, 2], "zero": 1}
    sections = {"layout": layout, "train": {"global_batch_size": 4608}, "search": {"objective": "cost", "top": 8}}
    job = changed(RACKS, model="llama-3.1-8b", **sections)
    plans = run_search(job).plans
    assert {(plan.num_gpus, plan.layout.idle_gpus) for plan in plans} == {(576, None), (576, 64)}
    assert [plan.cost for plan in plans] == sorted(plan.cost for plan in plans)
    by_ranks_alone = [plan.step_time_s * plan.layout.num_gpus for plan in plans]
    assert by_ranks_alone != sorted(by_ranks_alone)
    for plan in plans[:2]:
        assert_pastes(job_to_dict(job), plan)


def test_a_ceiling_of_whole_racks_has_no_further_rack():
    """544 ranks in groups of 32 would tile nine racks."""
    sections = {"layout": {"dp": 544, "pp": 1, "ep": 32}, "train": {"global_batch_size": 544}}
    job = changed(RACKS, model="qwen3-30b-a3b", search={"use_all_gpus": False}, **sections)
    best = run_search(job).plans[0]
    assert (best.num_gpus, best.placement.racks, best.placement.idle_gpus) == (544, 8, 0)
    assert estimate_job(changed(job, cluster={"num_gpus": 544})).placement.racks == 9
    assert_pastes(job_to_dict(job), best)


@pytest.mark.parametrize(("degrees", "tried"), [("auto", True), ("pow2", False)])
def test_degrees_that_tile_a_rack_are_tried(degrees, tried):
    job = changed(RACKS | {"model": "kimi-k2", "layout": {}}, search={"degrees": degrees})
    whole, part = (space.domains(1) for space in with_leeway(*spaces_of(job)))
    assert (24 in whole["ep"], 6 in whole["tp"], 24 in part["ep"]) == (tried, tried, False)


@pytest.mark.parametrize(
    ("sections", "field"),
    [
        ({"layout": {"gpus_per_rack": 80}}, "layout.gpus_per_rack"),
        ({"layout": {"gpus_per_rack": 62}}, "layout.gpus_per_rack"),
        ({"layout": {"gpus_per_rack": 8}, "cluster": {"gpu": "h100"}}, "layout.gpus_per_rack"),
        ({"layout": {"gpus_per_rack": 64, "idle_gpus": 0}}, "layout.idle_gpus"),
        ({"layout": {"idle_gpus": 576}}, "layout.idle_gpus"),
        ({"layout": {"rank_order": "dp-tp"}}, "layout.rank_order"),
        ({"cluster": {"oversubscription": 0.5}}, "cluster.oversubscription"),
        ({"cluster": {"pod_gpus": 0}}, "cluster.pod_gpus"),
    ],
)
def test_seats_that_do_not_exist_are_refused(sections, field):
    with pytest.raises(InputError) as refusal:
        estimate(RACKS, **sections)
    assert refusal.value.field == field


def test_pods_are_stored_with_their_job_and_only_then():
    job = changed(PODS, cluster={"oversubscription": "3:1"})
    assert job.cluster.gpus[0].oversubscription == 3 and load_job(job_to_dict(job)) == job
    assert not {"pod_gpus", "oversubscription"} & job_to_dict(load_job(ONE_POD))["cluster"].keys()


@pytest.mark.parametrize("cluster", [{"pod_gpus": 128, "oversubscription": 8}, {"oversubscription": 8}])
def test_with_one_pod_nothing_changes(cluster):
    assert run_search(changed(ONE_POD, cluster=cluster)).plans == run_search(load_job(ONE_POD)).plans


def test_only_narrow_uplinks_cost_time():
    times_s = [estimate(PODS, cluster={"oversubscription": ratio}).step_time_s for ratio in (1, 4, 16)]
    assert estimate(ONE_POD).step_time_s == times_s[0] < times_s[1] < times_s[2]


@pytest.mark.parametrize(("batch", "order", "crosses"), [(1024, REORDERED, "dp"), (16, "tp-cp-dp-pp", "pp")])
def test_a_search_chooses_the_axis_that_crosses_pods(batch, order, crosses):
    """Sends grow with the batch, and the gradients' sum does not."""
    job = changed(PODS, train={"global_batch_size": batch}, cluster={"oversubscription": 32})
    best = run_search(job).plans[0]
    assert (best.layout.rank_order, best.placement.across_pods) == (order, (crosses,))
    assert_pastes(job_to_dict(job), best)


@pytest.mark.parametrize(
    ("model", "framework", "layout", "rule"),
    [
        ("llama-3.1-8b", "torchtitan", {}, "rank_order_exists"),
        ("llama-3.1-8b", "megatron", {"zero": 3}, "rank_order_without_fsdp"),
        ("mixtral-8x7b", "megatron", {"ep": 8}, "rank_order_matches_experts"),
        ("mixtral-8x7b", "megatron", {"ep": 2}, None),
        ("mixtral-8x7b", "generic", {"ep": 8}, None),
    ],
)
def test_only_some_frameworks_reorder_their_ranks(model, framework, layout, rule):
    found = estimate(PODS, model=model, software={"framework": framework}, layout=layout | {"rank_order": REORDERED})
    assert [warning.split(":")[0] for warning in found.warnings if "rank_order" in warning] == [rule] * bool(rule)


def folder_of(job):
    workload = workload_of(job)
    return launch_folder(workload, layout_of_job(workload, job), None).files


def test_a_launch_folder_asks_for_its_racks():
    files = folder_of(changed(RACKS, layout={"pp": 4, "gpus_per_rack": 64}))
    assert "#SBATCH --nodes=128\n#SBATCH --segment=16\n" in files["launch.sbatch"]
    assert "NUM_OF_HYBRID_EP_RANKS_PER_NVLINK_DOMAIN=64\n" in files["environment.sh"]
    hosts = list(csv.DictReader(files["placement.csv"].splitlines()))
    assert [(int(host["rack"]), int(host["stages"])) for host in hosts] == [(at // 16, at // 32) for at in range(128)]
    assert "RANKS_PER_NVLINK_DOMAIN=8\n" in folder_of(changed(RACKS, layout={"pp": 3}))["environment.sh"]
    assert "placement.csv" not in folder_of(load_job(ONE_POD))


def test_under_slurm_ranks_follow_the_network_and_spare_hosts_stay_out(tmp_path):
    """Three hosts at two a rack take two segments. Slurm lists them in another order than its switches do."""
    job = changed(ONE_POD, cluster={"gpu": "gb200", "num_gpus": 12}, layout={"pp": 3, "gpus_per_rack": 8})
    srun = """
        hosts="n1 n2 n3 n4"; declare -A rack=([n1]=r10 [n2]=r9 [n3]=r10 [n4]=r9)
        while [[ $1 == --* ]]; do [[ $1 == --nodelist=* ]] && hosts="$(sort "${1#*=}")"; shift; done
        for host in $hosts; do SLURMD_NODENAME=$host SLURM_TOPOLOGY_ADDR=${rack[$host]}.$host "$@"; done"""
    stand_ins = {"srun": srun, "torchrun": 'echo "$SLURMD_NODENAME $6 $8"'}
    files = folder_of(job) | {name: f"#!/usr/bin/env bash\n{script}\n" for name, script in stand_ins.items()}
    folder = tmp_path / "a b"
    save_folder(files, folder)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_CPUS_ON_NODE": "8", "SLURM_SUBMIT_DIR": str(folder), "NODE_RANK": "0"}
    environment = slurm | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
    started = subprocess.check_output([folder / "launch.sbatch"], env=environment, text=True)
    assert started.splitlines() == ["n1 2 n2", "n2 0 n2", "n4 1 n2"]
    assert "#SBATCH --nodes=4\n#SBATCH --segment=2\n" in files["launch.sbatch"]
    if shutil.which("shellcheck"):
        subprocess.run(["shellcheck", "launch.sbatch"], cwd=folder, check=True)
