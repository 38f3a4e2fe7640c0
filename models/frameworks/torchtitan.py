"""torchtitan: plain PyTorch modules under FSDP2, optionally compiled."""

from collections.abc import Iterator

from ..base.arithmetic import Arithmetic, N, Value
from ..base.values import FrameworkName
from ..graph.policy import ALL_MODULES, Policy
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from .fsdp import Fsdp
from .rules import Candidate
from .stack import Stack
from .torchtitan_rules import torchtitan_rules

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

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        stack, software = super().stack(job, gpu), job.software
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

    def round_size(self, math: Arithmetic[N], micro_batches: Value[N], pp: int) -> Value[N]:
        return math.maximum(micro_batches // math.maximum(micro_batches // pp, 1), pp)

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        return torchtitan_rules(candidate)
