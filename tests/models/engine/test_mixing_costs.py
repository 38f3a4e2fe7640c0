import numpy as np
import pytest

from meshplan.models.catalogue import find_gpu
from meshplan.models.catalogue.cost_tables import builtin_table, shipped_times_s
from meshplan.models.costs.mixing import Site, mixing_calls
from meshplan.models.graph.mixing import Indexer, Scan, ShortConvolution, SparseAttention
from meshplan.models.hardware.kernels import Collective, MixingKernel
from meshplan.models.hardware.measurements import describe_kernel, kernel_of
from meshplan.models.hardware.mixing import mixing_flops
from meshplan.models.hardware.rooflines import analytic_time_s, floor_time_s
from meshplan.models.layout.placement import Group

DELTA, MAMBA = Scan("gated_delta", 32, 16, 128, 128), Scan("mamba2", 64, 8, 128, 64, 128)
SPLIT = [DELTA, MAMBA, ShortConvolution(8192, 4), SparseAttention(128, 1, 576, 512, 2048)]
INDEXER = Indexer(64, 128, 2048)


def calls(work, tp=1, cp=1, seq_len=8192):
    return list(mixing_calls(work, Site(Group(tp, 1), Group(cp, 1), 1, seq_len, 2)))


def flops_of_a_rank(work, tp=1, cp=1):
    return sum(mixing_flops(kernel) for _, _, kernel, _ in calls(work, tp, cp) if isinstance(kernel, MixingKernel))


@pytest.mark.parametrize(("top_k", "compression", "window"), [(256, 1, 0), (64, 4, 128), (None, 16, 128), (9000, 1, 0)])
def test_sparse_attention_counts_the_keys_that_its_queries_see(top_k, compression, window):
    seen = [min(tokens // compression, top_k or tokens) + min(tokens, window) for tokens in range(1, 4097)]
    assert SparseAttention(1, 1, 8, 8, top_k, compression, window).keys(4096) == pytest.approx(np.mean(seen), abs=1)


@pytest.mark.parametrize("work", SPLIT, ids=str)
def test_tp_and_cp_share_out_the_work(work):
    assert flops_of_a_rank(work, 2, 4) * 8 == flops_of_a_rank(work)
    assert not any(isinstance(kernel, Collective) for _, _, kernel, _ in calls(work, tp=2))


def test_every_tp_rank_repeats_the_indexer():
    assert flops_of_a_rank(INDEXER, 8, 2) * 2 == flops_of_a_rank(INDEXER)


def test_cp_exchanges_mambas_whole_projection_and_its_output():
    projected, output = 2 * 4096 + 2 * 8 * 128 + 64, 4096
    sent = [
        kernel.size_bytes * n for phase, axis, kernel, n in calls(MAMBA, cp=4) if (phase, axis) == ("forward", "cp")
    ]
    assert sum(sent) == 2 * 8192 // 4 * (projected + output)


@pytest.mark.parametrize("gpu", ["A100", "H100", "B200"])
def test_no_formula_beats_the_roofline_and_each_kernel_can_be_stored(gpu):
    for work in [*SPLIT, INDEXER, INDEXER._replace(fused=False)]:
        for _, _, kernel, _ in calls(work, 2, 2, 100) + calls(work, seq_len=2**17):
            assert analytic_time_s(find_gpu(gpu), kernel) >= floor_time_s(find_gpu(gpu), kernel) > 0
            assert kernel_of(*describe_kernel(kernel)) == kernel


@pytest.mark.parametrize("gpu", [find_gpu("H100"), find_gpu("H200")], ids=lambda gpu: gpu.name)
def test_the_formulas_follow_the_measurements(gpu):
    timed = {kernel: time_s for kernel, time_s in shipped_times_s(gpu).items() if isinstance(kernel, MixingKernel)}
    assert {kernel[0] for kernel in timed} == {"gated_delta", "kimi_delta", "mamba2", "fused", "eager"}
    assert np.mean([abs(analytic_time_s(gpu, kernel) / time_s - 1) for kernel, time_s in timed.items()]) < 0.1


def test_a_cost_says_what_it_rests_on():
    def bases(name, work):
        gpu = find_gpu(name)
        kernels = [kernel for _, _, kernel, _ in calls(work, seq_len=4096) if isinstance(kernel, MixingKernel)]
        return {builtin_table(gpu).timing(gpu, kernel).basis for kernel in kernels}

    assert bases("H100", DELTA) == bases("H200", DELTA) == {"measured"}
    assert bases("H100", MAMBA) == {"interpolated"}
    assert bases("A100", DELTA) == bases("H200", INDEXER) == bases("H200", SPLIT[-1]) == {"datasheet"}
