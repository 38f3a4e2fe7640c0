"""The tools that people launch with, and how each spells a setting.

A spelling is a template over `Attempt.settings`, or a template for each value that the tool has. What a tool has no
spelling for is never advised to its users. Megatron's spellings come from its export. Each line of a template is an
edit, and `{key}` is the key that the importer read the setting from.
"""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from ...models.base.values import FrameworkName
from ..exports.torchtitan.words import DISPATCHERS, REMAT_CONFIGS, SCHEDULES

Spellings = Mapping[str, str | Mapping[Any, str]]


class Tool(NamedTuple):
    name: str
    spellings: Spellings | None  # None: Megatron's flags
    has_own_rules: bool = False  # it is only planned as its framework, whose launch rules it need not share
    key_form: str = ""  # of Megatron's flags, where they are not written as flags


def _either(template: str) -> dict[bool, str]:
    return {on: template.format(str(on).lower()) for on in (True, False)}


def _whole_layers(template: str) -> dict[str, str]:
    return {"full": template.format("true"), "none": template.format("false")}


_STATE_OFFLOADS = ("offload.optimizer", "offload.weights")  # FSDP has one switch for both
_DEEPSPEED_ENGINE: Spellings = {
    "zero": '"stage": {zero} in the DeepSpeed config\n"overlap_comm": {dp_overlap}',  # whose default follows the stage
    "offload.optimizer": {1: '"offload_optimizer": {{"device": "cpu"}}', 0: 'drop "offload_optimizer"'},
    "offload.weights": {1: '"offload_param": {{"device": "cpu"}}', 0: 'drop "offload_param"'},
    "dp_overlap": '"overlap_comm": {dp_overlap}',
}
_FSDP_ENGINE: Spellings = {
    "zero": {
        0: "distributed_type: MULTI_GPU",
        2: "FSDP with fsdp_reshard_after_forward: false",
        3: "FSDP with fsdp_reshard_after_forward: true",
    },
    **dict.fromkeys(_STATE_OFFLOADS, _either("fsdp_offload_params: {}")),
}
_ENGINES: dict[FrameworkName, Spellings] = {"deepspeed": _DEEPSPEED_ENGINE, "transformers": _FSDP_ENGINE}

