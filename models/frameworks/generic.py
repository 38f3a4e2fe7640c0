"""An in-house stack: Megatron's costs, with every schedule and ZeRO stage."""

from typing import get_args

from ..base.values import ScheduleName
from ..pipeline.shape import Pipeline
from .transformer_engine import TransformerEngine


class Generic(TransformerEngine):
    name = "generic"
    zero_stages = (0, 1, 2, 3)
    schedules = get_args(ScheduleName)
    attention_years = (2023, 2025)
    default_loss_kernel = "te"
    unfused_loss = "gathered"  # without a loss kernel of its own, such a stack calls PyTorch's

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        return True
