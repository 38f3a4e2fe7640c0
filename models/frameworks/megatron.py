"""Megatron-LM with Transformer Engine."""

from collections.abc import Iterator

from ..architecture.model import Architecture
from ..base.arithmetic import SCALARS, N
from ..base.values import CpKind, CudaGraphs, Dispatcher, FrameworkName
from ..graph.style import Style
from ..graph.tensors import cp_splits_heads
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layers.attention import Attention
from ..layout.axes import RecomputeMode
from ..layout.placement import LayerGroups
from ..layout.rule import Rule
from ..pipeline.shape import Pipeline
from .habits import MEGATRON_HABITS
from .megatron_layers import is_sparse, layer_rules, needs_hybrid_model
from .megatron_menu import GRAPHS_YEAR, MODULES_YEAR, dispatchers, ladders, quickest_graphs
from .megatron_rules import ep_overlap_rules, setting_rules
from .megatron_settings import DEEPEP_NODE_GPUS, FLEX_DISPATCHERS, dispatcher_runs, graphed_modules, offloaded_layers
from .menu import AS_IS, Menu, Option, cp_kinds, splits_context
from .rules import Candidate
from .stack import Features, Situation, Stack
from .transformer_engine import TransformerEngine

_CUDNN_HEAD_DIMS = {"ampere": 128, "ada": 128, "hopper": 256, "blackwell": 128}  # the widest that it can train


class Megatron(TransformerEngine):
    """With the limits of megatron-core 0.21, Transformer Engine 2.17 and DeepEP."""

    name: FrameworkName = "megatron"
    habits = MEGATRON_HABITS
    reorders_ranks = "if_experts_match"
    zero_stages = (0, 1)
    schedules = ("1f1b", "interleaved")
    attention_years = (2023, 2024)
    default_loss_kernel = "native"
    unfused_loss = "vocabulary_parallel"

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        model = job.model
        attention, sixteen_bits = model.attention, job.train.precision != "fp32"
        fusable = _cudnn_runs(model, gpu) or (_flash_runs(attention, gpu) and not attention.sinks)
        if not (sixteen_bits and (fusable or is_sparse(attention))):
            job = job.model_copy(update={"software": job.software.model_copy(update={"attention": "unfused"})})
        stack = super().preset(job, gpu)
        style = stack.style._replace(ring_has_windows=False, fused_scan=True)  # it builds no scan without the kernels
        if gpu.generation in _CUDNN_HEAD_DIMS and style.attention_kernel == "vendor" and not is_sparse(attention):
            # Transformer Engine prefers cuDNN from Hopper on, and FlashAttention before. Only cuDNN has sinks.
            wanted = gpu.generation in ("hopper", "blackwell") or attention.sinks
            style = style if wanted and _cudnn_runs(model, gpu) else style._replace(attention_kernel="flash2")
        if stack.cuda_graphs == "full" and "dispatcher" not in stack.stated:  # one whose shapes can be fixed
            stack = stack._replace(dispatcher="alltoall" if stack.routing == "capacity" else "hybridep")
        packed = (stack.mean_document_len or job.train.seq_len) < job.train.seq_len
        return stack._replace(
            style=style,
            tp_overlap=stack.tp_overlap and _has_user_buffers(model, style),
            ep_overlap=stack.ep_overlap and sixteen_bits and not needs_hybrid_model(model),
            cp_kind=stack.cp_kind or ("all_gather" if is_sparse(attention) else None),
            mean_document_len=stack.mean_document_len if packed else None,
        )

    def features(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation) -> Features:
        asked, groups = super().features(stack, model, gpu, situation), situation.groups
        features = asked._replace(
            ep_overlap=asked.ep_overlap and groups.ep.ranks > 1,
            dispatcher=_dispatcher(asked.dispatcher, stack, gpu, groups),
            cuda_graphs=_cuda_graphs(asked.cuda_graphs, stack, model, situation),
        )
        if groups.cp.ranks == 1:
            return features._replace(full_cp_kind="ring", window_cp_kind="ring")
        if stack.cp_kind:
            return features
        if model.attention.sinks:
            return features._replace(full_cp_kind="all_to_all", window_cp_kind="all_to_all")
        splits = cp_splits_heads(SCALARS, model.attention.key_heads, groups.tp.ranks, groups.cp.ranks)
        return features._replace(window_cp_kind="all_to_all" if splits else "all_gather")

    def menu(self, job: Job, stack: Stack, gpu: Gpu) -> Menu:
        """The tp and dp overlaps are on already wherever the release has them."""
        model, year = job.model, job.software.year
        per_layout = ("cuda_graphs",) * (year >= GRAPHS_YEAR)
        rivals, leaner = [_cp_kinds(stack, model)], list(ladders(stack, model, year, forks=False))
        if model.experts and stack.cuda_graphs != "full":  # which leaves one dispatcher
            per_layout += ("dispatcher",) * (year >= MODULES_YEAR)
            rivals.append(dispatchers(stack, model, year))
        if stack.lora and stack.style.fused_loss:  # only Megatron-Bridge has adapters, and it also launches this loss
            rivals.append([Option({"loss_kernel": "te"})])
        elif (
            stack.style.loss == "compiled" and "loss_kernel" not in stack.stated
        ):  # it holds one more copy of the logits
            leaner.append([AS_IS, Option({"fused_loss": False})])
        return Menu(per_layout, tuple(rivals), tuple(leaner))

    def quickest(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation, has: Features) -> Features:
        if "dispatcher" in stack.per_layout:  # HybridEP has a buffer, and so is a variant of its own
            ranks = situation.groups.ep.ranks * situation.groups.etp.ranks
            runs = situation.groups.ep.ranks > 1 and dispatcher_runs(SCALARS, "deepep", stack, gpu, ranks)
            has = has._replace(dispatcher="deepep" if runs else "alltoall")
        if "cuda_graphs" in stack.per_layout:
            has = has._replace(cuda_graphs=quickest_graphs(stack, model, gpu, situation, has))
        return has

    def may_use_hybridep(self, stack: Stack, gpu: Gpu) -> bool:
        """In a rack, the preset takes it unasked."""
        by_preset = "dispatcher" not in stack.stated | stack.per_layout and stack.cuda_graphs != "full"
        in_rack = gpu.gpus_per_node > DEEPEP_NODE_GPUS and dispatcher_runs(SCALARS, "hybridep", stack, gpu, 2)
        return stack.dispatcher == "hybridep" or bool(by_preset and in_rack and stack.dispatcher in FLEX_DISPATCHERS)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        model = pipeline.model
        cannot_replay = model.attention.dropout or model.residual_dropout or pipeline.mtp_layers > 1
        if cannot_replay and (fully_recomputed or any(pipeline.recompute_layers)):
            return False
        return pipeline.pp == 1 or pipeline.vpp > 1

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        yield from super().own_rules(candidate)
        yield from setting_rules(candidate)
        yield from layer_rules(candidate)
        math, model, pipeline = candidate.math, candidate.model, candidate.pipeline
        mesh, micro = candidate.axes.mesh, candidate.axes.micro
        engine_attends = not all(map(is_sparse, model.attentions))
        if engine_attends and not candidate.stack.style.fused_attention:
            needs = "Transformer Engine has no context parallelism for unfused attention, which fp32 runs too"
            yield Rule("cp_needs_fused_attention", mesh.cp == 1, needs, ("cp",))
        elif engine_attends and model.attention.sinks:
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
            if candidate.stack.ep_overlap:
                full, other = (int(self.overlaps_experts(pipeline, whole)) for whole in (True, False))
                paired = math.where(micro.recompute == RecomputeMode.full, full, other)
                yield from ep_overlap_rules(candidate, math.all_of(mesh.ep > 1, paired))
        if any(pipeline.recompute_layers):
            yield Rule(
                "one_recompute_setting",
                math.all_of(micro.recompute != RecomputeMode.selective, _recomputes_alike(pipeline)),
                "recompute_layers must be the same number of layers in every chunk, and without selective recompute",
            )