_TRAINER: Spellings = {
    "micro_batch_size": "--per_device_train_batch_size {micro_batch_size}",
    "accumulation": "--gradient_accumulation_steps {accumulation}",
    "recompute": _whole_layers("--gradient_checkpointing {}"),
    "fused_loss": "--use_liger_kernel {fused_loss}",
    "compiled": "--torch_compile {compiled}",
    "attention": {"flash": "--attn_implementation flash_attention_2"},
    "optimizer_state_dtype": {"int8": "--optim adamw_bnb_8bit"},
    "precision": {"bf16": "--bf16 true"},
    "lora.rank": "peft's LoraConfig(r={lora_rank}, target_modules='all-linear')",
}
_DEEPSPEED: Spellings = {
    **_TRAINER,
    **_DEEPSPEED_ENGINE,
    "tp": '"tensor_parallel": {{"autotp_size": {tp}}}',
    "ep": '"expert_parallel": {{"enabled": true, "autoep_size": {ep}}}',
    "cp": "UlyssesSPAttentionHF with sequence_parallel_size={cp}",
    "dispatcher": {"deepep": '"comm_backend": "deepep"', "alltoall": 'drop "comm_backend"'},
    "gradient_dtype": '"data_types": {{"grad_accum_dtype": "{gradient_dtype}"}}',
    "offload.activations": {1: "offload the checkpoints, as the train.py of `meshplan export --dir` does"},
}
_ACCELERATE: Spellings = {
    **_TRAINER,
    **_FSDP_ENGINE,
    **{axis: f"parallelism_config_{axis}_size: {{{axis}}}" for axis in ("tp", "cp")},
    "shards": "parallelism_config_dp_shard_size: {shards}",
    "replicas": "parallelism_config_dp_replicate_size: {replicas}",
    "cp_kind": {"ring": "parallelism_config_cp_comm_strategy: alltoall", "all_gather": ""},
    "offload.activations": _DEEPSPEED["offload.activations"],
}
_LLAMA_FACTORY: Spellings = {
    "micro_batch_size": "per_device_train_batch_size: {micro_batch_size}",
    "accumulation": "gradient_accumulation_steps: {accumulation}",
    "recompute": {"full": "disable_gradient_checkpointing: false", "none": "disable_gradient_checkpointing: true"},
    "offload.activations": _either("use_unsloth_gc: {}"),
    "fused_loss": "enable_liger_kernel: {fused_loss}",
    "attention": {"flash": "flash_attn: fa2"},
    "optimizer_state_dtype": {"int8": "optim: adamw_bnb_8bit"},
    "precision": {"bf16": "bf16: true"},
    "lora.rank": "finetuning_type: lora, lora_rank: {lora_rank}",
}
_LLAMA_FACTORY_V1: Spellings = {
    "micro_batch_size": "micro_batch_size: {micro_batch_size}",
    "accumulation": "global_batch_size: {global_batch_size}",
    "recompute": _whole_layers("enable_activation_checkpointing: {}"),
}
_AXOLOTL: Spellings = {
    "micro_batch_size": "micro_batch_size: {micro_batch_size}",
    "accumulation": "gradient_accumulation_steps: {accumulation}",
    "recompute": _whole_layers("gradient_checkpointing: {}"),
    "offload.activations": _either("activation_offloading: {}"),
    "fused_loss": {True: "plugins: [axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin]"},
    "attention": {"flash": "attn_implementation: flash_attention_2"},
    "compiled": "torch_compile: {compiled}",
    "tp": "tensor_parallel_size: {tp}",
    "cp": "context_parallel_size: {cp}",
    "optimizer_state_dtype": {"int8": "optimizer: adamw_bnb_8bit"},
    "precision": {"bf16": "bf16: true"},
    "lora.rank": "adapter: lora, lora_r: {lora_rank}, lora_target_linear: true",
}
_AXOLOTL_FSDP: Spellings = {
    "zero": {stage: f"fsdp_config.reshard_after_forward: {str(stage == 3).lower()}" for stage in (2, 3)},
    **dict.fromkeys(_STATE_OFFLOADS, _either("fsdp_config.offload_params: {}")),
    "shards": "dp_shard_size: {shards}",
    "replicas": "dp_replicate_size: {replicas}",
}
_SWIFT: Spellings = {
    **_TRAINER,
    "attention": {"flash": "--attn_impl flash_attn"},
    "cp": "--sequence_parallel_size {cp}",
    "lora.rank": "--train_type lora --lora_rank {lora_rank}",
}
_SWIFT_DEEPSPEED: Spellings = {
    "zero": "--deepspeed zero{zero}",
    "offload.optimizer": {1: "--deepspeed zero{zero}_offload", 0: "--deepspeed zero{zero}"},
    "offload.weights": {1: "--deepspeed zero3_offload", 0: "--deepspeed zero{zero}"},
}
_NANOTRON: Spellings = {
    **{axis: f"parallelism.{axis}: {{{axis}}}" for axis in ("dp", "tp", "pp")},
    "micro_batch_size": "tokens.micro_batch_size: {micro_batch_size}",
    "accumulation": "tokens.batch_accumulation_per_replica: {accumulation}",
    "recompute": _whole_layers("parallelism.recompute_layer: {}"),
    "zero": {stage: f"optimizer.zero_stage: {stage}" for stage in (0, 1)},
    "sequence_parallel": {True: "parallelism.tp_mode: REDUCE_SCATTER", False: "parallelism.tp_mode: ALL_REDUCE"},
    "schedule": {"1f1b": "parallelism.pp_engine: 1f1b", "gpipe": "parallelism.pp_engine: afab"},
}
_AUTOMODEL: Spellings = {
    **{axis: f"distributed.{axis}_size: {{{axis}}}" for axis in ("tp", "cp", "ep")},
    "zero": {stage: f"distributed.reshard_after_forward: {str(stage == 3).lower()}" for stage in (2, 3)},
    "replicas": "distributed.dp_replicate_size: {replicas}",
    "sequence_parallel": "distributed.sequence_parallel: {sequence_parallel}",
    "flushed_sequences": "step_scheduler.local_batch_size: {flushed_sequences}",
    "micro_batch_size": "step_scheduler.local_batch_size: {flushed_sequences}",
    "global_batch_size": "step_scheduler.global_batch_size: {global_batch_size}",
    "recompute": _whole_layers("distributed.activation_checkpointing: {}"),
    "fused_loss": {True: "loss_fn._target_: nemo_automodel.components.loss.linear_ce.FusedLinearCrossEntropy"},
    "dispatcher": {"deepep": "model.backend.dispatcher: deepep"},
    "compiled": "compile.enabled: {compiled}",
    "lora.rank": "peft.dim: {lora_rank}",
}
_MEGATRON_DEEPSPEED: Spellings = {
    "micro_batch_size": "--micro-batch-size {micro_batch_size}\n"
    '"train_micro_batch_size_per_gpu": {micro_batch_size} in the DeepSpeed config',
    "tp": "--tensor-model-parallel-size {tp}",
    "sequence_parallel": {True: "--sequence-parallel", False: "drop --sequence-parallel"},
    "recompute": {"full": "--checkpoint-activations", "none": "drop --checkpoint-activations"},
    "zero": {1: '--zero-stage 1\n"stage": 1 in the DeepSpeed config'},
    "attention": {"flash": "--use-flash-attn-v2"},
}
_VERL_MEGATRON: Spellings = {name: f"{{key}}={{{name}}}" for name in ("micro_batch_size", "tp", "ep", "etp")}
_VERL_FSDP: Spellings = {
    **{name: f"{{key}}={{{name}}}" for name in ("micro_batch_size", "fused_loss")},
    "recompute": {"full": "{key}=true", "none": "{key}=false"},
}

