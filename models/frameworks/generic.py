"""An in-house stack: Megatron's costs, with every schedule and ZeRO stage."""

from typing import get_args

from ..base.values import ScheduleName
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..pipeline.shape import Pipeline
from .stack import Stack
from .transformer_engine import TransformerEngine

NARROW_VALUES_YEAR = 2024  # cuDNN ran values narrower than keys, which FlashAttention 2 has to pad


class Generic(TransformerEngine):
    name = "generic"
    zero_stages = (0, 1, 2, 3)
    schedules = get_args(ScheduleName)
    attention_years = (2023, 2025)
    default_loss_kernel = "te"
    unfused_loss = "gathered"  # without a loss kernel of its own, such a stack calls PyTorch's

    def stack(self, job: Job, gpu: Gpu) -> Stack:
        """Blockwise fp8 is DeepSeek-V3's recipe, which also keeps the inputs of the experts' SwiGLU in fp8."""
        stack = super().stack(job, gpu)
        blockwise = stack.style.precision == "fp8" and stack.style.fp8_recipe == "blockwise"
        style, attention = stack.style._replace(saves_fp8_activation_inputs=blockwise), job.model.attention
        if attention.value_dim < attention.head_dim and job.software.year >= NARROW_VALUES_YEAR:
            style = style._replace(attention_kernel="vendor")
        return stack._replace(style=style)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        return True
