"""The arguments of transformers' Trainer, and of the tools that are built on it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..findings import ACCUMULATION, Basis, Findings, Known
from .common import (
    ENGINE,
    TRAINER,
    Config,
    content_of,
    if_known,
    lora_targets,
    put_data_parallel,
    put_optimizer,
    put_routing,
    put_total_tokens,
)
from .deepspeed import read_deepspeed_flags, read_named_deepspeed
from .fsdp import read_fsdp, read_parallelism
from .names import state_model
from .options import Options, entries_of, is_on


class Dialect(NamedTuple):
    name: str
    signs: tuple[str, ...]  # keys that only this tool has
    defaults: Mapping[str, Any]  # they also say which of several synonyms is this tool's
    fp32_engines: tuple[str, ...] = ("DeepSpeed", "FSDP1", "FSDP2")  # that copy 16-bit weights to fp32
    step_sequences: int | None = None  # its default accumulation reaches this global batch


_TRAINER = {"per_device_train_batch_size": 8, "gradient_checkpointing": False, "use_liger_kernel": False, "bf16": False}
# Read in LLaMA-Factory 0.9.5, ms-swift 4.6, axolotl 0.21, TRL 1.21 and transformers 5.27.
LLAMA_FACTORY = Dialect(
    "LLaMA-Factory",
    ("finetuning_type", "cutoff_len", "lora_target"),
    {"per_device_train_batch_size": 8, "cutoff_len": 2048, "finetuning_type": "lora", "lora_rank": 8, "bf16": False}
    | {"lora_target": "all", "disable_gradient_checkpointing": False, "enable_liger_kernel": False},
)
SWIFT = Dialect(
    "ms-swift",
    ("train_type", "tuner_type", "attn_impl"),
    _TRAINER
    | {"per_device_train_batch_size": 1, "gradient_checkpointing": True, "torch_dtype": "bf16"}
    | {"tuner_type": "lora", "lora_rank": 8, "target_modules": "all"}
    | {"deepspeed_autotp_size": 1, "sequence_parallel_size": 1},
    step_sequences=16,
)
AXOLOTL = Dialect(
    "axolotl",
    ("base_model", "sequence_len"),
    {"micro_batch_size": 1, "sequence_len": 512, "bf16": True, "gradient_checkpointing": False}
    | {
        "optimizer": "adamw_torch_fused",
        "torch_dtype": "bf16",
        "adapter": "full",
        "tensor_parallel_size": 1,
        "context_parallel_size": 1,
        "liger_fused_linear_cross_entropy": False,
    },
    fp32_engines=("DeepSpeed", "FSDP1"),
)
TRL = Dialect(
    "TRL",
    ("use_peft", "dataset_text_field", "packing_strategy", "assistant_only_loss", "completion_only_loss"),
    _TRAINER
    | {"max_length": 1024, "gradient_checkpointing": True, "bf16": True, "loss_type": "nll"}
    | {"dtype": "fp32", "use_peft": False, "lora_r": 16},
)
PLAIN = Dialect(
    "Trainer",
    (
        *("per_device_train_batch_size", "micro_train_batch_size", "model_name_or_path", "num_train_epochs"),
        "gradient_checkpointing",
    ),
    _TRAINER,
)
DIALECTS = (AXOLOTL, LLAMA_FACTORY, SWIFT, TRL, PLAIN)

AS_SUPERVISED = "priced as supervised training of one model"
_MODEL = (
    *("model_name_or_path", "base_model", "model", "model_id", "model_path", "model_name", "model_id_or_path"),
    "pretrain",
)
_LENGTH = (
    *("packing_length", "max_length", "cutoff_len", "sequence_len", "max_seq_length", "model_max_length"),
    *("block_size", "max_seq_len", "seq_length", "seq_len", "max_len"),
)
_MICRO_BATCH = ("per_device_train_batch_size", "micro_batch_size", "per_gpu_train_batch_size", "micro_train_batch_size")
_GLOBAL_BATCH = ("global_batch_size", "global_train_batch_size")
_RANK = ("lora_rank", "lora_r", "lora_dim")
_LOADED_DTYPE = ("torch_dtype", "dtype")
_ATTENTION = ("attn_implementation", "attn_impl", "flash_attn")
_FUSED_ATTENTION = ("flash_attention", "sdp_attention", "xformers_attention", "flex_attention", "use_flash_attn")
_FUSED_LOSS = (
    *("use_liger_kernel", "enable_liger_kernel", "use_liger", "liger_fused_linear_cross_entropy"),
    *("cut_cross_entropy", "chunked_cross_entropy"),
)
_PACKING = ("packing", "sample_packing", "neat_packing")
_TUNING = ("finetuning_type", "tuner_type", "train_type", "sft_type", "adapter")
_LORA_SWITCHES = ("use_peft", "use_lora", "lora_enable", "use_peft_lora")
_LORA_TARGETS = ("lora_target", "lora_target_modules", "target_modules")
_FOUR_BITS = ("load_in_4bit", "use_4bit_quantization", "q_lora")
_BITS = ("quantization_bit", "quant_bits", "bits")
_CP = ("context_parallel_size", "context_parallel.size", "sequence_parallel_degree", "sequence_parallel_size")
_TP = ("tensor_parallel_size", "deepspeed_autotp_size")
_CASTING_ENGINES = ("DeepSpeed",)  # they keep a frozen base in the dtype that they compute in
_UNPRICED = (
    *("load_in_8bit", "use_adam_mini", "shift_attn", "use_mca", "use_kt", "auto_find_batch_size", "use_cpu"),
    *("modules_to_save", "lora_modules_to_save", "additional_target", "unfrozen_parameters", "trainable_parameters"),
)


def dialect_of(config: Config) -> Dialect | None:
    return next((dialect for dialect in DIALECTS if config.has(*dialect.signs)), None)


def read_trainer(config: Config, dialect: Dialect | None = None) -> list[Findings]:
    dialect = dialect or dialect_of(config) or PLAIN
    options = config.options(f"{dialect.name} arguments")
    options.add_defaults(dialect.defaults)
    found = options.found
    found.state(TRAINER, dialect.name, dialect.name, Basis.INFERRED)
    if dialect is not PLAIN:
        found.note(f"{dialect.name} runs transformers' Trainer, so it is planned as transformers or DeepSpeed")
    if key := options.key(*_MODEL, "config_name"):
        state_model(found, options.written(key), options.source(key), config.folder)
    _batch(options, dialect)
    engines = _engine(options, config)
    _precision(options, dialect, adapts=_lora(options))
    _kernels(options)
    _recompute(options)
    if options.word("stage", otherwise="sft") not in ("sft", "pt"):
        options.list_key("stage", AS_SUPERVISED)
    options.not_modelled("rl", "rlhf_type", "num_generations", "beta", why=AS_SUPERVISED)
    options.not_modelled(*_UNPRICED)
    return [*engines, options.finish()]


def _batch(options: Options, dialect: Dialect) -> None:
    length = options.size(*_LENGTH)
    options.put("train.seq_len", length, *_LENGTH)
    if not options.has(*_LENGTH) and all(map(options.has, parts := ("max_prompt_length", "max_completion_length"))):
        options.put("train.seq_len", sum(map(options.count, parts)), *parts)
    if any(options.flag(key) for key in _PACKING) or options.word("stage") == "pt":
        options.found.note("packed rows are priced as one document; --set train.mean_document_len=N gives theirs")
    elif length and options.key(*_LENGTH) != "block_size":
        options.found.note(f"{options.source(*_LENGTH)} is a ceiling: shorter samples take less time and memory")
    micro, key = options.put_count("layout.micro_batch_size", *_MICRO_BATCH), "gradient_accumulation_steps"

    def reaching(sequences: int) -> Any:
        return lambda known: -(-sequences // (micro * known.count("cluster.num_gpus")))

    totals = (*_GLOBAL_BATCH, *["train_batch_size"] * options.has("micro_train_batch_size"))
    if not options.has(key) and options.size(*totals):
        options.put_count("train.global_batch_size", *totals)
    elif not options.has(key) and dialect.step_sequences:
        options.put(ACCUMULATION, reaching(dialect.step_sequences), key)
    elif not options.has(key) and options.has("micro_batch_size") and options.has("batch_size"):
        options.put(ACCUMULATION, max(options.count("batch_size") // micro, 1), "batch_size")
    else:
        options.put_count(ACCUMULATION, key)
    put_total_tokens(options, "max_steps")


def _engine(options: Options, config: Config) -> list[Findings]:
    engines = []
    if (path := options.raw("fsdp_config") or options.raw("fsdp")) and str(path).endswith((".json", ".yaml", ".yml")):
        if named := config.files.find(str(path), config.folder):
            content = content_of(named)
            options.entries |= entries_of(content, "" if "fsdp_config" in content else "fsdp_config.")
        else:
            options.found.note(f"{path} is not here, so FSDP's settings were taken as absent; give that file too")
    if options.word("fsdp") == "fsdp2":  # ms-swift's own config
        options.add_defaults({"fsdp_config.activation_checkpointing": True})
    key = "deepspeed_config" if options.has("deepspeed_config") else "deepspeed"
    if options.has("zero_stage") and not isinstance(options.written(key), str):
        engines = read_deepspeed_flags(options, config)
    elif is_on(options.written(key)) or options.under(key):
        engines = read_named_deepspeed(options, key, config)
    elif is_on(options.raw("fsdp")) or any(map(options.has, options.under("fsdp_config"))):
        read_fsdp(options, default_version=2)
    options.ignore("fsdp_version")
    options.found.default("software.framework", "transformers", options.source("deepspeed"))
    options.found.default("layout.zero", 0, options.source("deepspeed"))
    read_parallelism(options)
    if options.has("dp_shard_size", "dp_replicate_size"):
        put_data_parallel(options, "dp_replicate_size", "dp_shard_size")
    if options.key(*_TP):
        options.put_count("layout.tp", *_TP)
    if options.key(*_CP) and options.put_count("layout.cp", *_CP) > 1:
        gathers = "llama3" in options.word("ring_attn_func", otherwise="llama3" * options.flag("sample_packing"))
        kind = "all_to_all" if options.has("sequence_parallel_size") else "all_gather" if gathers else "ring"
        options.put("software.cp_kind", kind, *_CP)
    if options.count("expert_parallel_size") > 1:
        options.put_count("layout.ep", "expert_parallel_size")
    put_routing(options, "moe_force_load_balance")
    return engines


def _lora(options: Options) -> bool:
    tuning = options.word(*_TUNING, otherwise="full")
    has_rank = options.has(*_RANK) and is_on(options.raw(*_RANK))
    switched = options.flag(*_LORA_SWITCHES, otherwise=has_rank and not options.key(*_TUNING))
    bits = options.count(*_BITS, otherwise=16)
    four_bits = options.flag(*_FOUR_BITS) or tuning == "qlora" or bits == 4
    options.ignore("quantization_method", "quant_method", "quantization_type", "double_quantization")
    options.ignore(*(key for key in options.entries if key.startswith("bnb_4bit")))
    if tuning not in ("full", "lora", "qlora"):
        options.not_modelled(*_TUNING, why="priced as LoRA" if "lora" in tuning else "priced as training every weight")
    if not (switched or "lora" in tuning):
        options.not_modelled(*_FOUR_BITS, *_BITS * (bits < 16))
        return False
    options.put_count("train.lora.rank", *_RANK, otherwise=8)
    everywhere = options.flag("lora_target_linear") or options.has("lora_dim")
    names = ["all"] if everywhere else options.names(*_LORA_TARGETS)
    targets = lora_targets(names) or ["q_proj", "v_proj"]  # peft's choice for Llama and its kin
    options.put("train.lora.targets", targets, *_LORA_TARGETS, "lora_target_linear")
    if four_bits:
        options.put("train.lora.base_dtype", "nf4", *_FOUR_BITS, *_BITS, "adapter")
        return True
    options.not_modelled(*_BITS * (bits < 16), why="priced as a 16-bit base")
    loaded = options.dtype(*_LOADED_DTYPE, otherwise="bf16")

    def base_dtype(known: Known) -> str:
        casts = known.get(ENGINE) in _CASTING_ENGINES
        return "fp32" if known.get("train.precision") == "fp32" or (loaded == "fp32" and not casts) else "bf16"

    options.put("train.lora.base_dtype", base_dtype, *_LOADED_DTYPE)
    return True


def _precision(options: Options, dialect: Dialect, adapts: bool) -> None:
    loaded = options.dtype(*_LOADED_DTYPE, otherwise="")
    bf16 = ("bf16", "bfloat16")
    pure = options.flag("pure_bf16")
    if options.flag("fp8"):
        options.put("train.precision", "fp8", "fp8")
    elif options.flag("fp16", "float16"):
        options.put("train.precision", "fp16", "fp16", "float16")
    elif loaded and not options.has(*bf16) and not options.flag(*bf16):
        options.put("train.precision", loaded, *_LOADED_DTYPE, at_most=Basis.INFERRED)
    elif pure or options.word(*bf16) in ("auto", "full") or options.flag(*bf16):
        options.put("train.precision", "bf16", *bf16, "pure_bf16")
    else:  # an engine's config may still turn mixed precision on
        options.put("train.precision", "fp32", *bf16, at_most=Basis.DEFAULT)
    optimizer = ("optim", "optimizer")
    put_optimizer(options, *optimizer)
    if options.flag("use_muon"):
        options.put("train.optimizer", "muon", "use_muon")
    is_half = pure or loaded in ("bf16", "fp16")

    def is_pure(known: Known) -> bool:
        copies = known.get(ENGINE) in dialect.fp32_engines
        return is_half and (pure or not adapts) and not copies and known.get("train.precision") in ("bf16", "fp8")

    def master_weights(known: Known) -> bool | None:
        if is_pure(known):
            options.found.note("the weights are loaded in bf16 and nothing copies them to fp32, so Adam's are bf16 too")
        return not is_pure(known)

    source = options.source("pure_bf16") if pure else options.source(*_LOADED_DTYPE)
    options.found.later("train.master_weights", if_known(master_weights), source, Basis.DEFAULT)
    state_dtype = if_known(lambda known: "fp32" if known.get("train.master_weights", True) or not is_half else "bf16")
    options.found.later("train.optimizer_state_dtype", state_dtype, options.source(*optimizer), Basis.DEFAULT)


def _kernels(options: Options) -> None:
    eager = options.word(*_ATTENTION) in ("eager", "disabled") or options.flag("eager_attention")
    options.put("software.attention", "unfused" if eager else "flash", *_ATTENTION, "eager_attention")
    options.ignore(*_FUSED_ATTENTION)
    plugins = options.names("plugins")
    cuts = any("cut_cross_entropy" in name for name in plugins) and options.flag("cut_cross_entropy", otherwise=True)
    if switch := next((key for key in _FUSED_LOSS if options.flag(key)), "plugins" if cuts else None):
        options.put("software.fused_loss", True, switch)
        if switch in _FUSED_LOSS[:3]:
            options.list_key(switch, "its loss is priced, but not its fused norms and activations")
    elif "nll" in options.word("loss_type"):  # TRL works it out in chunks
        options.put("software.fused_loss", True, "loss_type")
    else:
        options.put("software.fused_loss", False, *_FUSED_LOSS, at_most=Basis.DEFAULT)
    options.ignore(*_FUSED_LOSS)
    for name in plugins:
        if "cut_cross_entropy" not in name and "liger" not in name:
            options.found.not_modelled(f"plugins: {name}")
    compiler = ("torch_compile", "torch_compile_backend", "torch_compile_mode")
    compiled = any(is_on(options.raw(key)) for key in compiler)
    options.put("software.compiled", compiled, *compiler, at_most=Basis.OVERRIDE if compiled else Basis.DEFAULT)


def _recompute(options: Options) -> None:
    """Off is only a default, since FSDP's config may turn its own on."""
    keys = ("gradient_checkpointing", "activation_checkpointing")
    full, offloads = is_on(options.raw(*keys)), options.word(*keys) in ("offload", "offload_disk", "unsloth")
    if options.key(off := "disable_gradient_checkpointing") and not full:
        keys, full = (off, off), not options.flag(off)
    options.put("layout.recompute", "full" if full else "none", *keys, at_most=Basis.STATED if full else Basis.DEFAULT)
    options.ignore("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs")
    offloading = ("activation_offloading", "use_unsloth_gc")
    if full and (offloads or is_on(options.raw(*offloading))):
        options.put("layout.offload.activations", True, *offloading, *keys)
    else:
        options.not_modelled(*offloading)
