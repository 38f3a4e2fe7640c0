"""Megatron-LM with Transformer Engine."""

from collections.abc import Iterator

from ..architecture.model import Architecture
from ..base.arithmetic import SCALARS, N
from ..base.values import Dispatcher, FrameworkName
from ..graph.tensors import cp_splits_heads
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layers.attention import Attention
from ..layout.axes import RecomputeMode
from ..layout.placement import LayerGroups
from ..layout.rule import Rule
from ..pipeline.shape import Pipeline
from .rules import Candidate
from .stack import Features, Situation, Stack
from .transformer_engine import TransformerEngine

DEEPEP_NODE_GPUS = 8
DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # ep * etp, as it has kernels for
_CUDNN_HEAD_DIMS = {"ampere": 128, "ada": 128, "hopper": 256, "blackwell": 128}  # the widest that it can train


class Megatron(TransformerEngine):
    """With the limits of megatron-core 0.21, Transformer Engine 2.17 and DeepEP."""

    name: FrameworkName = "megatron"
    zero_stages = (0, 1)
    schedules = ("1f1b", "interleaved")
    attention_years = (2023, 2024)
    default_loss_kernel = "native"
    unfused_loss = "vocabulary_parallel"

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        model = job.model
        attention, sixteen_bits = model.attention, job.train.precision != "fp32"
        if not (sixteen_bits and (_cudnn_runs(model, gpu) or (_flash_runs(attention, gpu) and not attention.sinks))):
            job = job.model_copy(update={"software": job.software.model_copy(update={"attention": "unfused"})})
        stack = super().stack(job, gpu)
        style = stack.style._replace(ring_has_windows=False)
        if gpu.generation in _CUDNN_HEAD_DIMS and style.attention_kernel == "vendor":
            # Transformer Engine prefers cuDNN from Hopper on, and FlashAttention before. Only cuDNN has sinks.
            wanted = gpu.generation in ("hopper", "blackwell") or attention.sinks
            style = style if wanted and _cudnn_runs(model, gpu) else style._replace(attention_kernel="flash2")
        # One projection that has no user buffer turns tp overlap off for the whole model.
        tp_overlap = stack.tp_overlap and not attention.latent
        return stack._replace(style=style, tp_overlap=tp_overlap, ep_overlap=stack.ep_overlap and sixteen_bits)

    def features(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation) -> Features:
        asked, groups = super().features(stack, model, gpu, situation), situation.groups
        # A graph cannot replay the dropout of recomputed attention, or route to a single expert.
        replays_dropout = model.attention.dropout and not stack.style.fused_attention
        capturable = model.experts is not None and model.experts.count > 1 and not replays_dropout
        graphs = capturable and not (situation.recomputes_layers or situation.shards_gradients)
        features = asked._replace(
            ep_overlap=asked.ep_overlap and groups.ep.ranks > 1,
            dispatcher=_dispatcher(stack, gpu, groups) if asked.dispatcher != "alltoall" else "alltoall",
            cuda_graphs=asked.cuda_graphs if graphs else "none",
        )
        if groups.cp.ranks == 1:
            return features
        if model.attention.sinks:
            return features._replace(full_cp_kind="all_to_all", window_cp_kind="all_to_all")
        splits = cp_splits_heads(SCALARS, model.attention.key_heads, groups.tp.ranks, groups.cp.ranks)
        return features._replace(window_cp_kind="all_to_all" if splits else "all_gather")

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        model = pipeline.model
        cannot_replay = model.attention.dropout or model.residual_dropout or pipeline.mtp_layers > 1
        if cannot_replay and (fully_recomputed or any(pipeline.recompute_layers)):
            return False
        return pipeline.pp == 1 or pipeline.vpp > 1

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        yield from super().own_rules(candidate)
        math, model, pipeline = candidate.math, candidate.model, candidate.pipeline
        mesh, micro = candidate.axes.mesh, candidate.axes.micro
        if not candidate.stack.style.fused_attention:
            needs = "Transformer Engine has no context parallelism for unfused attention, which fp32 runs too"
            yield Rule("cp_needs_fused_attention", mesh.cp == 1, needs, ("cp",))
        elif model.attention.sinks:
            holds = math.any_of(mesh.cp == 1, cp_splits_heads(math, model.attention.key_heads, mesh.tp, mesh.cp))
            needs = "with attention sinks, each tp rank's KV heads must be even in number and a multiple of cp"
            yield Rule("sinks_need_cp_by_heads", holds, needs, ("tp", "cp"))
        if model.experts:
            yield Rule(
                "moe_needs_sequence_parallel",
                math.any_of(mesh.tp == 1, micro.sequence_parallel == 1),
                "MoE with tp > 1 needs sequence parallelism",
                ("tp",),
            )
            if model.experts.bias:
                yield Rule("expert_biases_need_etp_1", mesh.etp == 1, "experts with biases need etp = 1", ("etp",))
        if any(pipeline.recompute_layers):
            yield Rule(
                "one_recompute_setting",
                math.all_of(micro.recompute != RecomputeMode.selective, _recomputes_alike(pipeline)),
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


def _dispatcher(stack: Stack, gpu: Gpu, groups: LayerGroups) -> Dispatcher:
    """DeepEP combines only bf16, over a scale-up link. Its kernels between nodes need Hopper, and nodes of eight."""
    ranks = groups.ep.ranks * groups.etp.ranks
    if groups.ep.ranks == 1 or stack.style.unquantized != "bf16" or gpu.scaleup_topology == "pcie":
        return "alltoall"
    before_hopper = gpu.generation in ("ampere", "ada")
    if gpu.gpus_per_node > DEEPEP_NODE_GPUS and not before_hopper:
        return "hybridep"
    if ranks <= DEEPEP_NODE_GPUS:
        reaches = groups.ep.nodes == 1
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