_TORCHTITAN_DEGREES = {
    "tp": "tensor_parallel_degree",
    "pp": "pipeline_parallel_degree",
    "cp": "context_parallel_degree",
    "ep": "expert_parallel_degree",
    "shards": "data_parallel_shard_degree",
    "replicas": "data_parallel_replicate_degree",
}
_RESHARDING = {2: "never", 3: "always"}
_TORCHTITAN_TOML: Spellings = {
    **{name: f"parallelism.{key} = {{{name}}}" for name, key in _TORCHTITAN_DEGREES.items()},
    "running_cp_kind": {
        "ring": 'parallelism.context_parallel_rotate_method = "alltoall"',
        "all_gather": 'parallelism.context_parallel_rotate_method = "allgather"',
    },
    "etp": "parallelism.expert_tensor_parallel_degree = {etp}",
    "zero": {stage: f'parallelism.fsdp_reshard_after_forward = "{when}"' for stage, when in _RESHARDING.items()},
    "schedule": {ours: f'parallelism.pipeline_parallel_schedule = "{its}"' for ours, its in SCHEDULES.items()},
    "vpp": {1: "", 2: ""},  # the schedule's own
    **dict.fromkeys(("split", "stage_layers"), "parallelism.module_fqns_per_model_part with {split} layers"),
    "even_split": "\n".join(f"parallelism.pipeline_parallel_{end}_stage_less_layers = 0" for end in ("first", "last")),
    "flushed_sequences": "training.local_batch_size = {flushed_sequences}",
    "micro_batch_size": "training.local_batch_size = {flushed_sequences}",
    "pipeline_micro_batch_size": "parallelism.pipeline_parallel_microbatch_size = {micro_batch_size}",
    "accumulation": "training.global_batch_size = {global_batch_size}",
    "recompute": {
        "none": 'activation_checkpoint.mode = "none"',
        "selective": 'activation_checkpoint.mode = "selective"\nactivation_checkpoint.selective_ac_option = "op"',
        "full": 'activation_checkpoint.mode = "full"',
    },
    **dict.fromkeys(_STATE_OFFLOADS, _either("training.enable_cpu_offload = {}")),
    "tp_overlap": "parallelism.enable_async_tensor_parallel = {tp_overlap}",
    "compiled": {True: 'compile.enable = true\ncompile.components = ["model", "loss"]'},
    "precision": {"bf16": 'training.mixed_precision_param = "bfloat16"', "fp8": 'model.converters = ["float8"]'},
}
_TORCHTITAN_RECIPE: Spellings = {
    **{name: f"{key}={{{name}}}" for name, key in _TORCHTITAN_DEGREES.items()},
    "zero": {stage: f'fsdp_reshard_after_forward="{when}"' for stage, when in _RESHARDING.items()},
    "schedule": {ours: f'pipeline_parallel_schedule="{its}"' for ours, its in SCHEDULES.items()},
    **dict.fromkeys(("split", "stage_layers"), "pipeline_parallel_module_fqns_per_model_part with {split} layers"),
    "vpp": "",  # the split says it
    "micro_batch_size": "num_tokens_per_microbatch_per_dp_rank={micro_batch_tokens}",
    "pipeline_micro_batches": "num_pp_microbatches={flushed_micro_batches}",
    "global_batch_size": "num_tokens_per_train_step for {global_batch_size} sequences",
    "sequence_parallel": {on: f"enable_sequence_parallel={on}" for on in (True, False)},
    "recompute": {mode: f"activation_remat={f'{name}()' if name else None}" for mode, name in REMAT_CONFIGS.items()},
    **{part: {on: f"enable_cpu_offload={on}" for on in (True, False)} for part in _STATE_OFFLOADS},
    "cuda_graphs": {"full": "disable_cuda_graphs=False", "none": "disable_cuda_graphs=True"},
    "fused_loss": {True: "loss=ChunkedLossWrapper.Config(loss_fn=loss)", False: "drop ChunkedLossWrapper"},
    "dispatcher": {ours: f"token_dispatcher={its}.Config()" for ours, its in DISPATCHERS.items()},
    "cp_kind": {"all_gather": "", "all_to_all": "Ulysses attention, as `meshplan export` writes it"},
    "tp_overlap": {True: "async tp, as `meshplan export` writes it"},
    "compiled": {True: "compile the model, as `meshplan export` writes it"},
    "precision": {"bf16": 'mixed_precision_param="bfloat16"', "fp8": "MXFP8, as `meshplan export` writes it"},
    "gradient_dtype": {"bf16": 'mixed_precision_reduce="bfloat16"'},
}

