"""Precision, the optimizer, recompute and offload, from Megatron's arguments."""

from typing import get_args

from ....models.base.values import Fp8Recipe
from ....models.layout.savings import OffloadedModule, RecomputedModule
from ..findings import Known
from .arguments import Arguments
from .layers import symbols_a_layer
from .plan import has_experts

_RECOMPUTE = ("recompute_granularity", "recompute_activations", "checkpoint_activations", "moe_layer_recompute")
_PRECISION = ("fp4", "fp8", "fp8_hybrid", "fp8_e4m3", "bf16", "fp16")


def read_savings(args: Arguments) -> None:
    args.tell("train.precision", lambda: _precision(args), *_PRECISION)
    args.tell_later("software.fp8_recipe", lambda known: _fp8_recipe(args, known), "fp8_recipe")
    args.tell("train.optimizer", lambda: _optimizer(args), "optimizer")
    args.tell("train.optimizer_state_dtype", lambda: _state_dtype(args), "exp_avg_dtype", "exp_avg_sq_dtype")
    names = ("grad_reduce_in_bf16", "main_grads_dtype", "accumulate_allreduce_grads_in_fp32")
    args.tell_later("train.gradient_dtype", lambda known: _gradient_dtype(args, known), *names)
    if args.get("use_megatron_fsdp") and args.get("megatron_fsdp_main_params_dtype") in ("bf16", "fp16"):
        args.tell("train.master_weights", lambda: False, "megatron_fsdp_main_params_dtype")
    args.tell_later("layout.recompute", lambda known: _recompute(args, known), *_RECOMPUTE)
    args.tell_later("layout.recompute_layers", lambda known: _some_layers(args, known), "recompute_num_layers")
    args.tell_later("layout.recompute_modules", lambda known: _modules(args, known), "recompute_modules")
    args.tell("layout.offload.optimizer", lambda: _offloaded_state(args), "optimizer_cpu_offload")
    offloads = ("offload_modules", "cpu_offloading_num_layers")
    args.tell_later("layout.offload.activations", lambda known: _offloaded_activations(args, known), *offloads)


def _precision(args: Arguments) -> str:
    if args["fp4"]:
        return "fp4"
    if args["fp8"] or args["fp8_hybrid"] or args["fp8_e4m3"]:
        return "fp8"
    if not (args["bf16"] or args["fp16"]) and args.origin == "flags":
        args.found.note("precision: with neither --bf16 nor --fp16, Megatron trains in fp32")
    return "bf16" if args["bf16"] else "fp16" if args["fp16"] else "fp32"


def _fp8_recipe(args: Arguments, known: Known) -> str | None:
    if known.get("train.precision") != "fp8":
        return None
    return _modelled(args, "fp8_recipe", [args["fp8_recipe"]], get_args(Fp8Recipe), "tensorwise")[0]


def _modelled(args: Arguments, name: str, words: list[str], ours: tuple[str, ...], otherwise: str = "") -> list[str]:
    for word in words:
        if word not in ours:
            args.found.not_modelled(f"{args.source(name)} {word}" + f", priced as {otherwise}" * bool(otherwise))
    return [word for word in words if word in ours] or [otherwise] * bool(otherwise)


def _optimizer(args: Arguments) -> str:
    word = {"adamw": "adam", "hybridadam": "adam", "dist_muon": "muon"}.get(args["optimizer"], args["optimizer"])
    return _modelled(args, "optimizer", [word], ("adam", "muon"), "muon" if "muon" in word else "adam")[0]


def _state_dtype(args: Arguments) -> str | None:
    dtypes = {args["exp_avg_dtype"], args["exp_avg_sq_dtype"]}
    if dtypes == {"fp32"}:
        return None
    if len(dtypes) > 1:
        args.found.not_modelled(f"Adam's moments in {' and '.join(sorted(dtypes))}: both are priced as the wider")
    return "fp32" if "fp32" in dtypes else "int8" if dtypes == {"fp8"} else "bf16"


