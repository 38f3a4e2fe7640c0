"""The settings, and the combinations of them, that megatron-core 0.21 or Transformer Engine 2.17 refuses.

A rule is yielded only for a job that has its setting, so a search without one pays nothing for it.
"""

from collections.abc import Iterator

from ..base.arithmetic import N, Value
from ..graph.tensors import cp_splits_heads
from ..layout.axes import RecomputeMode
from ..layout.rule import Rule
from .megatron_layers import is_sparse
from .megatron_settings import (
    DEEPEP_RANKS,
    EXPERT_OFFLOADS,
    FLEX_DISPATCHERS,
    dispatcher_runs,
    graphed_modules,
    offloaded_layers,
    offloaded_modules,
    recomputed_modules,
    replays_dropout,
)
from .rules import Candidate
from .transformer_engine import scales_with_delay

# The generations that lack each. AMD's and others' builds of Transformer Engine are their own, and are not judged.
_GPUS_WITHOUT = {
    "blockwise": ("ampere", "ada"),
    "mxfp8": ("ampere", "ada", "hopper", "cdna3"),
}
_DISPATCHERS_NEED = {
    "deepep": f"ep * etp one of {', '.join(map(str, DEEPEP_RANKS))}; across nodes, Hopper and nodes of eight",
    "hybridep": "Hopper or later, and ep * etp within a node or over whole nodes",
}


