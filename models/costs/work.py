"""The kernels and collectives that one block runs for one micro-batch, timed as in a benchmark."""

from math import ceil, comb
from typing import NamedTuple

from ..architecture.blocks import Block
from ..architecture.counts import visible_keys
from ..architecture.model import Experts
from ..base.arithmetic import SCALARS, ceil_div
from ..base.values import Precision
from ..frameworks.features import CpKind
from ..graph.ops import CoreAttention, Elementwise, Exchange, Linear, Share, token_shares
from ..hardware.kernels import CollectiveOp, FusedAttention, Gemm, GroupedGemm, Kernel, Stream, StreamOp
from ..layout.axes import SELECTIVE_RECOMPUTE, Axes
from ..layout.placement import Group
from ..memory.parameters import vocabulary_rows
from ..workload.workload import Workload, per_workload

Phase = int
FORWARD, INPUT_GRADIENT, WEIGHT_GRADIENT, SELECTIVE_REPLAY = range(4)

# What a phase's time is summed by. A collective's category is its axis's, plus the link that it crosses.
Category = int
MATMUL, FP8_MATMUL, EXPERT_MATMUL, FP8_EXPERT_MATMUL, ATTENTION, STREAM, ROUTING = range(7)
TP, HIDDEN_TP, CP, EP, ETP = range(7, 17, 2)  # HIDDEN_TP runs beside the weight gradient, even without tp_overlap
LAUNCHES, COLLECTIVES = 17, 18  # counts
CATEGORIES = 19
_STREAM_CATEGORIES = {"plain": STREAM, "routing": ROUTING}


class Split(NamedTuple):
    """All of a layout that a block's work depends on."""

    tp: Group
    cp: Group
    ep: Group
    etp: Group
    sequence_parallel: int
    micro_batch_size: int
    deduplicates_dispatch: bool
    cp_kind: CpKind


class Call(NamedTuple):
    phase: Phase
    category: Category
    kernel: Kernel
    repeats: float


class BlockWork(NamedTuple):
    calls: list[Call]
    seconds: list[list[float]]  # by phase and category


@per_workload
def block_work(workload: Workload, block: Block, split: Split) -> BlockWork:
    lister = _CallLister(workload, block, split)
    replayed = workload.retention(block, SELECTIVE_RECOMPUTE).replayed
    seconds = [[0.0] * CATEGORIES for _ in range(4)]
    for index, op in enumerate(workload.graph(block).ops):
        first = len(lister.calls)
        lister.add(op.work)
        seconds[FORWARD][LAUNCHES] += op.launches[0]
        seconds[INPUT_GRADIENT][LAUNCHES] += op.launches[1]
        if index in replayed:
            seconds[SELECTIVE_REPLAY][LAUNCHES] += op.launches[0]
            lister.calls += [Call(SELECTIVE_REPLAY, *call[1:]) for call in lister.calls[first:] if call[0] == FORWARD]
    timing, gpu = workload.table.timing, workload.gpu
    for phase, category, kernel, count in lister.calls:
        seconds[phase][category] += count * timing(gpu, kernel).time_s
        if category >= TP:
            seconds[phase][COLLECTIVES] += count
    return BlockWork(lister.calls, seconds)


