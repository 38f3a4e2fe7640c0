"""NeMo 1's Hydra YAML, and the recipes and override files of NeMo 2 and Megatron-Bridge."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import Any

from ..findings import GPUS_PER_HOST, NODES, Basis, Findings
from ..sources import spelt
from .common import Config
from .megatron_core import LEVERS, SHAPE, TUNED, put_lora, renamed, state_arguments, with_defaults
from .names import Model, label, model_named, model_within, state_model, with_layers
from .options import Entries, Entry, Options, below, is_on
from .python_values import CLASS

# megatron-core's and NeMo's names, and Megatron-LM's for the same.
_NAMES = {
    "encoder_seq_length": "seq_length",
    "sequence_length": "seq_length",
    "activations_checkpoint_granularity": "recompute_granularity",
    "activations_checkpoint_method": "recompute_method",
    "activations_checkpoint_num_layers": "recompute_num_layers",
    "ub_tp_comm_overlap": "tp_comm_overlap",
    "overlap_grad_sync": "overlap_grad_reduce",
    "overlap_param_sync": "overlap_param_gather",
    "bias": "add_bias_linear",
    "qkv_bias": "add_qkv_bias",
    "rotary_percentage": "rotary_percent",
    "layernorm_epsilon": "norm_epsilon",
    "num_moe_experts": "num_experts",
    "override_vocab_size": "vocab_size",
    "fp8_params": "fp8_param_gather",
    "use_flash_attention": "use_flash_attn",
    "num_layers_in_first_pipeline_stage": "decoder_first_pipeline_num_layers",
    "num_layers_in_last_pipeline_stage": "decoder_last_pipeline_num_layers",
}
# Those of NeMo 1's GPT, read in release 2.4, where Megatron-LM's differ.
_NEMO_1_DEFAULTS = {"transformer_impl": "transformer_engine", "attention_backend": "auto"}
_RECIPE_SECTIONS = (
    *("dataset", "data", "model", "model.config", "trainer.strategy", "trainer.strategy.ddp", "trainer.plugins"),
    *("optim.config", "optimizer", "ddp", "train", "comm_overlap", "mixed_precision"),
)
_RECIPE_DEFAULTS = TUNED | {
    "overlap_grad_reduce": True,
    "overlap_param_gather": True,
    "cross_entropy_loss_fusion": True,
    "micro_batch_size": 1,
}
_NAMING_THE_TOKENIZER = ("model.tokenizer.type", "model.tokenizer.model", "tokenizer.tokenizer_model", "run.name")
_LAYOUT = "pipeline_model_parallel_layout"
_LAYOUT_SYMBOLS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}
_FP8_RECIPES = {"mxfp8": "mxfp8", "current": "tensorwise", "subchannel": "blockwise"}


def is_nemo(config: Config) -> bool:
    within = [f"{prefix}model.{name}" for prefix in ("", "training.") for name in (*LEVERS, "encoder_seq_length")]
    bridge = ("train.train_iters", "train.micro_batch_size", "trainer.strategy.tensor_model_parallel_size")
    return config.has(*within, *bridge)


def read_nemo(config: Config) -> list[Findings]:
    if config.has("training.model"):  # as its launcher mounts it
        config = config._replace(entries=config.entries | below(config.entries, ["training"]))
    if not config.has("model.micro_batch_size", "model.global_batch_size", "model.encoder_seq_length", "exp_manager"):
        return read_recipe_settings(config, ())
    options = config.options("NeMo config")
    options.found.note("NeMo runs megatron-core, so it is planned as Megatron")
    sections = ("model.data", "model.optim", "model", "model.overwritten_attributes")
    arguments = _arguments(options, sections)
    arguments = {name: it for name, it in arguments.items() if name not in ("name", "optimizer", "fsdp")}
    precision = options.dtype("trainer.precision", "model.precision", otherwise="fp16")
    arguments[precision] = Entry(True, options.source("trainer.precision"))
    optimizer = options.word("model.optim.name")
    sharded = Entry("distributed" in optimizer, options.source("model.optim.name"))
    arguments.setdefault("use_distributed_optimizer", sharded)
    if options.flag("model.fsdp"):
        reshards = options.word(key := "model.fsdp_sharding_strategy") != "grad"
        arguments["use_torch_fsdp2"] = options.entries["model.fsdp"]
        arguments["torch_fsdp2_reshard_after_forward"] = Entry(reshards, options.source(key))
        options.not_modelled(*[key] * (options.word(key) == "hybrid"), why="priced as sharded over all ranks")
    if options.word("model.optim.grad_sync_dtype") == "bf16":
        arguments["grad_reduce_in_bf16"] = Entry(True, options.source("model.optim.grad_sync_dtype"))
    if options.has(key := "model.data.train_ds.max_seq_length"):
        arguments["seq_length"] = options.entries[key]
    if options.size("trainer.max_steps"):
        arguments["train_iters"] = options.entries["trainer.max_steps"]
    model = _shape(options, arguments)
    own_names = {new: old for old, new in reversed(_NAMES.items())}
    where = {name: f"model.{own_names.get(name, name)}" for name in LEVERS}
    state_arguments(options, with_defaults(arguments, _NEMO_1_DEFAULTS, "model."), where)
    _state_named(options, model, "model")
    _hosts(options, "trainer.num_nodes", "trainer.devices")
    if options.word("model.peft.peft_scheme") == "lora":
        put_lora(options, "model.peft.lora_tuning.adapter_dim", "model.peft.lora_tuning.target_modules", 32)
    if not options.flag("model.megatron_amp_o2", otherwise=True):
        options.list_key("model.megatron_amp_o2", "priced with 16-bit weights beside fp32 ones")
    options.not_modelled(
        "model.num_micro_batches_with_partial_activation_checkpoints",
        "model.activations_checkpoint_layers_per_pipeline",
    )
    options.ignore(
        "model.peft", "model.custom", "model.ub_tp_comm_overlap_cfg", "defaults", "trainer.enable_checkpointing"
    )
    return [options.finish()]


def read_recipe_settings(config: Config, model_names: Sequence[str]) -> list[Findings]:
    """A recipe's own values, or the overrides of one. The first of `model_names` that is known is the model."""
    options = config.options("NeMo recipe" if config.has("trainer") else "Megatron-Bridge config")
    options.found.note(
        "this runs megatron-core, so it is planned as Megatron. What the recipe that it builds on sets is not read: "
        "absent settings were taken as bf16, no model parallelism, and the distributed optimizer with overlap"
    )
    arguments = _arguments(options, _RECIPE_SECTIONS)
    keys = (f"mixed_precision.{CLASS}", "mixed_precision", f"trainer.plugins.{CLASS}", "trainer.plugins")
    mixed, source = options.word(*keys), options.source(*keys)
    if "fp8" in mixed or "fp4" in mixed:
        recipe = next((it for word, it in _FP8_RECIPES.items() if word in mixed), "delayed")
        quantized = {"fp4": "e2m1"} if "fp4" in mixed else {"fp8": "hybrid", "fp8_recipe": recipe}
        arguments = {name: Entry(value, source) for name, value in quantized.items()} | arguments
    if re.search(r"(?<![a-z])fp16", mixed):
        arguments["fp16"] = Entry(True, source)
    if not options.flag(key := "ddp.grad_reduce_in_fp32", otherwise=True):
        arguments["grad_reduce_in_bf16"] = Entry(True, options.source(key))
    if not options.flag("ddp.use_megatron_fsdp"):
        arguments.pop("data_parallel_sharding_strategy", None)
        options.ignore("ddp.data_parallel_sharding_strategy")
    model = _shape(options, arguments)
    sections = {"micro_batch_size": "train", "global_batch_size": "train", "overlap_grad_reduce": "ddp"}
    sections |= dict.fromkeys(("use_distributed_optimizer", "optimizer_cpu_offload"), "optimizer")
    where = {name: f"{sections.get(name, 'model')}.{name}" for name in LEVERS}
    defaults = {name: Entry(it, where.get(name, name), Basis.DEFAULT) for name, it in _RECIPE_DEFAULTS.items()}
    kept = with_defaults(arguments, _RECIPE_DEFAULTS, "")
    state_arguments(options, {name: arguments.get(name) or defaults[name] for name in kept}, where)
    _state_named(options, model, "model")
    if "model" not in options.found.settings:
        _recipe_model(options, config, model_names)
    _hosts(options, "trainer.num_nodes", "trainer.devices")
    if "lora" in options.word(f"peft.{CLASS}", "peft"):
        put_lora(options, "peft.dim", "peft.target_modules", 32)
    return [options.finish()]


