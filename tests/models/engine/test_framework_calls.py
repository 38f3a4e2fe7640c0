"""The collectives that each framework issues in a step, and the buffers that its libraries keep."""

from collections import Counter
from dataclasses import replace

import pytest

from meshplan.models.catalogue.fitted import DEFAULT_CONSTANTS
from meshplan.models.costs.calls import step_calls
from meshplan.models.costs.step import layout_costs
from meshplan.models.hardware.kernels import Collective
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job, workload_of
from meshplan.models.workload.resolve import layout_of_job

LAYERS, PARAMETERS = 32, 6_738_415_616  # of llama-2-7b
GIB = 2**30


def job_of(num_gpus=8, *, model="llama-2-7b", gpu="H100", batch=None, seq_len=4096, software=(), **layout):
    train = {"seq_len": seq_len, "global_batch_size": batch or num_gpus}
    cluster = {"gpu": gpu, "num_gpus": num_gpus}
    return load_job({"model": model, "cluster": cluster, "train": train, "software": dict(software), "layout": layout})


def costs_of(job):
    workload = workload_of(job)
    return layout_costs(workload, layout_of_job(workload, job))


def calls(*arguments, **settings):
    """By collective, on the first stage."""
    costs, counts = costs_of(job_of(*arguments, **settings)), Counter()
    for some in step_calls(costs, costs.durations(slice(1)).slots.of_layout(0)):
        for kernel, repeats in some.kernels:
            if isinstance(kernel, Collective):
                counts[kernel.op] += repeats * some.runs[0]
    return counts


@pytest.mark.parametrize("dp", [64, 256, 1024])
def test_megatrons_buckets_grow_with_dp(dp):
    found, buckets = calls(dp, batch=4 * dp), PARAMETERS / (1e6 * dp)
    assert found["reduce_scatter"] == found["all_gather"] == pytest.approx(buckets, abs=2.5)


def test_megatron_splits_no_weight_and_without_overlap_has_one_bucket():
    assert calls(model="llama-3.1-70b")["reduce_scatter"] <= 7 * 80 + 2
    assert calls(software={"dp_overlap": False})["reduce_scatter"] == pytest.approx(1 + 2)  # the ends count apart


def test_fsdp_calls_three_times_for_each_block_and_micro_batch():
    found = calls(batch=16, software={"framework": "torchtitan"})
    assert found == {"all_gather": 2 * 2 * (LAYERS + 2), "reduce_scatter": 2 * (LAYERS + 2)}


@pytest.mark.parametrize(
    ("zero", "year", "op", "rounds"),
    [(1, 2026, "all_reduce", 1), (2, 2026, "all_reduce", 4), (2, 2023, "reduce_scatter", 4)],
)
def test_deepspeed_reduces_buckets_of_half_a_billion(zero, year, op, rounds):
    found = calls(batch=32, software={"framework": "deepspeed", "year": year}, zero=zero)
    assert set(found) == {op, "all_gather"}
    assert found[op] / rounds == pytest.approx(PARAMETERS / 5e8, abs=2)


def test_deepspeed_waits_for_its_new_weights_and_megatron_does_not():
    def awaited_s(framework):
        costs = costs_of(job_of(software={"framework": framework}, zero=1))
        return (costs.durations(slice(1)).update_s - costs.durations(slice(1), "none").update_s).item()

    at_peak_s = 2 * PARAMETERS * 7 / 8 / 450e9
    assert awaited_s("megatron") < at_peak_s / 10 < at_peak_s < awaited_s("deepspeed")


@pytest.mark.parametrize(("year", "each_rank"), [(2021, 3 * (7 * LAYERS + 2)), (2022, 0)])
def test_the_first_zero_3_copies_every_ranks_part_of_every_matrix(year, each_rank):
    job = job_of(256, software={"framework": "deepspeed", "year": year}, zero=3)
    workload = workload_of(job)

    def step_s(launch_s):
        constants = replace(workload.constants, native_launch_s=launch_s, launch_aging_per_year=0)
        return layout_costs(replace(workload, constants=constants), layout_of_job(workload, job)).simulate(0)[0]

    assert step_s(2e-4) - step_s(1e-4) == pytest.approx(2 * 256 * each_rank * 1e-4, rel=0.01)


@pytest.mark.parametrize(
    ("software", "each"),
    [
        ({"dispatcher": "deepep"}, 4),  # rows: there and back, in both passes
        ({"dispatcher": "alltoall", "routing": "capacity"}, 4 + 2),  # and their scores
        ({"dispatcher": "alltoall"}, 4 + 2 + 1),  # and their counts
        ({"dispatcher": "alltoall", "framework": "torchtitan"}, 4 + 1),  # it weighs rows at home
    ],
)
def test_dispatchers_differ_in_their_all_to_alls(software, each):
    assert calls(model="mixtral-8x7b", software=software, ep=8)["all_to_all"] == 32 * each


def test_without_graphs_no_gpu_spares_the_host():
    software = {"cuda_graphs": "none", "dispatcher": "alltoall"}

    def compute_s(gpu):  # so few tokens that the host alone sets the pace
        job = job_of(model="qwen3-30b-a3b", gpu=gpu, seq_len=128, software=software, ep=8)
        return estimate_job(job).time_breakdown_s["compute"]

    assert compute_s("B200") == pytest.approx(compute_s("H100"), rel=0.05)


def beyond_allocated_gib(*arguments, **settings):
    found = estimate_job(job_of(*arguments, **settings))
    return found.peak_memory_gib - found.peak_allocated_gib


def test_tp_overlap_keeps_twelve_whole_micro_batches():
    on, off = (beyond_allocated_gib(software={"tp_overlap": each}, tp=8, micro_batch_size=4) for each in (True, False))
    assert on - off == pytest.approx(12 * 4 * 4096 * 4096 * 2 / GIB)


def test_hybrid_sharding_needs_one_more_communicator():
    options = {"software": {"framework": "generic"}, "zero": 1}
    hybrid, whole = (beyond_allocated_gib(16, shard_size=size, **options) for size in (8, 16))
    assert hybrid - whole == pytest.approx(DEFAULT_CONSTANTS.communicator_gib, abs=0.01)


def test_an_early_in_house_stack_keeps_gathered_inputs_and_the_gates_activation():
    def kept_gib(year):  # by a first stage, of two micro-batches in flight through half of the layers
        software = {"framework": "generic", "year": year, "fused_loss": True}
        return estimate_job(job_of(software=software, tp=4, pp=2)).stages[0].memory_gib["activations"]

    each_token = 2 * (2 * 4096 * 3 / 4 + 11008 / 4)
    assert kept_gib(2023) - kept_gib(2024) == pytest.approx(LAYERS * 4096 * each_token / GIB, rel=0.05)


def test_tp_overlap_hides_traffic_but_costs_a_host_that_already_lags():
    def step_s(tp_overlap, seq_len):
        return estimate_job(job_of(seq_len=seq_len, software={"tp_overlap": tp_overlap}, tp=8)).step_time_s

    assert step_s(True, 32768) < step_s(False, 32768)
    assert step_s(True, 128) > 1.02 * step_s(False, 128)
