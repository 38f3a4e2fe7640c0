"""torchtitan: plain PyTorch modules under FSDP2, optionally compiled."""

from collections.abc import Iterator

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, N, Value
from ..base.values import FrameworkName
from ..graph.policy import ALL_MODULES, Policy
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from .fsdp import Fsdp
from .menu import AS_IS, OFFLOAD_YEAR, Menu, Option, cp_kinds, either_loss, offloads, splits_experts
from .rules import Candidate
from .stack import Features, Situation, Stack
from .torchtitan_rules import torchtitan_rules
from .torchtitan_settings import has_cuda_graphs

COMPILED_LOSS_YEAR = 2025
FUSED_NORM_YEAR = 2026  # torch.nn.RMSNorm is one kernel from PyTorch 2.9, of October 2025
REMAT_YEAR = 2026  # release 0.4: `activation_remat` replaced per-op checkpointing, and MXFP8 replaced Float8
PER_OP_CHECKPOINTING = Policy(ALL_MODULES, spares="per_op")
REMAT = Policy(ALL_MODULES, spares="regions")


class Torchtitan(Fsdp):
    name: FrameworkName = "torchtitan"
    schedules = ("1f1b", "interleaved", "gpipe", "zbv", "dualpipev")
    pads_shards = "dense"  # experts move to their second dimension when the first is too short
    attention_years = (2023, 2026)

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        stack, software = super().preset(job, gpu), job.software
        remat = software.year >= REMAT_YEAR
        # Its recipes for DeepSeek's architecture compile the loss, and nothing else. An export for 0.4 turns that off.
        by_recipe = job.model.attention.latent is not None and software.fused_loss is None and not remat
        compiles_loss = (software.compiled or by_recipe) and software.year >= COMPILED_LOSS_YEAR
        fused_dispatch = stack.dispatcher in ("deepep", "hybridep")  # which torchtitan took up after PyTorch 2.9
        style = stack.style._replace(
            fused_norm=software.compiled or software.year >= FUSED_NORM_YEAR or fused_dispatch,
            fused_projections=remat,
            splits_mtp_projection=False,
            parallel_loss_in_steps=not remat,
            fused_routing=fused_dispatch,
            weighs_rows_in_fp32=True,  # compilation does not reach the dispatcher, whose shapes vary
            saves_fp32_rows=not remat,
            loss="chunked" if software.fused_loss else "fused" if compiles_loss else "plain",
        )
        if not remat:
            return stack._replace(
                style=style, selective=PER_OP_CHECKPOINTING, may_deal_heads=False, reorders_sequence_shards=True
            )
        return stack._replace(
            style=style if software.fp8_recipe else style._replace(fp8_recipe="mxfp8"),
            selective=REMAT,
            cp_kind=stack.cp_kind or "all_gather",  # 0.4 has no ring
            saves_gathered_keys=True,
            recomputes_mtp=False,  # they are not among the `layers` that remat wraps
        )

    def menu(self, job: Job, stack: Stack, gpu: Gpu) -> Menu:
        """Before release 0.4, async tp needed a compiled model."""
        year, current = job.software.year, stack.current_release
        has_async_tp = not (stack.lora or stack.style.quantized) if current else stack.compiled and not stack.lora
        per_layout = ("tp_overlap",) * has_async_tp + ("cuda_graphs",) * has_cuda_graphs(stack, gpu)
        rivals = [cp_kinds(("all_gather", "all_to_all"))] * current + [either_loss()] * (year >= COMPILED_LOSS_YEAR)
        if job.model.experts and current:
            # HybridEP is the slower, and has a buffer. Only it pads quantized rows, or can be captured.
            names = ["deepep", *["hybridep"] * (stack.style.quantized or stack.routing == "capacity")]
            rivals.append([AS_IS, *(Option({"dispatcher": name}, splits_experts) for name in names)])
        ladders = [offloads({"optimizer": 1.0, "weights": 1.0})] * (year >= OFFLOAD_YEAR)
        return Menu(per_layout, tuple(rivals), tuple(ladders))

    def quickest(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation, has: Features) -> Features:
        if "tp_overlap" in stack.per_layout:
            has = has._replace(
                tp_overlap=self.features(stack._replace(tp_overlap=True), model, gpu, situation).tp_overlap
            )
        if "cuda_graphs" in stack.per_layout:
            sized = situation.groups.ep.ranks == 1 or (stack.dispatcher, stack.routing) == ("hybridep", "capacity")
            has = has._replace(cuda_graphs="full" if sized and not stack.offload.weights else "none")
        return has

    def round_size(self, math: Arithmetic[N], micro_batches: Value[N], pp: int) -> Value[N]:
        return math.maximum(micro_batches // math.maximum(micro_batches // pp, 1), pp)

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        return torchtitan_rules(candidate)