def _arguments(options: Options, sections: Sequence[str]) -> Entries:
    leaves = {name: it for name, it in below(options.entries, sections).items() if "." not in name and name != CLASS}
    arguments = {name: it for name, it in renamed(leaves, _NAMES).items() if it.value is not None}
    if (layout := arguments.get(_LAYOUT)) and isinstance(layout.value, list):
        chunks = [re.findall("|".join(_LAYOUT_SYMBOLS), str(chunk)) for chunk in layout.value]
        text = "|".join("".join(map(_LAYOUT_SYMBOLS.__getitem__, chunk)) for chunk in chunks)
        arguments[_LAYOUT] = layout._replace(value=text)
    for name, kind in (("fp8", "hybrid"), ("fp4", "e2m1")):
        if (switch := arguments.pop(name, None)) and is_on(switch.value):
            arguments[name] = switch._replace(value=kind)
    for name in ("fp8_hybrid", "fp8_e4m3"):  # beside `fp8` they only say which format it would turn on
        if "fp8" in leaves and name in arguments:
            del arguments[name]
            options.ignore(f"model.{name}")
    if not is_on((arguments.get("recompute_granularity") or Entry(None, "")).value):
        arguments = {name: it for name, it in arguments.items() if not name.startswith("recompute_")}
    options.ignore(*(key for key in options.entries if "activations_checkpoint_" in key or ".recompute_" in key))
    return arguments


