"""The kernels and collectives that each kind of work becomes on one rank."""

from math import ceil, comb
from typing import Literal, NamedTuple, assert_never

from ..architecture.blocks import Block
from ..base.arithmetic import SCALARS, ceil_div
from ..base.values import CpKind, Dispatcher
from ..frameworks.state import gradient_bytes
from ..graph.mixing import Indexer, Mixing, Scan, ShortConvolution, SparseAttention
from ..graph.ops import CoreAttention, Elementwise, ExpertExchange, Linear, Routes, TensorExchange, Work
from ..graph.tensors import Share, Tokens
from ..hardware.kernels import (
    CollectiveOp,
    FusedAttention,
    Gemm,
    GroupedGemm,
    Kernel,
    Stream,
    StreamOp,
    visible_keys,
)
from ..layout.axes import Axes, Mesh, MicroBatch, Sharding
from ..layout.placement import Group, LayerGroups
from ..memory.parameters import vocabulary_rows
from ..workload.setup import Setup
from .mixing import Site, mixing_calls

Phase = Literal["forward", "input_gradient", "weight_gradient"]
# What time is summed by. hidden_tp runs beside the weight gradient, even without tp_overlap.
KernelKind = Literal[
    "matmul", "fp8_matmul", "expert_matmul", "fp8_expert_matmul", "attention", "stream", "timed_stream", "routing"
]
Axis = Literal["tp", "hidden_tp", "cp", "ep", "etp"]


class Split(NamedTuple):
    """All of a layout that a block's calls depend on."""

    groups: LayerGroups
    sequence_parallel: int
    micro_batch_size: int
    cp_kind: CpKind
    dispatcher: Dispatcher = "alltoall"

    @property
    def deduplicates_dispatch(self) -> bool:
        """A token crosses to a node once, however many of its experts are there."""
        return self.dispatcher in ("deepep", "hybridep")


class Call(NamedTuple):
    phase: Phase
    kind: KernelKind | Axis
    kernel: Kernel
    repeats: float


def follows_experts(work: Work) -> bool:
    """Whether its calls depend on ep, etp or the dispatcher."""
    if isinstance(work, Elementwise):
        return work.share is Share.ROUTED
    return isinstance(work, ExpertExchange) or (isinstance(work, Linear) and work.routes is not None)


