"""NCCL's prices, against published measurements and the closed forms of rings and trees."""

from itertools import pairwise, product
from typing import get_args

import pytest

from meshplan.models.catalogue.gpus import find_gpu
from meshplan.models.hardware.collectives import collective_floor_s, collective_time_s, link_bytes, pod_bytes
from meshplan.models.hardware.kernels import Collective, CollectiveOp

H100 = find_gpu("H100")
MIB, GIB = 2**20, 2**30


def time_s(op, size, ranks, nodes, *pods):
    return collective_time_s(H100, Collective(op, size, ranks, nodes, *pods))


@pytest.mark.parametrize(
    ("gpu", "collective", "measured_us"),
    [  # public nccl-tests logs; the A100's are from microsoft/superbenchmark
        ("A100_40G_SXM", Collective("all_reduce", 8 * GIB, 8, 1), 63896),
        ("A100_40G_SXM", Collective("all_to_all", 8 * GIB, 8, 1), 33508),
        ("H100", Collective("all_reduce", 32 * MIB, 8, 1), 183.55),
        ("H100", Collective("all_reduce", 16 * GIB, 8, 1), 62390),  # faster than any ring: the switch reduces
        ("H100", Collective("all_gather", 16 * GIB, 8, 1), 41452),
        ("H100", Collective("all_gather", 16 * GIB, 10, 10), 321112),
        ("H100", Collective("all_to_all", 32 * MIB, 16, 2), 475.4),
        ("B200", Collective("all_reduce", 16 * GIB, 8, 1), 35561),
    ],
)
def test_benchmarks_are_met(gpu, collective, measured_us):
    assert collective_time_s(find_gpu(gpu), collective) * 1e6 == pytest.approx(measured_us, rel=0.08)


def test_a_small_gather_waits_for_every_rank_and_a_small_sum_for_a_tree():
    gathers, sums = ([time_s(op, 4096, 8 * nodes, nodes) for nodes in (32, 128)] for op in ("all_gather", "all_reduce"))
    assert gathers == pytest.approx([0.31e-3, 1.2e-3], rel=0.1)  # as NCCL's tuning logs print them
    assert sums[1] < 1.3 * sums[0] < 0.2e-3


def test_a_ring_slows_as_a_ranks_share_shrinks():
    rates = [share * 64 / time_s("all_gather", share * 64, 64, 8) for share in (MIB // 8, MIB, 8 * MIB, 256 * MIB)]
    assert [rate / rates[-1] for rate in rates[:3]] == pytest.approx([0.1, 0.43, 0.78], abs=0.13)  # autoparallel's
    assert rates[2] / rates[-1] == pytest.approx(0.78, abs=0.05)  # where latency matters least


@pytest.mark.parametrize("name", ["H100", "GB200", "MI300X", "L40S"])
def test_time_grows_with_size_and_never_beats_the_links(name):
    gpu = find_gpu(name)
    for op, (ranks, nodes) in product(get_args(CollectiveOp), [(2, 1), (8, 1), (2, 2), (12, 2), (64, 64), (512, 64)]):
        collectives = [Collective(op, 16**power, ranks, nodes) for power in range(10)]
        times_s = [collective_time_s(gpu, each) for each in collectives]
        assert all(smaller < larger for smaller, larger in pairwise(times_s))
        assert all(time >= collective_floor_s(gpu, each) for time, each in zip(times_s, collectives, strict=True))


def test_uplinks_hinder_an_all_to_all_long_before_a_ring():
    def slowdown(op):
        return time_s(op, 64 * GIB, 256, 32, 2, 1 / 4) / time_s(op, 64 * GIB, 256, 32)

    # Half of the peers are in the other pod, at a quarter of the rate; a ring leaves a pod once in 128 hops.
    assert slowdown("all_to_all") == pytest.approx((1 / 2 * 4) / (31 / 32 / 0.91), rel=0.01)
    assert slowdown("all_gather") == pytest.approx(1, abs=0.001)


def test_bytes_are_those_of_walking_the_ring():
    ranks, collective = 24, Collective("all_gather", 24_000, 24, 6, 2)
    hops = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    between, beyond = (sum(one // span != other // span for one, other in hops) / ranks for span in (4, 12))
    assert link_bytes(collective) == pytest.approx([23_000 * (1 - between), 23_000 * between])
    assert pod_bytes(collective) == pytest.approx(23_000 * beyond)