def _shape(options: Options, arguments: Entries) -> Model | None:
    """Puts the model's keys into Megatron-LM's words. Without a whole shape, MLPerf's configs name a Llama."""

    def own(name: str, value: Any, like: str) -> None:
        arguments[name] = Entry(value, arguments[like].source if like in arguments else like)

    read = Options(arguments, options.found)
    layers = read.size("num_layers")
    if not all(map(read.has, SHAPE)):
        arguments.pop("num_layers", None)
        base = options.has("model.base_config") and model_named(f"llama-3.1-{options.word('model.base_config')}")
        return with_layers(base, layers) if base and layers else base or None
    activation = read.word("activation", "activation_func")
    own("swiglu", "glu" in activation or read.flag("gated_linear_unit"), "activation")
    own("squared_relu", "squared" in activation, "activation")
    tied = read.flag("share_embeddings_and_output_weights", otherwise=True)
    own("untie_embeddings_and_output_weights", not tied, "share_embeddings_and_output_weights")
    own("group_query_attention", read.has("num_query_groups"), "num_query_groups")
    own("normalization", "RMSNorm" if "rms" in read.word("normalization") else "LayerNorm", "normalization")
    names = [options.entries[key].value for key in _NAMING_THE_TOKENIZER if key in options.entries]
    names.append(PurePath(options.found.file).stem)
    own("tokenizer_model", " ".join(spelt(str(name)) for name in names if name), "model.tokenizer")
    return None


def _state_named(options: Options, model: Model | None, source: str) -> None:
    if model:
        options.found.note(f"the model was taken as {label(model)}; --model gives another")
        options.found.state("model", model, source, Basis.INFERRED)


def _recipe_model(options: Options, config: Config, names: Sequence[str]) -> None:
    layers = options.size("model.num_layers", "model.config.num_layers")
    if key := options.key("model.hf_model_id", "hf_path", "hf_model_id"):
        names = [str(options.raw(key)), *names]
    for name in names:
        if "/" in name:
            return state_model(options.found, name, "the recipe's model", config.folder, layers)
        if model := model_within(name):
            return _state_named(options, with_layers(model, layers) if layers else model, name)
    return options.found.ask("model", "the model is in the Python recipe that these settings override")


def _hosts(options: Options, nodes: str, devices: str) -> None:
    if options.word(devices) != "auto":
        listed = options.raw(devices)
        options.put(GPUS_PER_HOST, len(listed) if isinstance(listed, list) else options.size(devices), devices)
    options.put(NODES, options.size(nodes), nodes)
