"""The kernels and collectives that recurrent and sparse mixers become on one rank."""

from collections.abc import Iterator
from math import ceil
from typing import Literal, NamedTuple, assert_never

from ..base.arithmetic import ceil_div
from ..graph.mixing import Indexer, Mixing, Scan, ShortConvolution, SparseAttention, visible_entries
from ..hardware.kernels import CausalConvolution, ChunkedScan, Gemm, IndexScores, Kernel, SelectedAttention, Stream
from ..layout.placement import Group

Pass = Literal["forward", "input_gradient"]
Kind = Literal["attention", "matmul", "stream", "timed_stream", "routing", "cp"]
MixingCall = tuple[Pass, Kind, Kernel, float]  # with its repeats

_PASSES: tuple[tuple[Pass, bool], ...] = (("forward", False), ("input_gradient", True))
SCORE_BYTES = 4
TOP_K_READS = 4  # a radix select passes over the scores once for each byte of them
UNFUSED_SCORE_PASSES = 5  # after the matmul: a ReLU and a weighting read and write them, and a sum reads them


class Site(NamedTuple):
    """All of a layout that these calls depend on."""

    tp: Group
    cp: Group
    batch: int
    seq_len: int
    element_bytes: int

    @property
    def tokens(self) -> int:
        """On one cp rank."""
        return self.batch * ceil_div(self.seq_len, self.cp.ranks)


def mixing_calls(work: Mixing, site: Site) -> Iterator[MixingCall]:
    match work:
        case Scan():
            return _scan(work, site)
        case ShortConvolution():
            return _convolution(work, site)
        case SparseAttention():
            return _sparse_attention(work, site)
        case Indexer():
            return _indexer(work, site)
    assert_never(work)


def _scan(work: Scan, site: Site) -> Iterator[MixingCall]:
    """Under cp, all-to-alls leave a rank the whole sequence, for a part of its heads."""
    parts = site.tp.ranks * site.cp.ranks
    heads, key_heads = ceil_div(work.heads, parts), ceil_div(work.key_heads, parts)
    # The delta rules are handed a copy of the keys for each head.
    shape = heads, key_heads if work.rule == "mamba2" else heads, site.seq_len, work.key_dim, work.value_dim, work.chunk
    values, keys = heads * work.value_dim, key_heads * work.key_dim
    gates = heads * {"mamba2": 1, "gated_delta": 2, "kimi_delta": work.key_dim + 1}[work.rule]
    for phase, backward in _PASSES:
        yield phase, "attention", ChunkedScan(work.rule, backward, site.batch, *shape), 1
        if site.cp.ranks == 1:
            continue
        # The values, the output's gate and the output; queries and keys; the decays. Each is put in order as well.
        for width, repeats in ((values, 3), (keys, 2), (gates, 1)):
            moved = site.element_bytes * site.batch * site.seq_len * width
            yield phase, "cp", site.cp.collective("all_to_all", moved), repeats
            yield phase, "stream", Stream("copy", 4 * moved), repeats


def _convolution(work: ShortConvolution, site: Site) -> Iterator[MixingCall]:
    """It runs between the scan's all-to-alls."""
    shape = site.batch, site.seq_len, ceil_div(work.channels, site.tp.ranks * site.cp.ranks), work.taps
    for phase, backward in _PASSES:
        convolution = CausalConvolution("fused" if work.fused else "eager", backward, *shape)
        yield phase, "stream" if work.fused else "timed_stream", convolution, site.element_bytes / 2


def _sparse_attention(work: SparseAttention, site: Site) -> Iterator[MixingCall]:
    heads, kv_heads = ceil_div(work.heads, site.tp.ranks), ceil_div(work.kv_heads, site.tp.ranks)
    shape = site.tokens, heads, kv_heads, ceil(work.keys(site.seq_len)), work.head_dim, work.value_dim
    for phase, backward in _PASSES:
        yield phase, "attention", SelectedAttention(backward, *shape), 1
    # One head is a latent, whose values are a part of its keys.
    width = work.head_dim if work.kv_heads == 1 else kv_heads * (work.head_dim + work.value_dim)
    yield from _gather_keys(site, width / work.compression, trained=True)


def _indexer(work: Indexer, site: Site) -> Iterator[MixingCall]:
    if work.fused:
        entries = ceil(visible_entries(site.seq_len, work.compression))
        yield "forward", "attention", IndexScores(False, site.tokens, work.heads, entries, work.head_dim), 1
        if work.trained:
            picked = ceil(visible_entries(site.seq_len, work.compression, work.top_k))
            yield "input_gradient", "attention", IndexScores(True, site.tokens, work.heads, picked, work.head_dim), 1
    else:
        entries, rows = ceil_div(site.seq_len, work.compression), site.tokens * work.heads
        for phase, backward in _PASSES[: 1 + work.trained]:
            yield phase, "matmul", Gemm("fp32", rows, entries, work.head_dim), 1 + backward
            yield phase, "stream", Stream("copy", UNFUSED_SCORE_PASSES * SCORE_BYTES * rows * entries), 1 + backward
    yield "forward", "routing", Stream("copy", TOP_K_READS * SCORE_BYTES * site.tokens * entries), 1
    yield from _gather_keys(site, work.head_dim / work.compression, work.trained)


def _gather_keys(site: Site, elements_per_token: float, trained: bool) -> Iterator[MixingCall]:
    """A query may pick any earlier entry, so cp gathers them all and puts them in order."""
    if site.cp.ranks == 1:
        return
    whole = ceil(site.element_bytes * site.batch * site.seq_len * elements_per_token)
    for phase, backward in _PASSES[: 1 + trained]:
        yield phase, "cp", site.cp.collective("reduce_scatter" if backward else "all_gather", whole), 1
        yield phase, "stream", Stream("copy", 2 * whole), 1
