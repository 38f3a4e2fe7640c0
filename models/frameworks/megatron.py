"""Megatron-LM with Transformer Engine."""

from collections.abc import Iterator

from ..architecture.model import Architecture, Attention
from ..base.arithmetic import SCALARS
from ..base.values import FrameworkName, Precision
from ..graph.ops import BlockGraph, Loss, Module, Style, cp_splits_heads
from ..graph.retention import Retention, replay_modules
from ..hardware.gpu import Gpu
from ..jobs.job import Software
from ..pipeline.shape import Pipeline
from .base import Framework, Practice
from .features import Dispatcher, Features, Situation, Stack
from .rules import Candidate, Rule, kv_heads_share_evenly, rounds_are_whole, sequence_splits_for_ring
from .state import Holding, State

OVERLAP_YEAR = 2024  # overlapped collectives and the fused loss became usual
FUSED_MOE_YEAR = 2025  # fused permutation, and dispatch through DeepEP
GRAPHED_MOE_YEAR = 2026
DEEPEP_NODE_GPUS = 8
DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # ep * etp, as it has kernels for
_CUDNN_HEAD_DIMS = {"ampere": 128, "ada": 128, "hopper": 256, "blackwell": 128}  # the widest that it can train


class MegatronCosts(Framework):
    """What Megatron shares with the stacks that are built like it."""

    default_zero = 1
    vocabulary_multiple = 128
    scatters_sends = True
    staggers_steps = True
    optimizer_traffic_bytes = 46  # the gradient's norm and clipping, Adam, and the copy back to 16 bits

    def practice(self, year: int) -> Practice:
        tuned = year >= OVERLAP_YEAR
        return Practice(tp_overlap=tuned, dp_overlap=tuned, ep_overlap=False, fused_loss=tuned)

    def style(self, software: Software, precision: Precision) -> Style:
        fused: Loss = "compiled" if software.loss_kernel == "native" else "fused"
        return Style(
            precision,
            fused_elementwise=True,
            fused_norm=True,
            fused_projections=True,
            fused_attention=software.attention == "flash",
            loss=fused if software.fused_loss else "plain",
            fused_routing=True,
            attention_kernel=self.attention_kernel(software.year),
            accumulates_in_gemm=True,
            deduplicates_dispatch=software.year >= FUSED_MOE_YEAR or bool(software.ep_overlap),
            graphs_moe=software.year >= GRAPHED_MOE_YEAR,
        )

    def state(self, zero: int, precision: Precision, pipelined: bool) -> State:
        """Stages 2 and 3 stand for Megatron's FSDP modes, as an approximation."""
        weight_bytes = 4 if precision == "fp32" else 2
        # fp32 weights are their own master copy. fp16 gradients get an fp32 copy beside the optimizer's state.
        master = Holding(0 if precision == "fp32" else 4).sharded_if(zero >= 1)
        gradients = Holding(4)
        if precision == "fp16":
            gradients = Holding(2, 4) if zero >= 1 else Holding(6)
        # fp8 keeps a copy in each orientation. The distributed optimizer gathers those, and needs no 16-bit weights.
        fp8_copies = 2 if precision == "fp8" and zero == 0 else 0
        return State(
            Holding(weight_bytes + fp8_copies).sharded_if(zero >= 3),
            gradients.sharded_if(zero >= 2),
            master,
            Holding(8).sharded_if(zero >= 1),
            reduce_bytes=2 if precision == "fp16" else 4,
            gathers_per_micro_batch=2 if zero >= 3 else 0,
            reduces_per_micro_batch=zero >= 2,
        )

    def selective_modules(self, model: Architecture, software: Software) -> list[Module]:
        """Core attention by default. MLA and MoE recipes name what is cheap to redo instead, unless scores are kept."""
        modules: list[Module] = ["latent_up"] if model.attention.latent else []
        if model.experts:
            modules += ["norm", "expert_activation"]
        if not modules or software.attention == "unfused":
            modules.append("core_attention")
        return modules

    def selective(self, graph: BlockGraph, model: Architecture, software: Software) -> Retention:
        return replay_modules(graph, self.selective_modules(model, software))

    def model_rules(self, candidate: Candidate) -> Iterator[Rule]:
        yield kv_heads_share_evenly(candidate)
        yield sequence_splits_for_ring(candidate)
        if candidate.pipeline.schedule_name == "interleaved":
            yield rounds_are_whole(candidate)