class CallLister:
    def __init__(self, setup: Setup, block: Block, split: Split):
        self.setup, self.block, self.split, self.groups = setup, block, split, split.groups
        self.stack, self.style = setup.stack, setup.stack.style
        mesh: Mesh[int] = Mesh(**{axis: group.ranks for axis, group in split.groups._asdict().items()})
        micro: MicroBatch[int] = MicroBatch(split.sequence_parallel, split.micro_batch_size)
        self.tokens = Tokens(SCALARS, setup.seq_len, Axes(mesh, Sharding(), micro))

    def calls_of(self, work: Work) -> list[Call]:
        self._calls: list[Call] = []
        match work:
            case Elementwise():
                tokens, kind = self.tokens[work.share], _STREAM_KINDS[work.routing]
                self._stream("forward", work.forward_bytes * tokens, kind, work.kernel)
                self._stream("input_gradient", work.backward_bytes * tokens, kind, work.kernel)
            case Linear():
                self._linear(work)
            case CoreAttention():
                self._attention(work)
            case TensorExchange():
                self._tensor_parallel(work)
            case ExpertExchange():
                self._expert_parallel(work)
            case Scan() | ShortConvolution() | SparseAttention() | Indexer():
                self._mixing(work)
            case _:
                assert_never(work)
        return self._calls

    def _call(self, phase: Phase, kind: KernelKind | Axis, kernel: Kernel, repeats: float = 1) -> None:
        self._calls.append(Call(phase, kind, kernel, repeats))

    def _stream(
        self, phase: Phase, size_bytes: float, kind: KernelKind = "stream", op: StreamOp = "copy", repeats: int = 1
    ) -> None:
        if size_bytes:
            self._call(phase, kind, Stream(op, ceil(size_bytes)), repeats)

    def _send(self, phase: Phase, axis: Axis, group: Group, op: CollectiveOp, size: float, repeats: int = 1) -> None:
        if group.ranks > 1:
            self._call(phase, axis, group.collective(op, size), repeats)

    def _mixing(self, work: Mixing) -> None:
        seq_len = self.setup.seq_len
        length = self.setup.document_len if isinstance(work, SparseAttention | Indexer) else seq_len
        documents, size = seq_len // length, self.style.element_bytes
        site = Site(self.groups.tp, self.groups.cp, self.split.micro_batch_size * documents, length, size)
        for phase, kind, kernel, repeats in mixing_calls(work, site):
            self._call(phase, kind, kernel, repeats * seq_len / (documents * length))

    def _linear(self, work: Linear) -> None:
        ranks = self.groups.etp.ranks if work.routes else self.groups.tp.ranks
        inputs = ceil_div(work.inputs, ranks) if work.split == "row" else work.inputs
        outputs = ceil_div(work.outputs, ranks) if work.split == "column" else work.outputs
        if work.to_vocabulary:
            outputs = vocabulary_rows(self.setup, ranks)
        experts, rows = 1, self.tokens[Share.SEQUENCE if work.split == "none" else Share.WHOLE]
        narrow = work.dtype in ("fp8", "fp4")
        kind: KernelKind = "fp8_matmul" if narrow else "matmul"
        if work.routes:
            experts = ceil_div(work.routes.experts, self.groups.ep.ranks)
            rows = ceil_div(self.tokens[Share.ROUTED] * work.routes.top_k, experts)
            kind = "fp8_expert_matmul" if narrow else "expert_matmul"
        shapes: dict[Phase, tuple[int, int, int]] = {
            "forward": (rows, outputs, inputs),
            "input_gradient": (rows, inputs, outputs),
            "weight_gradient": (outputs, inputs, rows),
        }
        if work.frozen:
            del shapes["weight_gradient"]
        for phase, shape in shapes.items():
            self._call(
                phase, kind, Gemm(work.dtype, *shape) if experts == 1 else GroupedGemm(work.dtype, experts, *shape)
            )
        elements = experts * inputs * outputs
        for phase, cast_bytes in zip(_PASSES, work.weight_cast_bytes, strict=True):
            self._stream(phase, cast_bytes * elements)
        if work.dequantized:
            for phase in _PASSES:
                self._stream(phase, (_NF4_BYTES + self.style.element_bytes) * elements)
        if work.frozen:
            return
        if work.chunks > 1:  # each chunk's gradient is added to the sum of the earlier ones
            self._stream("weight_gradient", 3 * self.style.element_bytes * elements, repeats=work.chunks - 1)
        # Summing into the buffer reads and writes it. Inside the GEMM, the math hides more than half of that.
        if self.stack.accumulates_in_gemm:
            self._stream("weight_gradient", 3 / 4 * gradient_bytes(self.stack, 4) * elements)
        elif work.routes:  # the grouped GEMM takes the weights transposed, and autograd transposes the gradient back
            self._stream("weight_gradient", 2 * self.style.element_bytes * elements, "routing")

    def _attention(self, work: CoreAttention) -> None:
        tp = self.groups.tp.ranks
        cp = self.groups.cp.ranks
        seq_len = self.setup.seq_len
        batch = self.split.micro_batch_size
        work = work._replace(heads=ceil_div(work.heads, tp), kv_heads=ceil_div(work.kv_heads, tp))
        local = ceil_div(seq_len, cp)
        if work.fused:
            # All-to-alls leave a rank the whole sequence, for a part of its heads.
            parts, span = (cp, seq_len) if self.split.cp_kind == "all_to_all" else (1, local)
            heads = (ceil_div(work.heads, parts), ceil_div(work.kv_heads, parts))
            # A kernel skips what lies between packed documents, unless it is given them as a mask.
            document = seq_len if work.dense_mask else self.setup.document_len
            length = min(span, document)
            documents, window = span // length, min(work.window or length, length)
            # Each step of the ring does as much as the local, causal block; a window needs fewer steps.
            steps = visible_keys(document, work.window, work.chunked) / visible_keys(length, window)
            steps *= span / (documents * length) * (2 if work.dense_mask else 1)
            kernel = self.style.attention_kernel if self.style.precision != "fp32" else "flash1"
            shape = (batch * documents, *heads, length, work.head_dim, work.value_dim, window)
            self._call("forward", "attention", FusedAttention(kernel, False, *shape), steps)
            self._call("input_gradient", "attention", FusedAttention(kernel, True, *shape), steps)
        else:
            dtype, queries = self.style.unquantized, batch * work.heads * local
            scores, mixing = Gemm(dtype, queries, seq_len, work.head_dim), Gemm(dtype, queries, work.value_dim, seq_len)
            for gemm, backward_repeats in ((scores, 1), (mixing, 3)):
                self._call("forward", "matmul", gemm)
                self._call("input_gradient", "matmul", gemm, backward_repeats)
        if cp > 1:
            self._context_parallel(work, local)

    def _context_parallel(self, work: CoreAttention, local_tokens: int) -> None:
        """`work` has one tp rank's heads."""
        group, size = self.groups.cp, self.style.element_bytes * self.split.micro_batch_size * local_tokens
        queries, outputs = size * work.heads * work.head_dim, size * work.heads * work.value_dim
        keys = size * work.kv_heads * (work.head_dim + work.value_dim)  # with the values
        if (
            self.split.cp_kind == "all_to_all"
        ):  # queries, keys and values one way, the output the other; each is reordered
            for phase in _PASSES:
                for moved in (queries + keys, outputs):
                    self._send(phase, "cp", group, "all_to_all", moved)
                    self._stream(phase, 4 * moved)
        elif self.split.cp_kind == "all_gather":
            whole = keys * group.ranks
            self._send("forward", "cp", group, "all_gather", whole)
            if not self.stack.saves_gathered_keys:
                self._send("input_gradient", "cp", group, "all_gather", whole)
            self._send("input_gradient", "cp", group, "reduce_scatter", whole)
            # The gathered parts are put in order. Their gradients start as zeros, and are put back.
            self._stream("forward", 2 * whole)
            self._stream("input_gradient", (3 if self.stack.saves_gathered_keys else 5) * whole)
        else:
            hops = min(group.ranks - 1, ceil_div(work.window or self.setup.seq_len, local_tokens))
            neighbour = group.neighbours
            self._send("forward", "cp", neighbour, "send_recv", keys, hops)
            self._send("input_gradient", "cp", neighbour, "send_recv", 2 * keys, hops)  # with their gradients
            # Each step's partial output, or query gradient, is merged into a running one.
            self._stream("forward", 3 * outputs, repeats=hops)
            self._stream("input_gradient", 3 * (queries + keys), repeats=hops)

    def _tensor_parallel(self, work: TensorExchange) -> None:
        group, size = self.groups.tp, work.bytes_per_token * self.tokens[Share.WHOLE]
        beside_gemm: Axis = "hidden_tp" if self.stack.hides_tp_in_backward else "tp"
        gathered: float = size
        if self.block.role == "layer" and self.stack.gathers_fp8_inputs:
            gathered = size * self.style.matmul_input_bytes / self.style.element_bytes
        if self.split.sequence_parallel and self.split.micro_batch_size > 1 and self.stack.reorders_sequence_shards:
            for phase in _PASSES:
                self._stream(phase, 2 * size)
        match work.kind, bool(self.split.sequence_parallel):
            case "gather", _:
                self._send("forward", "tp", group, "all_gather", size)
            case "enter", False:
                self._send("input_gradient", beside_gemm, group, "all_reduce", size)
            case "leave", False:
                self._send("forward", "tp", group, "all_reduce", size)
            case "enter", True:
                self._send("forward", "tp", group, "all_gather", gathered)
                self._send("input_gradient", beside_gemm, group, "reduce_scatter", size)
                if self.stack.saves_input_shards:
                    self._send("input_gradient", "hidden_tp", group, "all_gather", gathered)
            case "leave", True:
                self._send("forward", "tp", group, "reduce_scatter", size)
                self._send("input_gradient", "tp", group, "all_gather", gathered)

    def _expert_parallel(self, work: ExpertExchange) -> None:
        ep = self.groups.ep
        etp = self.groups.etp
        top_k = work.routes.top_k
        deduplicates = self.split.deduplicates_dispatch
        one_copy = work.bytes_per_token * self.tokens[Share.TENSOR]
        outward, homeward = _PASSES if work.kind == "dispatch" else reversed(_PASSES)
        if work.kind == "dispatch" and not deduplicates:
            self._routing_tables(work.routes)
        if self.split.dispatcher == "allgather":  # every rank gets all tokens, and sums its experts' part of each
            everyone = ep.joined(etp)
            self._send(outward, "ep", everyone, "all_gather", one_copy * everyone.ranks)
            self._send(homeward, "ep", everyone, "reduce_scatter", one_copy * everyone.ranks)
            self._stream(homeward, one_copy * everyone.ranks * (everyone.ranks > 1))  # the sums start as zeros
            return
        # DeepEP can send fp8, and nothing narrower. Megatron calls HybridEP with 16 bits only.
        sends_fp8 = self.split.dispatcher == "deepep" and self.style.quantized
        narrow = max(self.style.matmul_input_bytes, 1) / self.style.element_bytes if sends_fp8 else 1
        self._send(outward, "etp", etp, "all_gather", one_copy * top_k * etp.ranks)
        self._send(homeward, "etp", etp, "reduce_scatter", one_copy * top_k * etp.ranks)
        for phase, size in ((outward, one_copy * narrow), (homeward, one_copy)):
            if not deduplicates:
                self._send(phase, "ep", ep, "all_to_all", size * top_k)
                continue
            # A token goes once to each node that has one of its experts, and from there once to each such rank.
            between_nodes, within_node = ep.one_a_node, Group(ceil_div(ep.ranks, ep.nodes), 1)
            for group, targets in ((between_nodes, ep.nodes), (within_node, ep.ranks)):
                self._send(phase, "ep", group, "all_to_all", size * _distinct_targets(targets, work.routes))

    def _routing_tables(self, routes: Routes) -> None:
        """What NCCL's dispatchers send beside the rows. The fused ones carry it in their own kernels."""
        ep, etp, tokens = self.groups.ep, self.groups.etp, self.tokens[Share.TENSOR]
        everyone = ep.joined(etp)
        if self.split.dispatcher == "allgather":  # which experts each token chose, and its scores
            self._send("forward", "ep", everyone, "all_gather", everyone.ranks * tokens * routes.experts)
            scores = _SCORE_BYTES * everyone.ranks * tokens * routes.experts
            self._send("forward", "ep", everyone, "all_gather", scores)
            self._send("input_gradient", "ep", everyone, "reduce_scatter", scores)
            return
        if self.stack.routing != "capacity":  # each rank learns how many rows will come
            self._send("forward", "ep", everyone, "all_to_all", _COUNT_BYTES * routes.experts)
        if self.style.fused_routing:  # rows are weighed inside the experts, so their scores follow them
            scores = _SCORE_BYTES * tokens * routes.top_k
            for phase in _PASSES:
                self._send(phase, "ep", ep, "all_to_all", scores)
            self._send("forward", "etp", etp, "all_gather", scores * etp.ranks)
            self._send("input_gradient", "etp", etp, "reduce_scatter", scores * etp.ranks)


_SCORE_BYTES, _COUNT_BYTES = 4, 8
_NF4_BYTES = 1 / 2 + 1 / 64  # with a byte of scale for each block
_PASSES: tuple[Phase, Phase] = ("forward", "input_gradient")
_STREAM_KINDS: dict[bool, KernelKind] = {False: "stream", True: "routing"}


def _distinct_targets(targets: int, routes: Routes) -> float:
    """How many of `targets` equal parts of the experts a token is expected to reach."""
    reachable: float = targets
    if routes.top_groups < routes.groups:
        # A target is out of reach when none of its groups is among the token's.
        own = max(routes.groups // targets, 1)
        reachable *= 1 - comb(routes.groups - own, routes.top_groups) / comb(routes.groups, routes.top_groups)
    return reachable * (1 - (1 - 1 / reachable) ** routes.top_k)
