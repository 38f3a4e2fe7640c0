"""An in-house stack: Megatron's costs, with every schedule and ZeRO stage."""

from collections.abc import Iterator
from typing import get_args

from ..base.values import FrameworkName, Precision, ScheduleName
from ..graph.ops import Style
from ..jobs.job import Software
from ..pipeline.shape import Pipeline
from .megatron import MegatronCosts
from .rules import Candidate, Rule


class Generic(MegatronCosts):
    name: FrameworkName = "generic"
    zero_stages = (0, 1, 2, 3)
    schedules = get_args(ScheduleName)
    attention_years = (2023, 2025)

    def style(self, software: Software, precision: Precision) -> Style:
        """Without a loss kernel of its own, such a stack calls PyTorch's."""
        return super().style(software, precision)._replace(gathers_logits=True)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        return True

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        return self.model_rules(candidate)