def setting_rules(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    for rules in (_precision, _optimizer, _recompute, _activation_offload, _context, _dispatcher, _cuda_graphs):
        yield from rules(candidate)
    stack = candidate.stack
    if stack.offload.weights:
        yield Rule("weight_offload_exists", False, "megatron cannot offload weights")
    if stack.lora and stack.lora.base_dtype not in ("bf16", stack.style.precision):
        needs = f"Megatron-Bridge keeps LoRA's frozen weights in the training's precision, not {stack.lora.base_dtype}"
        yield Rule("lora_base_dtype_exists", False, needs)
    if (most := stack.pipeline_micro_batches) and candidate.pipeline.pp > 1:
        needs = f"megatron flushes its pipeline once a step, so pipeline_micro_batches of {most} must be all of them"
        holds = candidate.step_micro_batches <= most
        yield Rule("one_flush_a_step", holds, needs, ("dp", "micro_batch_size"), holds_at_smaller_micro_batches=False)


def ep_overlap_rules(candidate: Candidate[N], overlapped: Value[N]) -> Iterator[Rule[N]]:
    """`overlapped`: whether the layout gets `ep_overlap`, whose schedule runs a layer's parts one by one."""
    stack, model = candidate.stack, candidate.model
    selective, whole = candidate.axes.micro.recompute == RecomputeMode.selective, _recomputes_layers(candidate)
    graphs = "cuda_graphs" in stack.stated and stack.cuda_graphs != "none"
    conflicts: dict[str, tuple[object, Value[N]]] = {
        "the allgather dispatcher": (stack.dispatcher == "allgather", True),
        "recompute of `moe`": ("moe" in stack.recompute_modules, selective),
        "a share of the activations offloaded": (offloaded_layers(stack, model), True),
        "full recompute under delayed scaling": (scales_with_delay(stack.style), whole),
        "full recompute beside offloaded modules": (offloaded_modules(stack, model), whole),
        "full recompute under CUDA graphs": (graphs, whole),
    }
    if present := {name: where for name, (stated, where) in conflicts.items() if stated}:
        holds = candidate.math.all_of(overlapped, candidate.math.any_of(*present.values())) == 0
        yield Rule("ep_overlap_combines", holds, f"ep_overlap cannot run with {', or '.join(present)}", ("ep",))


def _recomputes_layers(candidate: Candidate[N]) -> Value[N]:
    return any(candidate.pipeline.recompute_layers) or candidate.axes.micro.recompute == RecomputeMode.full


def _precision(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    style, gpu = candidate.stack.style, candidate.gpu
    if style.precision == "fp8" and style.fp8_recipe == "rowwise":
        yield Rule("fp8_recipe_exists", False, "Transformer Engine has no rowwise fp8 recipe; blockwise is nearest")
    elif style.precision == "fp8" and gpu.generation in _GPUS_WITHOUT.get(style.fp8_recipe, ()):
        yield Rule("fp8_recipe_runs_on_gpu", False, f"Transformer Engine has no {style.fp8_recipe} on {gpu.name}")
    elif style.precision == "fp4" and gpu.generation not in ("blackwell", "other"):
        yield Rule("fp4_needs_blackwell", False, "Transformer Engine's fp4 is NVFP4, which needs Blackwell")
    if candidate.stack.optimizer.gradient_dtype == "bf16" and style.unquantized != "bf16":
        yield Rule("gradient_dtype_exists", False, f"megatron has no bf16 gradients for {style.precision} weights")


def _optimizer(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, (mesh, sharding, _) = candidate.math, candidate.stack, candidate.axes
    optimizer, precision = stack.optimizer, stack.style.precision
    if optimizer.state_dtype != "fp32":
        needs = f"{optimizer.state_dtype} optimizer state needs the distributed optimizer: zero of 1 or more"
        yield Rule("narrow_state_needs_zero", sharding.zero >= 1, needs, ("zero",))
    if not optimizer.master_weights and precision != "fp32":
        needs = "only Megatron-FSDP (zero 2 or 3) trains without master weights, and only in bf16"
        yield Rule("master_weights_are_kept", precision == "bf16" and sharding.zero >= 2, needs, ("zero",))
    if stack.offload.optimizer:
        needs = "optimizer offload needs the distributed optimizer (zero = 1), and Adam with fp32 state"
        plain_adam = optimizer.name == "adam" and optimizer.state_dtype == "fp32"
        yield Rule("optimizer_offload_runs", plain_adam and sharding.zero == 1, needs, ("zero",))
    if optimizer.name == "muon":
        if precision == "fp16" or optimizer.state_dtype != "fp32":
            yield Rule("muon_dtypes_exist", False, "megatron's Muon keeps fp32 state, and cannot train in fp16")
        whole_group = math.all_of(sharding.zero == 1, sharding.shard_size == mesh.dp * mesh.cp)
        needs = "Muon deals whole matrices out over all of dp * cp: it has no FSDP and no smaller shard_size"
        holds = math.any_of(sharding.zero == 0, whole_group)
        yield Rule("muon_shards_by_matrix", holds, needs, ("zero", "shard_size"))


def _recompute(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack = candidate.stack
    if "mlp_act" in stack.recompute_modules:
        yield Rule("recompute_module_exists", False, "only forks of Megatron recompute mlp_act; it has `mlp`")
    if {"gdn", "gdn_norm_out"} <= {*recomputed_modules(stack, candidate.model)}:
        yield Rule("recomputed_modules_are_apart", False, "gdn holds gdn_norm_out: name only one of them")
    if scales_with_delay(stack.style) and {"layernorm", "moe_act"} & {*recomputed_modules(stack, candidate.model)}:
        needs = "delayed fp8 scaling cannot recompute layernorm or moe_act"
        yield Rule("delayed_scaling_keeps_outputs", candidate.axes.micro.recompute != RecomputeMode.selective, needs)


def _activation_offload(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, model, recompute = candidate.stack, candidate.model, candidate.axes.micro.recompute
    if offloaded_layers(stack, model):
        plain = candidate.pipeline.pp == 1 and model.num_layers > 1 and not any(candidate.pipeline.recompute_layers)
        needs = "a share of the activations is offloaded only at pp = 1 and without recompute; name modules instead"
        yield Rule("layer_offload_runs", plain and recompute == RecomputeMode.none, needs)
    modules, attention = offloaded_modules(stack, model), model.attention
    if "attn_proj" in modules and "core_attn" not in modules:
        yield Rule("attn_proj_offload_needs_core", False, "attn_proj is offloaded only together with core_attn")
    if "core_attn" in modules and not (attention.rotary or attention.latent or attention.qk_norm != "none"):
        needs = "core_attn cannot be offloaded without RoPE or a key norm: keys and values then share one tensor"
        yield Rule("core_offload_needs_own_keys", False, needs)
    if "fused_group_mlp" in modules and len(EXPERT_OFFLOADS & {*modules}) > 1:
        needs = "fused_group_mlp stands for expert_fc1 and moe_act: name it or them"
        yield Rule("offloaded_modules_are_apart", False, needs)
    if "fused_group_mlp" in modules:
        needs = "fused_group_mlp needs Transformer Engine's fused experts, and so etp = 1"
        yield Rule("fused_experts_need_etp_1", candidate.axes.mesh.etp == 1, needs, ("etp",))
    if EXPERT_OFFLOADS & {*modules} and "moe" in stack.recompute_modules:
        needs = "the experts' activations cannot be offloaded while `moe` is recomputed"
        yield Rule("recomputed_experts_stay", recompute != RecomputeMode.selective, needs)


def _context(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, mesh, attention = candidate.math, candidate.stack, candidate.axes.mesh, candidate.model.attention
    if is_sparse(attention):
        return
    kind, windows = stack.cp_kind, any(layer.window for layer in candidate.model.layers)
    packed = stack.mean_document_len
    if (kind == "ring" and windows) or (kind in ("ring", "all_gather") and attention.sinks):
        needs = f"cp_kind: {kind} cannot run {'attention sinks' if attention.sinks else 'windows'}; all_to_all can"
        yield Rule("cp_kind_runs_model", mesh.cp == 1, needs, ("cp",))
    if kind == "all_gather" and packed:
        yield Rule("packing_needs_other_cp", mesh.cp == 1, "cp_kind: all_gather cannot run packed documents", ("cp",))
    if kind == "all_to_all" or (kind is None and packed and windows):
        holds = math.any_of(mesh.cp == 1, cp_splits_heads(math, attention.key_heads, mesh.tp, mesh.cp))
        who = "cp_kind: all_to_all" if kind else "packed documents under windows"
        needs = f"for {who}, each tp rank's KV heads must be even in number and a multiple of cp"
        yield Rule("cp_splits_heads", holds, needs, ("tp", "cp"))


def _dispatcher(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, mesh = candidate.math, candidate.stack, candidate.axes.mesh
    if candidate.model.experts and "dispatcher" in stack.stated and stack.dispatcher in FLEX_DISPATCHERS:
        ranks = mesh.ep * mesh.etp
        holds = math.any_of(ranks == 1, dispatcher_runs(math, stack.dispatcher, stack, candidate.gpu, ranks))
        needs = f"{stack.dispatcher} needs bf16 activations, a scale-up link, {_DISPATCHERS_NEED[stack.dispatcher]}"
        yield Rule("dispatcher_runs", holds, needs, ("ep", "etp"))


def _cuda_graphs(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    stack, model = candidate.stack, candidate.model
    if stack.cuda_graphs == "full":
        yield from _whole_step_graph(candidate)
    elif stack.cuda_graphs == "partial" and "cuda_graphs" in stack.stated:
        needs = "partial CUDA graphs cannot run with fully recomputed layers, or a share of the activations offloaded"
        holds = not offloaded_layers(stack, model) and _recomputes_layers(candidate) == 0
        yield Rule("graphed_layers_stay_whole", holds, needs)
        kept, selective = (any(graphed_modules(stack, model, each).values()) for each in (False, True))
        if not selective:
            needs = "no part of a layer can be graphed: not packed attention, recomputed dropout or a recomputed `moe`"
            holds = kept and candidate.axes.micro.recompute != RecomputeMode.selective
            yield Rule("graphs_have_a_module", holds, needs)


def _whole_step_graph(candidate: Candidate[N]) -> Iterator[Rule[N]]:
    math, stack, model, mesh = candidate.math, candidate.stack, candidate.model, candidate.axes.mesh
    if stack.mean_document_len:
        yield Rule("full_graph_needs_fixed_shapes", False, "a full CUDA graph cannot replay packed documents")
    if replays_dropout(stack, model):
        needs = "a CUDA graph cannot replay the dropout of a selectively recomputed module"
        yield Rule("graphs_replay_no_dropout", candidate.axes.micro.recompute != RecomputeMode.selective, needs)
    if not model.experts or (stack.routing == "capacity" and stack.dispatcher == "alltoall"):
        return
    sized = stack.dispatcher == "hybridep" and stack.routing != "capacity"
    holds = sized and math.all_of(
        mesh.ep > 1, mesh.etp == 1, dispatcher_runs(math, "hybridep", stack, candidate.gpu, mesh.ep)
    )
    needs = (
        "a full CUDA graph needs experts' buffers of a fixed size: "
        "hybridep with ep > 1 and etp = 1, or alltoall with `routing: capacity`"
    )
    yield Rule("full_graph_needs_fixed_experts", holds, needs, ("ep", "etp"))
    if sized and (offloaded_layers(stack, model) or EXPERT_OFFLOADS & {*offloaded_modules(stack, model)}):
        needs = "a full CUDA graph stashes the experts' activations, which then cannot be offloaded"
        yield Rule("stashed_experts_stay", False, needs)