def _cp_kinds(stack: Stack, model: Architecture) -> list[Option]:
    """With windows, the preset mixes kinds by layer, which no stated one does."""
    if (
        is_sparse(model.attention)
        or model.attention.sinks
        or not (stack.may_deal_heads and stack.style.fused_attention)
    ):
        return [AS_IS]
    others: tuple[CpKind, ...] = ("all_to_all",) if stack.mean_document_len else ("all_to_all", "all_gather")
    if any(layer.window for layer in model.layers):
        return [AS_IS, *(Option({"cp_kind": kind}, splits_context) for kind in others)]
    return cp_kinds(("ring", *others))


def _has_user_buffers(model: Architecture, style: Style) -> bool:
    """One projection without one turns tp overlap off for the whole model. They hold no fp4 or blockwise scales."""
    if model.attention.latent or model.attention.compressed or (model.mtp_layers and needs_hybrid_model(model)):
        return False
    return style.precision != "fp4" and (style.precision, style.fp8_recipe) != ("fp8", "blockwise")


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


def _dispatcher(asked: Dispatcher, stack: Stack, gpu: Gpu, groups: LayerGroups) -> Dispatcher:
    """A stated one stands, unless there is nothing to exchange. The preset takes the best that runs."""
    ranks = groups.ep.ranks * groups.etp.ranks
    if asked not in FLEX_DISPATCHERS:
        return asked
    if "dispatcher" in stack.stated or stack.cuda_graphs == "full":
        return asked if ranks > 1 else "alltoall"
    choices = FLEX_DISPATCHERS[::-1] if gpu.gpus_per_node > DEEPEP_NODE_GPUS else FLEX_DISPATCHERS[:1]
    running = (name for name in choices if dispatcher_runs(SCALARS, name, stack, gpu, ranks))
    return next(running, "alltoall") if groups.ep.ranks > 1 else "alltoall"


def _cuda_graphs(asked: CudaGraphs, stack: Stack, model: Architecture, situation: Situation) -> CudaGraphs:
    """Stated ones stand. The preset's are had only where all of their modules can be captured."""
    if "cuda_graphs" in stack.stated or asked == "none":
        return asked
    if situation.recomputes_layers or situation.shards_gradients or offloaded_layers(stack, model):
        return "none"
    if model.hyper_connections and stack.offload.activations:
        return "none"
    selective = situation.micro.recompute == RecomputeMode.selective
    return asked if all(graphed_modules(stack, model, selective).values()) else "none"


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
