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
from .rules import Candidate
from .stack import Features, Situation, Stack
from .torchtitan_rules import torchtitan_rules

FUSED_NORM_YEAR = 2025  # torch.nn.RMSNorm became one kernel
REMAT_YEAR = 2026  # release 0.4: `activation_remat` replaced per-op checkpointing, and MXFP8 replaced Float8
PER_OP_CHECKPOINTING = Policy(ALL_MODULES, spared=ALL_MODULES, spares_every_nth_matmul=2)
REMAT = Policy(ALL_MODULES, spared=ALL_MODULES - {"experts_up"})


class Torchtitan(Fsdp):
    name: FrameworkName = "torchtitan"
    schedules = ("1f1b", "interleaved", "gpipe", "zbv", "dualpipev")
    pads_shards = "dense"  # experts move to their second dimension when the first is too short
    attention_years = (2023, 2026)

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        stack, software = super().stack(job, gpu), job.software
        compiles_loss = software.compiled and software.year >= FUSED_NORM_YEAR
        style = stack.style._replace(
            fused_norm=software.compiled or software.year >= FUSED_NORM_YEAR,
            fused_routing=software.compiled,
            loss="chunked" if software.fused_loss else "fused" if compiles_loss else "plain",
        )
        return stack._replace(style=style, selective=REMAT if software.year >= REMAT_YEAR else PER_OP_CHECKPOINTING)

    def features(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation) -> Features:
        features = super().features(stack, model, gpu, situation)
        if not stack.current_release:
            return features
        return features._replace(full_cp_kind="all_gather", window_cp_kind="all_gather")  # 0.4 has no ring

    def round_size(self, math: Arithmetic[N], micro_batches: Value[N], pp: int) -> Value[N]:
        return math.maximum(micro_batches // math.maximum(micro_batches // pp, 1), pp)

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        return torchtitan_rules(candidate)
