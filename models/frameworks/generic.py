"""An in-house stack: Megatron's costs, with every schedule and ZeRO stage."""

from typing import get_args

from ..architecture.model import Architecture
from ..base.values import ScheduleName
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..pipeline.shape import Pipeline
from .megatron_menu import GRAPHS_YEAR, dispatchers, ladders, quickest_graphs
from .menu import Menu, cp_kinds
from .stack import Features, Situation, Stack
from .transformer_engine import TransformerEngine

NARROW_VALUES_YEAR = 2024  # cuDNN ran values narrower than keys, which FlashAttention 2 has to pad
OWN_LAYERS_UNTIL_YEAR = 2023  # assumed: such a stack wrote its layers in PyTorch, and kept the allocator's defaults


class Generic(TransformerEngine):
    name = "generic"
    reorders_ranks = "freely"
    zero_stages = (0, 1, 2, 3)
    schedules = get_args(ScheduleName)
    attention_years = (2023, 2025)
    default_loss_kernel = "te"
    unfused_loss = "gathered"  # without a loss kernel of its own, such a stack calls PyTorch's

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        """Blockwise fp8 is DeepSeek-V3's recipe, which also keeps the inputs of the experts' SwiGLU in fp8."""
        stack = super().preset(job, gpu)
        blockwise = stack.style.precision == "fp8" and stack.style.fp8_recipe == "blockwise"
        style, attention = stack.style._replace(saves_fp8_activation_inputs=blockwise), job.model.attention
        if attention.value_dim < attention.head_dim and job.software.year >= NARROW_VALUES_YEAR:
            style = style._replace(attention_kernel="vendor")
        if job.software.year <= OWN_LAYERS_UNTIL_YEAR and not style.quantized:
            style = style._replace(eager_activation=True)
            stack = stack._replace(saves_input_shards=False, expandable_segments=False)
        return stack._replace(style=style)

    def menu(self, job: Job, stack: Stack, gpu: Gpu) -> Menu:
        """No rule refuses it a graph, so a search gives it one only where Megatron could capture it."""
        model, year = job.model, job.software.year
        rivals = [dispatchers(stack, model, year)]
        if stack.may_deal_heads:
            rivals.append(cp_kinds(("ring", "all_to_all", "all_gather")))
        per_layout = ("cuda_graphs",) * (year >= GRAPHS_YEAR)
        return Menu(per_layout, tuple(rivals), tuple(ladders(stack, model, year, forks=True)))

    def quickest(self, stack: Stack, model: Architecture, gpu: Gpu, situation: Situation, has: Features) -> Features:
        graphs = quickest_graphs(stack, model, gpu, situation, has)
        return has._replace(cuda_graphs=graphs if graphs == "full" or has.cuda_graphs == "none" else has.cuda_graphs)

    def overlaps_experts(self, pipeline: Pipeline, fully_recomputed: bool) -> bool:
        return True
