"""LLaMA-Factory's two other trainers, as of its release 0.9.5: `v1`, and the one on megatron-core."""

from ..findings import ACCUMULATION, Findings
from .common import Config
from .megatron_core import TUNED, renamed, state_arguments, with_defaults
from .names import state_model
from .options import Entry
from .trainer import LLAMA_FACTORY, read_trainer

_V1_NAMES = {
    "peft_config.name": "finetuning_type",
    "peft_config.r": "lora_rank",
    "peft_config.target_modules": "lora_target",
    "quant_config.quantization_bit": "quantization_bit",
    "dist_config.config_file": "deepspeed",
    "dist_config.cp_size": "sequence_parallel_size",
    "enable_activation_checkpointing": "gradient_checkpointing",
}
_V1 = LLAMA_FACTORY._replace(
    name="LLaMA-Factory v1",
    defaults={"micro_batch_size": 1, "cutoff_len": 2048, "bf16": True, "gradient_checkpointing": True}
    | {"finetuning_type": "full", "lora_rank": 8, "lora_target": "all"},
)
_MEGATRON_NAMES = {"cutoff_len": "seq_length", "per_device_train_batch_size": "micro_batch_size"}
_MEGATRON_DEFAULTS = {"transformer_impl": TUNED["transformer_impl"], "seq_length": 2048, "micro_batch_size": 8}


def has_other_trainer(config: Config) -> bool:
    return _is_v1(config) or _is_megatron(config)


def read_factory(config: Config) -> list[Findings]:
    if _is_v1(config):
        return _read_v1(config)
    return _read_megatron(config) if _is_megatron(config) else read_trainer(config, LLAMA_FACTORY)


def _is_v1(config: Config) -> bool:
    return config.has("dist_config", "peft_config", "kernel_config", "model_class") and config.has("train_dataset")


def _read_v1(config: Config) -> list[Findings]:
    entries = renamed(config.entries, _V1_NAMES)
    if (engine := entries.get("dist_config.name")) and engine.value == "fsdp2":
        entries["fsdp"] = Entry("full_shard", engine.source)
    return read_trainer(config._replace(entries=entries), _V1)


def _is_megatron(config: Config) -> bool:
    degrees = (f"{kind}_model_parallel_size" for kind in ("tensor", "pipeline", "expert"))
    return config.has(*degrees) and config.has(*LLAMA_FACTORY.signs)


def _read_megatron(config: Config) -> list[Findings]:
    options = config.options("mcore_adapter config")
    options.found.note("LLaMA-Factory's mcore_adapter is planned as Megatron")
    arguments = with_defaults(renamed(options.entries, _MEGATRON_NAMES), _MEGATRON_DEFAULTS, config.absent_prefix)
    state_arguments(options, arguments, config.absent_prefix)
    options.put_count(ACCUMULATION, "gradient_accumulation_steps")
    if key := options.key("model_name_or_path"):
        state_model(options.found, options.written(key), options.source(key), config.folder)
    if options.word("finetuning_type", otherwise="full") != "full":
        options.list_key("finetuning_type", "priced as training every weight")
    return [options.finish()]
