"""An in-house stack: Megatron's costs, with every schedule and ZeRO stage."""

from collections.abc import Iterator
from typing import get_args

from ..pipeline.shape import Pipeline
from ..rules import Candidate, Rule
from ..values import FrameworkName, ScheduleName
from .megatron import Megatron


class Generic(Megatron):
    name: FrameworkName = "generic"
    zero_stages = (0, 1, 2, 3)
    schedules = get_args(ScheduleName)
    attention_years = (2023, 2025)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        return True

    def rules(self, candidate: Candidate) -> Iterator[Rule]:
        return self.model_rules(candidate)