def _gradient_dtype(args: Arguments, known: Known) -> str | None:
    """Only where it is not what the precision implies."""
    in_fp32 = args["accumulate_allreduce_grads_in_fp32"]
    if args.get("fp16"):
        return "fp32" if in_fp32 else None
    if known.get("train.precision") in ("fp32", None):
        return None
    as_the_weights = args["use_megatron_fsdp"] and args["megatron_fsdp_main_grads_dtype"] != "fp32"
    return "bf16" if args["grad_reduce_in_bf16"] or args["main_grads_dtype"] == "bf16" or as_the_weights else None


def _granularity(args: Arguments) -> str:
    if args["recompute_activations"]:
        return "selective"
    old_switch = args["checkpoint_activations"] or (
        args["recompute_method"] and "--activations" in args.source("recompute_method")
    )
    usual = "full" if old_switch else "selective" if args["moe_layer_recompute"] else "none"
    return args["recompute_granularity"] or usual


def _block_size(args: Arguments) -> int | None:
    """Of the layers that each chunk recomputes, where that is not all of them."""
    if _granularity(args) != "full" or args["recompute_method"] != "block":
        return None
    return max(args["recompute_num_layers"] or 0, 0) // symbols_a_layer(args)


def _chunks(known: Known) -> list[int]:
    chunks = known.count("layout.pp", 1) * known.count("layout.vpp", 1)
    listed = known.get("layout.stage_layers")
    return (
        listed
        if isinstance(listed, list)
        else [known.model().num_layers // chunks] * min(chunks, known.model().num_layers)
    )


def _recompute(args: Arguments, known: Known) -> str:
    if (size := _block_size(args)) is not None:
        return "full" if size and size >= max(_chunks(known)) else "none"
    if (granularity := _granularity(args)) == "full" and (args["recompute_num_layers"] or 1) > symbols_a_layer(args):
        args.found.not_modelled(f"{args.source('recompute_num_layers')} {args['recompute_num_layers']}, priced as 1")
    return granularity


def _some_layers(args: Arguments, known: Known) -> list[int] | None:
    setting = known.setting("layout.recompute")
    if not setting or setting.file != args.found.file or setting.value != "none" or not (size := _block_size(args)):
        return None
    chunks, pp = _chunks(known), known.count("layout.pp", 1)
    return [sum(min(size, layers) for layers in chunks[stage::pp]) for stage in range(pp)]


def _modules(args: Arguments, known: Known) -> list[str] | None:
    """Core attention is what `selective` means to us too, unless the model has cheaper things to redo."""
    if known.get("layout.recompute") != "selective":
        return None
    named = [*(args["recompute_modules"] or ["core_attn"]), *["moe"] * args["moe_layer_recompute"]]
    modules = _modelled(args, "recompute_modules", named, get_args(RecomputedModule))
    is_usual = modules == ["core_attn"] and not (has_experts(args, known) or args["multi_latent_attention"])
    return None if is_usual else sorted(set(modules)) or None


def _offloaded_state(args: Arguments) -> float | None:
    if args["optimizer"] == "hybridadam" and args["optimizer_offload_policy"] != "static":  # Pai-Megatron-Patch's
        args.found.not_modelled("--optimizer hybridadam, whose automatic offload is priced as whole")
    offloads = args["optimizer_cpu_offload"] or args["optimizer"] == "hybridadam"
    return args["optimizer_offload_fraction"] if offloads else None


def _offloaded_activations(args: Arguments, known: Known) -> float | list[str] | None:
    if args["fine_grained_activation_offloading"] and args["offload_modules"]:
        return _modelled(args, "offload_modules", args["offload_modules"], get_args(OffloadedModule)) or None
    layers = args["cpu_offloading_num_layers"]
    return min(round(layers / known.model().num_layers, 6), 1.0) if layers > 0 else None