class _CallLister:
    def __init__(self, workload: Workload, block: Block, split: Split):
        self.workload, self.block, self.split = workload, block, split
        self.model, self.style = workload.model, workload.style
        tp, cp, ep, etp = (group.ranks for group in split[:4])
        axes = Axes(1, tp, cp, ep, etp, 0, 1, split.sequence_parallel, split.micro_batch_size, 0)
        self.tokens = token_shares(SCALARS, self.model, workload.train.seq_len, axes, 100)
        self.calls: list[Call] = []

    def add(self, work: Linear | CoreAttention | Elementwise | Exchange) -> None:
        if isinstance(work, Elementwise):
            self._elementwise(work)
        elif isinstance(work, Linear):
            self._linear(work)
        elif isinstance(work, CoreAttention):
            self._attention(work)
        elif work.kind == "gather_tp":
            self._send(FORWARD, TP, self.split.tp, "all_gather", work.bytes_per_token * self.tokens[Share.WHOLE])
        elif work.kind in ("enter_tp", "leave_tp"):
            self._tensor_parallel(work)
        else:
            self._expert_parallel(work)

    def _stream(
        self, phase: Phase, category: Category, size_bytes: float, op: StreamOp = "copy", count: int = 1
    ) -> None:
        if size_bytes:
            self.calls.append(Call(phase, category, Stream(op, ceil(size_bytes)), count))

    def _send(
        self, phase: Phase, category: Category, group: Group, op: CollectiveOp, size: float, count: int = 1
    ) -> None:
        if group.ranks > 1:
            self.calls.append(Call(phase, category + group.link, group.collective(op, size), count))

    def _elementwise(self, work: Elementwise) -> None:
        tokens, category = self.tokens[work.share], _STREAM_CATEGORIES[work.kind]
        self._stream(FORWARD, category, work.forward_bytes * tokens, work.kernel)
        self._stream(INPUT_GRADIENT, category, work.backward_bytes * tokens, work.kernel)

    def _linear(self, work: Linear) -> None:
        experts, dtype = self.model.experts, work.dtype
        ranks = self.split.etp.ranks if work.routed else self.split.tp.ranks
        inputs = ceil_div(work.inputs, ranks) if work.split == "row" else work.inputs
        outputs = ceil_div(work.outputs, ranks) if work.split == "column" else work.outputs
        if self.block.role == "head":
            outputs = vocabulary_rows(self.workload, ranks)
        groups, rows = 1, self.tokens[Share.SEQUENCE if work.split == "none" else Share.WHOLE]
        category = FP8_MATMUL if dtype == "fp8" else MATMUL
        if work.routed and experts:
            groups = ceil_div(experts.count, self.split.ep.ranks)
            rows = ceil_div(self.tokens[Share.ROUTED] * experts.top_k, groups)
            category += EXPERT_MATMUL
        shapes = (rows, outputs, inputs), (rows, inputs, outputs), (outputs, inputs, rows)
        for phase, shape in enumerate(shapes):
            self.calls.append(Call(phase, category, _matmul(dtype, groups, shape), 1))
        # Summing into an fp32 buffer reads and writes it. Inside the GEMM, the math hides about half of that.
        if self.style.accumulates_in_gemm:
            self._stream(WEIGHT_GRADIENT, STREAM, 3 * groups * inputs * outputs)
        elif work.routed:  # the grouped GEMM takes the weights transposed, and autograd transposes the gradient back
            self._stream(WEIGHT_GRADIENT, ROUTING, 2 * self.style.element_bytes * groups * inputs * outputs)

    def _attention(self, work: CoreAttention) -> None:
        attention, split, seq_len = self.model.attention, self.split, self.workload.train.seq_len
        heads, batch = ceil_div(attention.num_heads, split.tp.ranks), split.micro_batch_size
        kv_heads = heads if attention.latent else ceil_div(attention.num_kv_heads, split.tp.ranks)
        local = ceil_div(seq_len, split.cp.ranks)
        if work.fused:
            # All-to-alls leave a rank the whole sequence, for a part of its heads.
            parts, span = (split.cp.ranks, seq_len) if split.cp_kind == "all_to_all" else (1, local)
            own_heads = ceil_div(heads, parts), ceil_div(kv_heads, parts)
            # Each step of the ring does as much as the local, causal block; a window needs fewer steps.
            window = min(work.window or span, span)
            steps = visible_keys(seq_len, work.window, attention.chunked) / visible_keys(span, window)
            steps *= 2 if work.dense_mask else 1
            kernel = self.style.attention_kernel if self.style.precision != "fp32" else "flash1"
            for phase in (FORWARD, INPUT_GRADIENT):
                shape = (batch, *own_heads, span, attention.head_dim, attention.value_dim, window)
                self.calls.append(Call(phase, ATTENTION, FusedAttention(kernel, phase != FORWARD, *shape), steps))
        else:
            dtype, queries = self.style.unquantized, batch * heads * local
            scores = Gemm(dtype, queries, seq_len, attention.head_dim)
            mixing = Gemm(dtype, queries, attention.value_dim, seq_len)
            self.calls += [Call(FORWARD, MATMUL, scores, 1), Call(FORWARD, MATMUL, mixing, 1)]
            self.calls += [Call(INPUT_GRADIENT, MATMUL, scores, 1), Call(INPUT_GRADIENT, MATMUL, mixing, 3)]
        if split.cp.ranks > 1:
            self._context_parallel(work, heads, kv_heads)

    def _context_parallel(self, work: CoreAttention, heads: int, kv_heads: int) -> None:
        attention, split, seq_len = self.model.attention, self.split, self.workload.train.seq_len
        local = ceil_div(seq_len, split.cp.ranks)
        size = self.style.element_bytes * split.micro_batch_size * local
        keys = size * kv_heads * (attention.head_dim + attention.value_dim)
        if split.cp_kind == "all_to_all":  # queries, keys and values one way, the output the other; each is reordered
            for phase in (FORWARD, INPUT_GRADIENT):
                for moved in (size * heads * attention.head_dim + keys, size * heads * attention.value_dim):
                    self._send(phase, CP, split.cp, "all_to_all", moved)
                    self._stream(phase, STREAM, 4 * moved)
        elif split.cp_kind == "all_gather":  # only the local keys are saved, so backward gathers them again
            whole = keys * split.cp.ranks
            self._send(FORWARD, CP, split.cp, "all_gather", whole)
            self._send(INPUT_GRADIENT, CP, split.cp, "all_gather", whole)
            self._send(INPUT_GRADIENT, CP, split.cp, "reduce_scatter", whole)
            # The gathered parts are put in order. Their gradients start as zeros, and are put back.
            self._stream(FORWARD, STREAM, 2 * whole)
            self._stream(INPUT_GRADIENT, STREAM, 5 * whole)
        else:
            hops = min(split.cp.ranks - 1, ceil_div(work.window or seq_len, local))
            neighbour = Group(2, min(split.cp.nodes, 2))
            self._send(FORWARD, CP, neighbour, "send_recv", keys, hops)
            self._send(INPUT_GRADIENT, CP, neighbour, "send_recv", 2 * keys, hops)  # with their gradients
            # Each step's partial output, or query gradient, is merged into a running one.
            self._stream(FORWARD, STREAM, 3 * size * heads * attention.value_dim, count=hops)
            self._stream(INPUT_GRADIENT, STREAM, 3 * (size * heads * attention.head_dim + keys), count=hops)

    def _tensor_parallel(self, work: Exchange) -> None:
        group, size = self.split.tp, work.bytes_per_token * self.tokens[Share.WHOLE]
        beside_gemm = HIDDEN_TP if self.style.accumulates_in_gemm else TP
        if not self.split.sequence_parallel:
            if work.kind == "enter_tp":
                self._send(INPUT_GRADIENT, beside_gemm, group, "all_reduce", size)
            else:
                self._send(FORWARD, TP, group, "all_reduce", size)
            return
        # Layers gather their matmuls' inputs after casting them to fp8.
        gathered = size * self.style.matmul_input_bytes / self.style.element_bytes
        gathered = gathered if self.block.role == "layer" and self.style.accumulates_in_gemm else size
        if work.kind == "enter_tp":
            self._send(FORWARD, TP, group, "all_gather", gathered)
            self._send(INPUT_GRADIENT, beside_gemm, group, "reduce_scatter", size)
            if self.style.accumulates_in_gemm:  # only the shard was saved, so the weight gradient gathers it again
                self._send(INPUT_GRADIENT, HIDDEN_TP, group, "all_gather", gathered)
        else:
            self._send(FORWARD, TP, group, "reduce_scatter", size)
            self._send(INPUT_GRADIENT, TP, group, "all_gather", gathered)

    def _expert_parallel(self, work: Exchange) -> None:
        experts, split = self.model.experts, self.split
        assert experts is not None
        one_copy = work.bytes_per_token * self.tokens[Share.TENSOR]
        outward, homeward = (FORWARD, INPUT_GRADIENT) if work.kind == "dispatch" else (INPUT_GRADIENT, FORWARD)
        narrow = self.style.matmul_input_bytes / self.style.element_bytes if split.deduplicates_dispatch else 1
        self._send(outward, ETP, split.etp, "all_gather", one_copy * experts.top_k * split.etp.ranks)
        self._send(homeward, ETP, split.etp, "reduce_scatter", one_copy * experts.top_k * split.etp.ranks)
        for phase, size in ((outward, one_copy * narrow), (homeward, one_copy)):
            if not split.deduplicates_dispatch:
                self._send(phase, EP, split.ep, "all_to_all", size * experts.top_k)
                continue
            # A token goes once to each node that has one of its experts, and from there once to each such rank.
            within_node = Group(ceil_div(split.ep.ranks, split.ep.nodes), 1)
            for group, targets in (
                (Group(split.ep.nodes, split.ep.nodes), split.ep.nodes),
                (within_node, split.ep.ranks),
            ):
                self._send(phase, EP, group, "all_to_all", size * _distinct_targets(targets, experts))


def _matmul(dtype: Precision, groups: int, shape: tuple[int, int, int]) -> Gemm | GroupedGemm:
    return Gemm(dtype, *shape) if groups == 1 else GroupedGemm(dtype, groups, *shape)


def _distinct_targets(targets: int, experts: Experts) -> float:
    """How many of `targets` equal parts of the experts a token is expected to reach."""
    reachable: float = targets
    if experts.top_groups < experts.groups:
        # A target is out of reach when none of its groups is among the token's.
        own = max(experts.groups // targets, 1)
        reachable *= 1 - comb(experts.groups - own, experts.top_groups) / comb(experts.groups, experts.top_groups)
    return reachable * (1 - (1 - 1 / reachable) ** experts.top_k)
