"""What a job's settings mean in Megatron. Its features, its launch rules and its export all read these answers."""

from ..architecture.model import Architecture
from ..base.arithmetic import Arithmetic, N, Value
from ..base.values import Dispatcher
from ..hardware.gpu import Gpu
from ..layout.savings import OffloadedModule, RecomputedModule
from .stack import Stack
from .transformer_engine import usual_recompute

DEEPEP_NODE_GPUS = 8
DEEPEP_RANKS = (2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 144, 160)  # ep * etp, as it has kernels for
FLEX_DISPATCHERS: tuple[Dispatcher, ...] = ("deepep", "hybridep")
EXPERT_OFFLOADS = frozenset({"expert_fc1", "moe_act", "fused_group_mlp"})


def recomputed_modules(stack: Stack, model: Architecture) -> tuple[RecomputedModule, ...]:
    """What selective recompute names. Megatron refuses a module that the model lacks, so those are left out."""
    named = stack.recompute_modules or usual_recompute(model, stack.style)
    return tuple(module for module in named if has_module(model, module))


def replays_dropout(stack: Stack, model: Architecture) -> bool:
    """Under selective recompute."""
    random = {"core_attn": model.attention.dropout, "mlp": model.residual_dropout, "moe": model.residual_dropout}
    return any(random.get(module) for module in recomputed_modules(stack, model))


def offloaded_modules(stack: Stack, model: Architecture) -> tuple[OffloadedModule, ...]:
    named = stack.offload.activations
    return tuple(module for module in named if has_module(model, module)) if isinstance(named, tuple) else ()


def offloaded_layers(stack: Stack, model: Architecture) -> int:
    """A share of the activations goes as whole layers. The last one stays, since backward starts with it."""
    share = stack.offload.activations
    if isinstance(share, tuple) or not share:
        return 0
    return max(min(round(share * model.num_layers), model.num_layers - 1), 1)


def graphed_modules(stack: Stack, model: Architecture, selective: bool) -> dict[str, bool]:
    """The parts of a layer that partial CUDA graphs are for, and whether each can be captured.

    A graph cannot replay dropout, or take the bounds of packed documents. Nor can it be part of a recomputed MoE.
    """
    recomputed = recomputed_modules(stack, model) if selective else ()
    modules = {"attn": not (stack.mean_document_len or (model.attention.dropout and "core_attn" in recomputed))}
    if model.mamba2:
        modules["mamba"] = not stack.mean_document_len
    if model.experts:
        return modules | {"moe_router": model.experts.count > 1 and "moe" not in recomputed}
    return modules | {"mlp": not (model.residual_dropout and "mlp" in recomputed)}


def dispatcher_runs(math: Arithmetic[N], name: Dispatcher, stack: Stack, gpu: Gpu, ranks: Value[N]) -> Value[N]:
    """Over ep * etp ranks. Both of DeepEP's combine only bf16, over a scale-up link."""
    if name not in FLEX_DISPATCHERS:
        return True
    if stack.style.unquantized != "bf16" or gpu.scaleup_topology == "pcie":
        return False
    node, before_hopper = gpu.gpus_per_node, gpu.generation in ("ampere", "ada")
    if name == "hybridep":
        tiles_nodes = math.any_of(ranks <= node, math.divides(node, ranks)) if node <= DEEPEP_NODE_GPUS else True
        return False if before_hopper else tiles_nodes
    # Its kernels between nodes need Hopper, and take every eight ranks for a node.
    crosses_nodes = node % DEEPEP_NODE_GPUS == 0 and not before_hopper
    sizes = [size for size in DEEPEP_RANKS if (node % size == 0 if size <= DEEPEP_NODE_GPUS else crosses_nodes)]
    return math.any_of(False, *(ranks == size for size in sizes))


def has_module(model: Architecture, module: str) -> bool:
    if module in ("mlp", "mlp_act"):
        return any(layer.dense for layer in (*model.layers, model.mtp_layer or model.layers[-1]))
    experts = model.experts
    present: dict[str, object] = {
        "mla_up_proj": model.attention.latent or model.attention.compressed,
        "shared_experts": experts and experts.shared_mlp_size,
        **dict.fromkeys(("gdn", "gdn_norm_out"), model.gated_delta or model.kimi_delta),
        **dict.fromkeys(("moe", *EXPERT_OFFLOADS), experts),
    }
    return bool(present.get(module, True))
