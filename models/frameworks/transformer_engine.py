"""Transformer Engine's kernels around a distributed optimizer: Megatron, and the stacks that are built like it."""

from collections.abc import Iterator

from ..architecture.model import Architecture
from ..base.arithmetic import N
from ..base.values import LossKernel
from ..graph.policy import policy_of
from ..graph.style import Loss, Style
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from ..layout.savings import RecomputedModule
from .distributed_optimizer import DistributedOptimizer
from .rules import Candidate
from .stack import Stack

OVERLAP_YEAR = 2024  # overlapped collectives and the fused loss became usual
FUSED_MOE_YEAR = 2025  # fused permutation, and dispatch through DeepEP
CURRENT_SCALING_YEAR = 2025  # until then, delayed scaling was the only fp8 recipe
GRAPHED_MOE_YEAR = 2026


class TransformerEngine(DistributedOptimizer):
    default_zero = 1
    vocabulary_multiple = 128
    scatters_sends = True
    staggers_steps = True
    default_loss_kernel: LossKernel
    unfused_loss: Loss

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        stack, software, model = super().preset(job, gpu), job.software, job.model

        def once_usual(setting: bool | None) -> bool:
            return software.year >= OVERLAP_YEAR if setting is None else setting

        graphed = software.year >= GRAPHED_MOE_YEAR or gpu.generation == "blackwell"  # whose recipes began with graphs
        fused_loss: Loss = "compiled" if (software.loss_kernel or self.default_loss_kernel) == "native" else "fused"
        return stack._replace(
            style=stack.style._replace(
                remembers_scales=software.year < CURRENT_SCALING_YEAR and not software.fp8_recipe,
                reads_fp8_either_way=gpu.reads_fp8_either_way,
                fused_elementwise=True,
                fused_norm=True,
                norms_in_linears=stack.current_release,
                fused_projections=True,
                fused_routing=True,
                loss=fused_loss if once_usual(software.fused_loss) else self.unfused_loss,
            ),
            selective=policy_of(usual_recompute(model, stack.style)),
            tp_overlap=once_usual(software.tp_overlap),
            dp_overlap=once_usual(software.dp_overlap),
            dispatcher=software.dispatcher
            or ("deepep" if software.year >= FUSED_MOE_YEAR or software.ep_overlap else "alltoall"),
            cuda_graphs=software.cuda_graphs or ("partial" if graphed else "none"),
            heavy_launches=True,
            launches_each_expert=True,
            accumulates_in_gemm=True,
            caches_head_gradient=True,
            hides_tp_in_backward=True,
            saves_input_shards=True,
            gathers_fp8_inputs=True,
        )

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        math, mesh, pipeline = candidate.math, candidate.axes.mesh, candidate.pipeline
        kv_heads, seq_len = candidate.model.attention.num_kv_heads, candidate.train.seq_len
        holds = math.any_of(math.divides(mesh.tp, kv_heads), math.divides(kv_heads, mesh.tp))
        yield Rule("kv_heads_share_evenly", holds, f"tp must divide the {kv_heads} KV heads, or be a multiple", ("tp",))
        holds = math.any_of(mesh.cp == 1, math.divides(2 * mesh.cp, seq_len))
        yield Rule("sequence_splits_for_ring", holds, f"2 * cp must divide the {seq_len} tokens of a sequence", ("cp",))
        if pipeline.schedule_name == "interleaved":
            holds = math.divides(pipeline.pp, candidate.micro_batches)
            needs = "interleaving needs a multiple of pp micro-batches"
            yield Rule("rounds_are_whole", holds, needs, ("micro_batch_size",))


def scales_with_delay(style: Style) -> bool:
    return style.precision == "fp8" and style.fp8_recipe == "delayed"


def usual_recompute(model: Architecture, style: Style) -> tuple[RecomputedModule, ...]:
    """Core attention by default. MLA and MoE recipes name what is cheap to redo instead, unless scores are kept."""
    attention = model.attention
    modules: tuple[RecomputedModule, ...] = ("mla_up_proj",) if attention.latent or attention.compressed else ()
    if model.experts and not scales_with_delay(style):  # a replay would move the scales that it has recorded
        modules += ("layernorm", "moe_act")
    return modules if modules and (style.fused_attention or attention.compressed) else ("core_attn", *modules)