class Megatron(MegatronCosts):
    """With the limits of megatron-core 0.21, Transformer Engine 2.17 and DeepEP."""

    name: FrameworkName = "megatron"
    zero_stages = (0, 1)
    schedules = ("1f1b", "interleaved")
    attention_years = (2023, 2024)

    def settled(self, software: Software, model: Architecture, gpu: Gpu, precision: Precision) -> Software:
        attention, sixteen_bits = model.attention, precision != "fp32"
        has_kernel = _cudnn_runs(model, gpu) or (_flash_runs(attention, gpu) and not attention.sinks)
        changes = {
            "attention": software.attention if sixteen_bits and has_kernel else "unfused",
            "ep_overlap": software.ep_overlap and sixteen_bits,
            # One projection that has no user buffer turns the overlap off for the whole model.
            "tp_overlap": software.tp_overlap and not attention.latent,
            "loss_kernel": software.loss_kernel or "native",
        }
        return software.model_copy(update=changes)

    def style(self, software: Software, precision: Precision) -> Style:
        return super().style(software, precision)._replace(ring_has_windows=False)

    def style_on(self, style: Style, model: Architecture, gpu: Gpu) -> Style:
        """Transformer Engine prefers cuDNN from Hopper on, and FlashAttention before. Only cuDNN has sinks."""
        style = super().style_on(style, model, gpu)
        if gpu.generation not in _CUDNN_HEAD_DIMS or style.attention_kernel != "vendor":
            return style
        wanted = gpu.generation in ("hopper", "blackwell") or model.attention.sinks
        return style if wanted and _cudnn_runs(model, gpu) else style._replace(attention_kernel="flash2")

    def features(self, stack: Stack, situation: Situation) -> Features:
        model, asked = stack.model, super().features(stack, situation)
        # A graph cannot replay the dropout of recomputed attention, or route to a single expert.
        replays_dropout = model.attention.dropout and not stack.style.fused_attention
        capturable = model.experts is not None and model.experts.count > 1 and not replays_dropout
        graphs = asked.cuda_graphs and capturable and not (situation.recomputes_layers or situation.shards_gradients)
        features = asked._replace(
            ep_overlap=asked.ep_overlap and situation.ep.ranks > 1,
            dispatcher=_dispatcher(stack, situation) if asked.dispatcher != "alltoall" else "alltoall",
            cuda_graphs=graphs,
        )
        if situation.cp.ranks == 1:
            return features
        if model.attention.sinks:
            return features._replace(full_cp_kind="all_to_all", window_cp_kind="all_to_all")
        splits = cp_splits_heads(SCALARS, model, situation.tp.ranks, situation.cp.ranks)
        return features._replace(window_cp_kind="all_to_all" if splits else "all_gather")

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        model = pipeline.model
        cannot_replay = model.attention.dropout or model.residual_dropout or pipeline.mtp_layers > 1
        if cannot_replay and (fully_recomputed or any(pipeline.recompute_layers)):
            return False
        return pipeline.pp == 1 or pipeline.vpp > 1

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        yield from self.model_rules(candidate)
        math, model, axes, pipeline = candidate.math, candidate.model, candidate.axes, candidate.pipeline
        if candidate.software.attention == "unfused":
            needs = "Transformer Engine has no context parallelism for unfused attention, which fp32 runs too"
            yield Rule("cp_needs_fused_attention", axes.cp == 1, needs, ("cp",))
        elif model.attention.sinks:
            holds = math.any_of(axes.cp == 1, cp_splits_heads(math, model, axes.tp, axes.cp))
            needs = "with attention sinks, each tp rank's KV heads must be even in number and a multiple of cp"
            yield Rule("sinks_need_cp_by_heads", holds, needs, ("tp", "cp"))
        if model.experts:
            yield Rule(
                "moe_needs_sequence_parallel",
                math.any_of(axes.tp == 1, axes.sequence_parallel == 1),
                "MoE with tp > 1 needs sequence parallelism",
                ("tp",),
            )
            if model.experts.bias:
                yield Rule("expert_biases_need_etp_1", axes.etp == 1, "experts with biases need etp = 1", ("etp",))
        if any(pipeline.recompute_layers):
            yield Rule(
                "one_recompute_setting",
                math.all_of(axes.recompute != 1, _recomputes_alike(pipeline)),
                "recompute_layers must be the same number of layers in every chunk, and without selective recompute",
            )


def _cudnn_runs(model: Architecture, gpu: Gpu) -> bool:
    attention = model.attention
    if attention.dropout and any(layer.window for layer in model.layers):
        return False
    if gpu.generation == "blackwell" and (attention.head_dim, attention.value_dim) == (192, 128):
        return True
    return _heads_fit(attention, _CUDNN_HEAD_DIMS.get(gpu.generation, 256))


def _flash_runs(attention: Attention, gpu: Gpu) -> bool:
    return _heads_fit(attention, 192 if gpu.generation == "ada" else 256)


def _heads_fit(attention: Attention, widest: int) -> bool:
    return all(width <= widest and width % 8 == 0 for width in (attention.head_dim, attention.value_dim))


def _dispatcher(stack: Stack, situation: Situation) -> Dispatcher:
    """DeepEP combines only bf16, over a scale-up link. Its kernels between nodes need Hopper, and nodes of eight."""
    gpu, ranks = stack.gpu, situation.ep.ranks * situation.etp.ranks
    if situation.ep.ranks == 1 or stack.style.unquantized != "bf16" or gpu.scaleup_topology == "pcie":
        return "alltoall"
    before_hopper = gpu.generation in ("ampere", "ada")
    if gpu.gpus_per_node > DEEPEP_NODE_GPUS and not before_hopper:
        return "hybridep"
    if ranks <= DEEPEP_NODE_GPUS:
        reaches = situation.ep.nodes == 1
    else:
        reaches = gpu.gpus_per_node == DEEPEP_NODE_GPUS and not before_hopper
    return "deepep" if reaches and ranks in DEEPEP_RANKS else "alltoall"


def _recomputes_alike(pipeline: Pipeline) -> bool:
    """Megatron takes one count, and recomputes that many layers at the start of each chunk."""
    stages = [
        [pipeline.stage_layers[pipeline.chunk_of_slot[slot]] for slot in pipeline.slots_of(stage)]
        for stage in range(pipeline.pp)
    ]
    return any(
        tuple(sum(min(count, layers) for layers in chunks) for chunks in stages) == pipeline.recompute_layers
        for count in range(1, max(pipeline.stage_layers) + 1)
    )
