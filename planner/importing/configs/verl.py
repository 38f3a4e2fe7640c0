"""verl's Hydra overrides, with the defaults of its release 0.9: the actor's update, or supervised fine-tuning."""

from ..findings import GPUS_PER_HOST, NODES, Findings
from .common import Config, lora_targets, put_offload, put_routing
from .megatron_core import TUNED, state_arguments, with_defaults
from .names import state_model
from .options import Options, below

_ROOT = "actor_rollout_ref"
_OTHER_ROLES = (f"{_ROOT}.rollout", f"{_ROOT}.ref", "critic", "reward_model", "reward", "algorithm")
_MEGATRON_DEFAULTS = TUNED | {"sequence_parallel": True, "moe_token_dispatcher_type": "alltoall"}
# These leave the GPU only between phases, and are back for the update.
_PARKED = ("param_offload", "optimizer_offload", "grad_offload")


def is_verl(config: Config) -> bool:
    return config.has(_ROOT, "model.partial_pretrain", "data.micro_batch_size_per_gpu")


def read_verl(config: Config) -> list[Findings]:
    options, reinforces = config._replace(absent_prefix="").options("verl overrides"), config.has(_ROOT)
    model, actor = (f"{_ROOT}.model", f"{_ROOT}.actor") if reinforces else ("model", "engine")
    megatron = f"{actor}.megatron" if reinforces else actor
    if config.has(f"{megatron}.tensor_model_parallel_size", f"{megatron}.pipeline_model_parallel_size"):
        options.found.note("verl's Megatron engine is planned as Megatron")
        own = below(options.entries, (megatron, f"{megatron}.override_transformer_config"))
        arguments = {name: entry for name, entry in own.items() if "." not in name}
        state_arguments(options, with_defaults(arguments, _MEGATRON_DEFAULTS, f"{megatron}."), f"{megatron}.")
    else:
        _fsdp(options, model, actor, f"{actor}.fsdp_config" if reinforces else actor)
    if key := options.key(f"{model}.path", "model.partial_pretrain"):
        state_model(options.found, options.written(key), options.source(key), config.folder)
    (_actor_batch if reinforces else _supervised_batch)(options)
    options.put_count(NODES, "trainer.nnodes")
    options.put_count(GPUS_PER_HOST, "trainer.n_gpus_per_node", otherwise=8 if reinforces else 1)
    if options.size(rank := f"{model}.lora_rank"):
        options.put_count("train.lora.rank", rank)
        names = options.names(targets := f"{model}.target_modules")
        options.put("train.lora.targets", lora_targets(names or ["all"]), targets)
    options.not_modelled(f"{actor}.use_dynamic_bsz", "data.use_dynamic_bsz", why="priced with whole sequences")
    options.ignore(*_OTHER_ROLES, *(key for key in options.entries if key.endswith(_PARKED)))
    return [options.finish()]


def _fsdp(options: Options, model: str, actor: str, fsdp: str) -> None:
    options.found.note("verl's FSDP engine is planned as transformers")
    options.found.state("software.framework", "transformers", f"{actor}.strategy")
    reshards, checkpoints = f"{fsdp}.reshard_after_forward", f"{model}.enable_gradient_checkpointing"
    options.put("layout.zero", 3 if options.flag(reshards, otherwise=True) else 2, reshards)
    options.put("layout.shard_size", options.size(f"{fsdp}.fsdp_size"), f"{fsdp}.fsdp_size")
    options.put("layout.recompute", "full" if options.flag(checkpoints, otherwise=True) else "none", checkpoints)
    put_offload(options, options.flag(f"{fsdp}.offload_policy"), f"{fsdp}.offload_policy")
    ulysses = [f"{within}ulysses_sequence_parallel_size" for within in (f"{actor}.", f"{fsdp}.", "")]
    if options.put_count("layout.cp", *ulysses) > 1:
        options.not_modelled(*ulysses, why="priced as cp that gathers keys and values")
    options.put("software.fused_loss", options.flag(f"{model}.use_fused_kernels"), f"{model}.use_fused_kernels")
    put_routing(options, "moe_force_load_balance")


def _actor_batch(options: Options) -> None:
    options.found.not_modelled("the rollouts, and the reference, critic and reward models: only the update is priced")
    lengths = ("data.max_response_length", "data.max_prompt_length")
    options.put("train.seq_len", sum(options.count(key, otherwise=512) for key in lengths), *lengths)
    prompts, samples = f"{_ROOT}.actor.ppo_mini_batch_size", f"{_ROOT}.rollout.n"
    batch = options.count(prompts, otherwise=256) * options.count(samples)
    options.put("train.global_batch_size", batch, prompts, samples)
    options.put_count("layout.micro_batch_size", f"{_ROOT}.actor.ppo_micro_batch_size_per_gpu")


def _supervised_batch(options: Options) -> None:
    options.put_count("train.seq_len", "data.max_length", otherwise=1024)
    options.put_count("train.global_batch_size", "data.train_batch_size", otherwise=256)
    options.put_count("layout.micro_batch_size", "data.micro_batch_size_per_gpu", otherwise=4)
