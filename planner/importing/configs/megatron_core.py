"""Tools that are built on megatron-core. Their settings are put into Megatron-LM's words, and read as its own."""

import re
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from ....models.catalogue.gpus import known_gpu
from ..findings import Basis, Findings
from ..megatron import read_arguments
from ..megatron.arguments import is_argument
from .common import Config, lora_targets
from .names import state_model
from .options import Entries, Entry, Options, below, is_on
from .torchtitan import state_torchtitan
from .trainer import AS_SUPERVISED

# Where the user would set these is worth knowing even when they are absent.
LEVERS = (
    *(f"{kind}_parallel_size" for kind in ("tensor_model", "pipeline_model", "context", "expert_model")),
    *("expert_tensor_parallel_size", "virtual_pipeline_model_parallel_size", "sequence_parallel"),
    *("micro_batch_size", "global_batch_size", "seq_length", "use_distributed_optimizer", "overlap_grad_reduce"),
    *("recompute_granularity", "recompute_method", "recompute_num_layers", "recompute_modules", "tp_comm_overlap"),
    *("cross_entropy_loss_fusion", "cross_entropy_fusion_impl", "optimizer_cpu_offload", "moe_token_dispatcher_type"),
)
# Megatron-LM's own defaults are fp32 and an optimizer that is not sharded. Every such tool turns these on.
TUNED = {"bf16": True, "use_distributed_optimizer": True, "transformer_impl": "transformer_engine"}
_PRIMUS_DEFAULTS = TUNED | {"sequence_parallel": True, "overlap_grad_reduce": True, "overlap_param_gather": True}
# Read in ms-swift 4.6.
_SWIFT_DEFAULTS = TUNED | {
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "recompute_granularity": "selective",
    "cross_entropy_loss_fusion": True,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
    "expert_tensor_parallel_size": 1,
}
_SWIFT_NAMES = {"max_length": "seq_length", "packing_length": "seq_length", "fp8_format": "fp8"}
# Beside Megatron's arguments: what an estimate assumes to be on, and what costs nothing.
_PRICED = re.compile(
    r"fusion$|^overlap_p2p|^tp_comm_|^fp8_(amax|margin|interval)|^fp4_recipe|^moe_(aux|z_|router|grouped|token_drop)"
    r"|^(normalize_)?attention_(type|softmax|scores)|bucket_(cap|view)|chunk_size_mb|^pipeline_dtype|^cuda_graph_"
    r"|^use_precision_aware|^main_params_dtype|^params_dtype|^autocast_dtype|^grad_reduce_in_fp32|^precision$"
)
_SHAPE_DETAILS = (
    *("ffn_hidden_size", "num_attention_heads", "num_query_groups", "num_experts", "moe_layer_freq"),
    *("moe_router_topk", "moe_ffn_hidden_size", "mtp_num_layers"),
)
SHAPE = ("num_layers", "hidden_size")


def state_arguments(options: Options, arguments: Entries, absent_source: Mapping[str, str] | str) -> None:
    """`absent_source` is where each of the `LEVERS` would stand, or what stands before them all."""
    where = {name: absent_source + name for name in LEVERS} if isinstance(absent_source, str) else absent_source
    given = {name: entry for name, entry in arguments.items() if entry.value is not None}
    where = {**where, "num_virtual_stages_per_pipeline_rank": where["virtual_pipeline_model_parallel_size"]}
    sources = {**where, **{name: entry.source for name, entry in given.items()}}
    read_arguments({name: entry.value for name, entry in given.items()}, options.found, sources)
    bases = {entry.source: entry.basis for entry in given.values()}
    for key, setting in options.found.settings.items():
        if setting.basis is Basis.STATED and setting.source in bases:
            options.found.settings[key] = setting._replace(basis=bases[setting.source])
    if not all(name in given for name in SHAPE):
        for name in filter(given.__contains__, _SHAPE_DETAILS):
            options.found.not_modelled(
                f"{given[name].source}: {given[name].value} (the named model is priced as it is)"
            )
    listed = " ".join(options.found.unmodelled).replace(",", " ").replace(":", " ").split()
    seen = {it.source for name, it in given.items() if is_argument(name) or _PRICED.search(name) or it.source in listed}
    options.ignore(*(key for key, entry in options.entries.items() if entry.source in seen))


def with_defaults(arguments: Entries, defaults: Mapping[str, Any], prefix: str) -> Entries:
    absent = {name: Entry(value, prefix + name, Basis.DEFAULT) for name, value in defaults.items()}
    if "fp16" in arguments and is_on(arguments["fp16"].value):
        absent.pop("bf16", None)
    return absent | {name: entry for name, entry in arguments.items() if entry.value is not None}