_ON_MEGATRON = ("Primus", "Bridge", "NeMo", "mcore_adapter")
JOB_FILE = Tool("meshplan", {})
_OWN_TOOLS: dict[FrameworkName, Tool] = {
    "megatron": Tool("Megatron-LM", None),
    "torchtitan": Tool("torchtitan", _TORCHTITAN_RECIPE),
    "deepspeed": Tool("DeepSpeed", _DEEPSPEED),
    "transformers": Tool("accelerate", _ACCELERATE),
}


def tool_of(kinds: Iterable[str], framework: FrameworkName, current_release: bool) -> Tool:
    """`kinds` are what the files were read as. With none of a known tool, the framework's own words do."""
    said, engine = " ".join(kinds).lower(), _ENGINES.get(framework, {})
    own = _OWN_TOOLS.get(framework, JOB_FILE)
    on_fsdp, on_megatron = engine is _FSDP_ENGINE, own.spellings is None
    known = {
        "megatron-deepspeed": Tool("Megatron-DeepSpeed", _MEGATRON_DEEPSPEED, has_own_rules=True),
        "verl overrides": Tool("verl", _VERL_MEGATRON if on_megatron else _VERL_FSDP, has_own_rules=True),
        "llama-factory v1": Tool("LLaMA-Factory", _LLAMA_FACTORY_V1, has_own_rules=True),
        "llama-factory": Tool("LLaMA-Factory", {**engine, **_LLAMA_FACTORY}),
        "axolotl": Tool("axolotl", {**(_AXOLOTL_FSDP if on_fsdp else engine), **_AXOLOTL}, has_own_rules=True),
        "swift": (
            Tool("ms-swift", None, key_form="--{} {}")
            if on_megatron
            else Tool("ms-swift", {**(engine if on_fsdp else _SWIFT_DEEPSPEED), **_SWIFT}, has_own_rules=True)
        ),
        "nanotron": Tool("nanotron", _NANOTRON, has_own_rules=True),
        "automodel": Tool("Automodel", _AUTOMODEL, has_own_rules=True),
    }
    if on_megatron:
        known |= {name.lower(): Tool(name, None, key_form="{}: {}") for name in _ON_MEGATRON}
    if own.spellings is _TORCHTITAN_RECIPE and (not current_release or "toml" in said):
        own = own._replace(spellings=_TORCHTITAN_TOML)
    return next((tool for word, tool in known.items() if word in said), own)
