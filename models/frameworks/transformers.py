"""Hugging Face transformers: eager model code, with FSDP2 around each layer and at the root, or DDP."""

from collections.abc import Iterator

from ..base.arithmetic import N
from ..base.values import CpKind, FrameworkName
from ..graph.style import Loss
from ..hardware.gpu import Gpu
from ..jobs.job import Job
from ..layout.rule import Rule
from .base import ShardPadding
from .fsdp import Fsdp
from .menu import FUSED_LOSS_YEAR, OFFLOAD_YEAR, Menu, cp_kinds, either_loss, offloads
from .model_code_rules import model_code_rules
from .rules import Candidate, only_one
from .stack import Stack
from .state import State

# Dense families whose own tp plan splits every matrix by columns or rows. Others gather again, or have no plan.
TP_FAMILIES: tuple[str, ...] = ("llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "nemotron", "gpt_neox")
TP_FAMILIES += ("smollm3", "granite", "seed_oss", "ministral3")  # not Apertus: its plan forgets xIELU's weights
TORCHAO_RECIPES = ("tensorwise", "rowwise")


class Transformers(Fsdp):
    name: FrameworkName = "transformers"
    schedules = ("1f1b",)
    recompute_modes = ("none", "full")
    has_sequence_parallel = False
    trains_mtp = False
    pads_shards: ShardPadding = "all"
    keeps_vocabulary_gathered = True
    attention_years = (2024, 2026)
    unfused_loss: Loss = "gathered"
    default_cp_kind: CpKind = "all_gather"  # accelerate's

    def preset(self, job: Job, gpu: Gpu) -> Stack:
        stack, software = super().preset(job, gpu), job.software
        loss = "fused_linear" if software.fused_loss else self.unfused_loss
        style = stack.style._replace(loss=loss, runs_model_code=True)
        return stack._replace(style=style, cp_kind=stack.cp_kind or self.default_cp_kind, casts_adapter_inputs=True)

    def menu(self, job: Job, stack: Stack, gpu: Gpu) -> Menu:
        year = job.software.year
        rivals = (cp_kinds(("all_gather", "ring")), *[either_loss()] * (year >= FUSED_LOSS_YEAR))
        ladders = (offloads({"activations": 1.0}), offloads({"optimizer": 1.0, "weights": 1.0}))
        return Menu((), rivals, ladders if year >= OFFLOAD_YEAR else ())

    def state(self, stack: Stack, zero: int, pipelined: bool) -> State:
        """Stage 0 is DDP under autocast: accelerate refuses FSDP2 with nothing to shard over."""
        state = super().state(stack, zero, pipelined)
        autocasts = stack.style.precision != "fp32" and stack.optimizer.master_weights
        return state if zero else state._replace(buckets_all_gradients=True, autocasts=autocasts)

    def own_rules(self, candidate: Candidate[N]) -> Iterator[Rule[N]]:
        yield from model_code_rules(candidate)
        yield only_one(candidate, "ep")
        yield Rule("no_pipeline", candidate.pipeline.pp == 1, "the framework has no pipeline, so pp must be 1")
        yield Rule("no_zero_1", candidate.axes.sharding.zero != 1, "FSDP has no ZeRO stage 1", ("zero",))
        whole = not any(candidate.pipeline.recompute_layers)
        yield Rule("all_layers_or_none", whole, "checkpointing takes all layers or none, so no recompute_layers")
        yield Rule("no_dispatcher", candidate.stack.dispatcher == "alltoall", "without ep there is no dispatcher")
        yield from _splitting_rules(candidate)
        yield from _optimizer_rules(candidate)
        yield from _saving_rules(candidate)


def _splitting_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, mesh, sharding = candidate.math, candidate.stack, candidate.axes.mesh, candidate.axes.sharding
    family, seq_len, whole = candidate.model.family, candidate.train.seq_len, mesh.cp == 1
    holds = math.any_of(math.all_of(mesh.tp == 1, whole), sharding.zero >= 2)
    yield Rule("tp_and_cp_need_fsdp", holds, "accelerate has tp and cp only under FSDP2", ("tp", "cp", "zero"))
    holds = math.any_of(sharding.zero < 2, math.divides(mesh.cp, sharding.shard_size))
    yield Rule("cp_within_shards", holds, "cp must divide shard_size", ("cp", "shard_size"))
    holds = math.any_of(whole, math.divides(2 * mesh.cp, seq_len))
    yield Rule("cp_splits_sequence", holds, f"2 * cp must divide the {seq_len} tokens of a sequence", ("cp",))
    if stack.cp_kind == "all_to_all":
        yield Rule("cp_kind_exists", whole, "FSDP2's cp is ring or all_gather; DeepSpeed has all_to_all", ("cp",))
    if stack.style.precision == "fp32":
        yield Rule("cp_needs_16_bits", whole, "PyTorch's cp has no kernel for grouped heads in fp32", ("cp",))
    if family not in TP_FAMILIES:
        needs = f"transformers' tp plan does not split all the matrices of {family}, so tp must be 1"
        yield Rule("tp_plan_knows_family", mesh.tp == 1, needs, ("tp",))
    if stack.lora:
        yield Rule("lora_without_tp", mesh.tp == 1, "the tp plan does not reach the adapters", ("tp",))


def _optimizer_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    """PyTorch keeps a weight's gradient and state in that weight's dtype."""
    optimizer, precision = candidate.stack.optimizer, candidate.stack.style.precision
    dtype = "fp32" if optimizer.master_weights or precision == "fp32" else "bf16"
    needs = f"with master_weights: {str(optimizer.master_weights).lower()}, PyTorch trains {dtype} weights, so"
    holds = optimizer.state_dtype in (dtype, "int8")
    yield Rule("state_matches_weights", holds, f"{needs} optimizer_state_dtype must be {dtype} or int8")
    holds = optimizer.gradient_dtype in (None, dtype)
    yield Rule("gradients_match_weights", holds, f"{needs} gradient_dtype must be {dtype}")
    yield Rule("fp16_needs_master", optimizer.master_weights or precision != "fp16", "loss scaling needs fp32 weights")
    if optimizer.name == "muon":
        yield Rule("muon_takes_matrices", not candidate.model.experts, "PyTorch's Muon cannot take stacked experts")
        yield Rule("muon_state_exists", optimizer.state_dtype != "int8", "PyTorch's Muon has no 8-bit state")


def _saving_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, offload = candidate.stack, candidate.stack.offload
    if stack.style.precision == "fp8":
        needs = f"torchao's fp8 recipes are {' and '.join(TORCHAO_RECIPES)}"
        yield Rule("fp8_recipe_exists", stack.style.fp8_recipe in TORCHAO_RECIPES, needs)
        yield Rule("lora_without_fp8", not stack.lora, "torchao's fp8 would also convert the adapters")
    if offload.optimizer or offload.weights:
        needs = "FSDP2 offloads all of the weights and the optimizer together, or neither"
        yield Rule("offloads_all_or_none", offload.optimizer == offload.weights == 1, needs)
        yield Rule("offload_needs_fsdp", candidate.axes.sharding.zero >= 2, "DDP cannot offload", ("zero",))
        plain = stack.optimizer.name == "adam" and stack.optimizer.state_dtype != "int8"
        yield Rule("offload_needs_plain_adam", plain, "neither Muon nor 8-bit Adam steps offloaded shards")