def renamed(entries: Entries, names: Mapping[str, str]) -> Entries:
    present = {new: entries[old] for old, new in names.items() if old in entries and entries[old].value is not None}
    return {name: entry for name, entry in entries.items() if name not in names} | present


def put_lora(options: Options, rank: str, targets: str, default_rank: int) -> None:
    matrices = {
        "linear_qkv": ["q_proj", "k_proj", "v_proj"],
        "linear_proj": ["o_proj"],
        "linear_fc1": ["gate_proj", "up_proj"],
        "linear_fc2": ["down_proj"],
    }
    options.put_count("train.lora.rank", rank, otherwise=default_rank)
    names = lora_targets(options.names(targets) or ["all"])
    options.put("train.lora.targets", [each for name in names for each in matrices.get(name, [name])], targets)


def is_primus(config: Config) -> bool:
    return config.has("modules.pre_trainer", "modules.post_trainer")


def read_primus(config: Config) -> list[Findings]:
    module = "modules.pre_trainer" if config.has("modules.pre_trainer") else "modules.post_trainer"
    overrides = {key: entry for key, entry in config.entries.items() if entry.basis is Basis.OVERRIDE}
    own = below(config.entries, [f"{module}.overrides"]) | overrides
    names = {
        f"primus.{name}": config.entries.get(f"{module}.{name}", Entry(None, name)) for name in ("framework", "model")
    }
    options = config._replace(entries=own | names, absent_prefix=f"{module}.overrides.").options("Primus config")
    found, prefix = options.found, f"{module}.overrides."
    backends = {"megatron": _primus_megatron, "torchtitan": lambda *_: state_torchtitan(options, counts_tokens=False)}
    options.choice("primus.framework", among=backends, otherwise=_primus_megatron)(options, own, prefix)
    if "model" not in found.settings and options.has("primus.model"):
        name, source = str(options.written("primus.model")), options.source("primus.model")
        state_model(found, name, source, None, options.size("num_layers", "model.n_layers"))
        if "fp8" in name.lower():  # its model's file turns that on
            found.state("train.precision", "fp8", source, Basis.INFERRED)
            found.note(f"the precision was taken as fp8, by the name of {name}")
    if gpu := next(filter(None, map(known_gpu, PurePath(config.file).parent.parts[-1:])), None):
        found.state("cluster.gpu", gpu.name, "the file's folder", Basis.INFERRED)
        found.note(f"the GPU was taken as {gpu.name}, from the file's folder; --gpu gives another")
    turbo = [key for key in own if "turbo" in key and not key.endswith("enable_primus_turbo")]
    options.not_modelled(*turbo * options.flag("enable_primus_turbo", "primus_turbo.enable_primus_turbo"))
    options.ignore(*turbo)
    return [options.finish()]


def _primus_megatron(options: Options, own: Entries, prefix: str) -> None:
    options.found.note(
        "Primus is planned as Megatron. Its base configs are not read: what this file leaves out was taken as bf16, "
        "with the distributed optimizer and sequence parallelism"
    )
    arguments = {name: it for name, it in own.items() if name not in SHAPE or all(each in own for each in SHAPE)}
    state_arguments(options, with_defaults(arguments, _PRIMUS_DEFAULTS, prefix), prefix)


def is_swift_megatron(config: Config) -> bool:
    return config.has("tensor_model_parallel_size", "recompute_granularity") and config.has("max_length", "dataset")


def read_swift_megatron(config: Config) -> list[Findings]:
    options = config.options("ms-swift Megatron arguments")
    options.found.note("Megatron-SWIFT is planned as Megatron")
    arguments = renamed(options.entries, _SWIFT_NAMES)
    if options.dtype("torch_dtype", otherwise="bf16") == "fp16":
        arguments["fp16"] = options.entries["torch_dtype"]._replace(value=True)
    state_arguments(options, with_defaults(arguments, _SWIFT_DEFAULTS, config.absent_prefix), config.absent_prefix)
    if key := options.key("model", "mcore_model", "load"):
        name = re.sub("[-_]mcore/?$", "", str(options.written(key)))
        state_model(options.found, name, options.source(key), config.folder)
    if options.word("tuner_type", "train_type") == "lora":
        put_lora(options, "lora_rank", "target_modules", default_rank=8)
    if options.has("max_length") and not options.flag("packing"):
        options.found.note(f"{options.source('max_length')} is a ceiling: shorter samples take less time and memory")
    options.not_modelled("rlhf_type", why=AS_SUPERVISED)
    return [options.finish()]
