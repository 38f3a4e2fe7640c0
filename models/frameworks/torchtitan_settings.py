"""The job settings that torchtitan cannot run, as launch rules. Read in release 0.4.0."""

from collections.abc import Iterator

from ..base.arithmetic import N, Value
from ..base.values import CURRENT_YEAR
from ..hardware.gpu import Gpu
from ..jobs.job import Lora
from ..layout.rule import Rule
from .rules import Candidate
from .stack import Stack

BLOCK_WIDTHS = {"fp8": 32, "fp4": 128}  # MXFP8's and NVFP4's kernels take only matrices of whole blocks
GROUPED_RANK_MULTIPLE = 8  # of an adapter on stacked experts
PREALLOCATING_DISPATCHERS = ("deepep", "hybridep")
_MIXTRAL_NAMES = {"w1": "gate_proj", "w3": "up_proj"}
_UNSPLIT_TARGETS = frozenset(("all", "all-linear", "attention", "q_a_proj", "kv_a_proj_with_mqa", "eh_proj"))
_EXPERT_TARGETS = frozenset(("all", "all-linear", "gate_proj", "up_proj", "gate_up_proj", "down_proj", "w2"))


def settings_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    """A job that uses none of these settings gets no rule, so its search is no slower."""
    stack = candidate.stack
    yield from _optimizer(candidate)
    yield from _offload(candidate)
    if stack.style.quantized:
        yield from _low_precision(candidate)
    if stack.lora:
        yield from _lora(candidate, stack.lora)
    if "cp_kind" in stack.stated:
        yield from _cp_kind(candidate)
    if candidate.model.experts and stack.dispatcher != "alltoall":
        yield from _dispatcher(candidate)
    if stack.cuda_graphs != "none":
        yield from _cuda_graphs(candidate)
    if stack.recompute_modules:
        needs = "torchtitan replays a layer from its input, and cannot recompute only the modules that are named"
        yield Rule("no_recompute_modules", False, needs)
    if "loss_kernel" in stack.stated:
        yield Rule("no_loss_kernel", False, "software.loss_kernel is Megatron's; torchtitan has fused_loss")
    if stack.lora or stack.optimizer.name == "muon":
        needs = "an optimizer must find weights in every chunk, so with LoRA or Muon each needs a layer"
        yield Rule("optimizer_needs_layers", all(candidate.pipeline.stage_layers), needs)


