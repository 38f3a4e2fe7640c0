"""The kernels and overlaps that Megatron's arguments choose. Each is stated, since Megatron's are off unless asked
for, and a job's are those of a tuned run."""

from collections.abc import Callable
from typing import Any

from ...exports.megatron.table import BALANCED_ROUTING_TAG, BY_KEY
from ..findings import Known
from .arguments import Arguments
from .plan import as_it_is, has_experts


def read_software(args: Arguments) -> None:
    def with_experts(key: str, work_out: Callable[[], Any], *names: str) -> None:
        args.tell_later(key, lambda known: work_out() if has_experts(args, known) else None, *names)

    args.found.state("software.framework", "megatron", "the program")
    args.tell("software.attention", lambda: _attention(args), "attention_backend", "use_flash_attn", "transformer_impl")
    for key in ("software.tp_overlap", "software.dp_overlap", "software.fused_loss"):
        as_it_is(args, key)
    if args.get("cross_entropy_loss_fusion"):
        as_it_is(args, "software.loss_kernel")
    graphs = ("cuda_graph_impl", "enable_cuda_graph", "external_cuda_graph")
    args.tell("software.cuda_graphs", lambda: _cuda_graphs(args), *graphs)
    args.tell_later(
        "software.cp_kind", lambda known: _cp_kind(args, known), "cp_comm_type", "ds_sequence_parallel_size"
    )
    overlap = BY_KEY["software.ep_overlap"].name
    with_experts("software.ep_overlap", lambda: args[overlap], overlap)
    with_experts("software.dispatcher", lambda: _dispatcher(args), "moe_token_dispatcher_type")
    with_experts(
        "software.routing", lambda: _routing(args), "moe_expert_capacity_factor", "moe_router_force_load_balancing"
    )


def has_own_layers(args: Arguments) -> bool:
    """Rather than Transformer Engine's, as older releases and Megatron-DeepSpeed have by default."""
    if "transformer_impl" in args:
        return args.get("transformer_impl") == "local"
    old_flags = any(map(args.get, ("checkpoint_activations", "use_legacy_models", "deepspeed")))
    old_flags |= "--activations" in args.source("recompute_method")
    return bool(old_flags or (args.origin == "dump" and "add_bias_linear" not in args and "rank" in args.others))


def _attention(args: Arguments) -> str:
    unfused = args["attention_backend"] in ("unfused", "local") or (has_own_layers(args) and not args["use_flash_attn"])
    return "unfused" if unfused else "flash"


def _ours(key: str, word: str) -> str | None:
    return next((ours for ours, theirs in BY_KEY[key].words.items() if theirs == word), None)


def _cuda_graphs(args: Arguments) -> str:
    kind = _ours("software.cuda_graphs", args["cuda_graph_impl"]) or "partial"
    if kind == "none" and not (args["enable_cuda_graph"] or args["external_cuda_graph"]):
        return kind
    return "full" if kind == "full" or "full_iteration" in (args["cuda_graph_modules"] or ()) else "partial"


def _cp_kind(args: Arguments, known: Known) -> str | None:
    if known.count("layout.cp", 1) == 1:
        return None
    if args["ds_sequence_parallel_size"] > 1:
        return "all_to_all"
    words = {word.replace("allgather", "all_gather") for word in args["cp_comm_type"]}
    if len(words) > 1:
        args.found.note("cp_kind: the layers differ in it, and were given Megatron's usual kinds")
        return None
    if not (kind := _ours("software.cp_kind", word := "".join(words))):
        args.found.not_modelled(f"{args.source('cp_comm_type')} {word}, priced as p2p")
    return kind or "ring"


def _dispatcher(args: Arguments) -> str:
    kind = args["moe_token_dispatcher_type"]
    if kind != "flex":
        return "allgather" if kind == "allgather" else "alltoall"
    backend = "deepep" if args["moe_enable_deepep"] else args["moe_flex_dispatcher_backend"]
    if backend not in ("deepep", "hybridep"):
        args.found.not_modelled(f"{args.source('moe_flex_dispatcher_backend')} {backend}, priced as deepep")
    return backend if backend == "hybridep" else "deepep"


def _routing(args: Arguments) -> str:
    if (factor := args["moe_expert_capacity_factor"]) is not None and factor > 0:
        if factor != 1:
            args.found.not_modelled(f"{args.source('moe_expert_capacity_factor')} {factor:g}, priced as 1")
        return "capacity"
    planned = args.origin == "flags" and args.get("app_tag_run_name") == BALANCED_ROUTING_TAG
    return "balanced" if planned or args["moe_router_force_load_balancing"] else "dropless"