def _optimizer(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, optimizer = candidate.stack, candidate.stack.optimizer
    fp32_shards = optimizer.master_weights or stack.style.precision == "fp32"
    if optimizer.state_dtype == "int8":
        yield Rule("state_dtype_exists", False, "torchtitan has no int8 optimizer state; it has bf16")
    elif optimizer.state_dtype == "fp32" and not fp32_shards:
        needs = "without master weights the moments are bf16 too: give optimizer_state_dtype: bf16"
        yield Rule("state_follows_weights", False, needs)
    if optimizer.name != "muon":
        return
    yield Rule("muon_needs_tp_1", candidate.axes.mesh.tp == 1, "DistMuon cannot gather a matrix over tp", ("tp",))
    if optimizer.state_dtype == "bf16" and fp32_shards:
        needs = "DistMuon's momentum has its weight's dtype, so bf16 state needs master_weights: false"
        yield Rule("muon_state_follows_weights", False, needs)
    if stack.offload.optimizer:
        yield Rule("muon_stays_on_gpu", False, "DistMuon exchanges matrices on GPU streams, so it cannot be offloaded")


def _offload(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    offload = candidate.stack.offload
    if (offload.optimizer, offload.weights) not in ((0, 0), (1, 1)):
        needs = "FSDP2 offloads all weights, gradients and state, or none: give offload: {optimizer: 1, weights: 1}"
        yield Rule("offloads_all_or_nothing", False, needs)
    if offload.activations:
        yield Rule("no_activation_offload", False, "torchtitan's trainer cannot offload activations")


def _low_precision(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, style, blackwell = candidate.stack, candidate.stack.style, candidate.gpu.generation == "blackwell"
    if style.precision == "fp4":
        needs = f"torchtitan's fp4 is NVFP4, which needs Blackwell and software.year: {CURRENT_YEAR}"
        yield Rule("fp4_needs_blackwell", blackwell and stack.current_release, needs)
    if not stack.current_release:
        return
    if style.precision == "fp8":
        yield Rule("fp8_needs_blackwell", blackwell, f"its only fp8 since {CURRENT_YEAR} is MXFP8, for Blackwell")
        yield Rule("fp8_recipe_exists", style.fp8_recipe == "mxfp8", "torchtitan's only fp8_recipe is mxfp8")
    yield from _whole_blocks(candidate, BLOCK_WIDTHS[style.precision])
    if stack.tp_overlap:
        yield _no_tp_overlap(candidate, "quantized matmuls")


def _whole_blocks(candidate: Candidate[N], block: int) -> Iterator[Rule[N]]:
    """The matmuls that hold the work. The recipe leaves narrow ones, such as gates, in bf16."""
    math, model, mesh = candidate.math, candidate.model, candidate.axes.mesh
    experts, precision = model.experts, candidate.train.precision
    whole = {model.hidden_size, *([experts.mlp_size] if experts else [])}
    cut = {layer.mlp_size or model.mlp_size for layer in model.layers if layer.dense and not experts}
    cut |= {each.num_heads * width for each in model.attentions for width in (each.head_dim, each.value_dim)}
    fits = not any(width % block for width in whole)
    holds = math.all_of(fits, *(math.divides(block * mesh.tp, width) for width in sorted(cut)))
    needs = f"{precision} needs {block} to divide the widths {sorted(whole)}, and {block} * tp to divide {sorted(cut)}"
    yield Rule("quantized_widths_are_whole", holds, needs, ("tp",))
    tokens = candidate.axes.micro.micro_batch_size * candidate.train.seq_len
    needs, quoted = f"{precision} needs {block} * cp to divide a micro-batch's tokens", ("cp", "micro_batch_size")
    holds = math.divides(block * mesh.cp, tokens)
    yield Rule("quantized_tokens_are_whole", holds, needs, quoted, holds_at_smaller_micro_batches=False)
    if precision == "fp8" and any(each.head_dim % block for each in model.attentions if not each.latent):
        yield Rule("quantized_heads_are_whole", False, f"MXFP8 needs {block} to divide a head's width")


def _no_tp_overlap(candidate: Candidate[N], what: str) -> Rule[N]:
    needs = f"async tensor parallelism cannot run with {what}: give tp_overlap: false"
    return Rule("tp_overlap_needs_plain_matmuls", candidate.axes.micro.sequence_parallel == 0, needs, ("tp",))


def _lora(candidate: Candidate[N], lora: Lora) -> Iterator[Rule[N]]:
    model, stack = candidate.model, candidate.stack
    targets = {_MIXTRAL_NAMES.get(target, target) for target in lora.targets}
    if lora.base_dtype == "nf4":
        yield Rule("lora_base_dtype_exists", False, "torchtitan has no nf4 base, so no QLoRA")
    if lora.base_dtype == "bf16" and stack.style.precision == "fp32":
        yield Rule("lora_base_matches_precision", False, "fp32 training needs lora.base_dtype: fp32")
    if not targets & {"all", "all-linear"}:
        fused: list[tuple[str, ...]] = []
        if model.gated_mlp and "gate_up_proj" not in targets:
            fused.append(("gate_proj", "up_proj"))
        if not targets & {"attention", "qkv_proj"} and not (model.attention.latent or model.attention.output_gate):
            fused.append(("q_proj", "k_proj", "v_proj"))
        for names in fused:
            needs = f"torchtitan holds {', '.join(names)} as one matrix: lora.targets must name all or none of them"
            yield Rule("lora_takes_whole_matrices", targets.issuperset(names) or targets.isdisjoint(names), needs)
    if model.experts and targets & _EXPERT_TARGETS and lora.rank % GROUPED_RANK_MULTIPLE:
        yield Rule("lora_rank_fits_experts", False, f"on experts, {GROUPED_RANK_MULTIPLE} must divide lora.rank")
    if (model.attention.latent or model.mtp_layers) and targets & _UNSPLIT_TARGETS:
        needs = (
            "torchtitan cannot adapt q_a_proj, kv_a_proj_with_mqa or eh_proj, which tp leaves whole: "
            "name the other matrices in lora.targets"
        )
        yield Rule("lora_needs_split_matrices", False, needs)
    if "lm_head" in targets:
        alone, muon, staged = len(targets) == 1, stack.optimizer.name == "muon", candidate.pipeline.pp > 1
        needs = "each optimizer must find adapters in every chunk: leave lm_head out of lora.targets"
        yield Rule("optimizer_needs_adapters", alone + muon + staged < 2, needs)
    if "lm_head" in targets and model.tied_embeddings:
        yield Rule("lora_leaves_tied_head", False, "a head that is tied to the embedding cannot take an adapter")
    if stack.tp_overlap:
        yield _no_tp_overlap(candidate, "LoRA")


def _cp_kind(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, mesh = candidate.math, candidate.stack, candidate.axes.mesh
    kinds = ("all_gather", "all_to_all") if stack.current_release else ("all_gather", "ring")
    if stack.cp_kind not in kinds:
        yield Rule("cp_kind_exists", mesh.cp == 1, f"this release's cp_kind is {' or '.join(kinds)}", ("cp",))
    elif stack.cp_kind == "all_to_all" and candidate.model.attention.sinks:
        yield Rule("cp_kind_runs_model", mesh.cp == 1, "all-to-all cp does not split attention sinks", ("cp",))
    elif stack.cp_kind == "all_to_all":
        for heads in sorted({each.key_heads for each in candidate.model.attentions}):
            needs = f"all-to-all cp needs tp * cp to divide the {heads} KV heads"
            yield Rule("cp_splits_heads", math.divides(mesh.tp * mesh.cp, heads), needs, ("tp", "cp"))


def _dispatcher(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, name, gpu = candidate.stack, candidate.stack.dispatcher, candidate.gpu
    if name not in PREALLOCATING_DISPATCHERS:
        yield Rule("dispatcher_exists", False, f"torchtitan has no {name} dispatcher")
        return
    yield Rule("dispatcher_needs_ep", candidate.axes.mesh.ep > 1, f"{name} needs ep > 1", ("ep",))
    runs = gpu.generation in ("hopper", "blackwell") and gpu.scaleup_topology != "pcie"
    needs = f"{name} needs bf16 activations, and Hopper or Blackwell with NVLink"
    yield Rule("dispatcher_runs", runs and stack.style.unquantized == "bf16", needs)
    if name == "deepep" and stack.style.quantized and stack.current_release:
        needs = "quantized experts need padded rows, which deepep does not make: give alltoall or hybridep"
        yield Rule("dispatcher_pads_experts", False, needs)


def has_cuda_graphs(stack: Stack, gpu: Gpu) -> bool:
    return stack.current_release and gpu.generation not in ("cdna3", "cdna4", "ascend")


def _cuda_graphs(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack = candidate.stack
    needs = f"torchtitan captures only the whole pass (cuda_graphs: full), on NVIDIA GPUs and since {CURRENT_YEAR}"
    yield Rule("cuda_graphs_exist", stack.cuda_graphs == "full" and has_cuda_graphs(stack, candidate.gpu), needs)
    if stack.offload.weights:
        yield Rule("graphs_keep_state_on_gpu", False, "a CUDA graph cannot replay FSDP2's work on the host")
    if candidate.model.experts:
        sized: Value[N] = stack.dispatcher == "hybridep" and stack.routing == "capacity"
        needs = "with ep > 1, a CUDA graph needs buffers of a fixed size: give dispatcher: hybridep, routing: capacity"
        holds = candidate.math.any_of(sized, candidate.axes.mesh.ep == 1)
        yield Rule("full_graph_needs_fixed_experts", holds, needs, ("ep",))
