"""The arguments that change memory or time, and that no key of a job holds."""

import re
from collections.abc import Iterator
from typing import Any

from ..findings import Basis, Known
from .arguments import Arguments
from .software import has_own_layers

# A dump or a config has every argument, so only those that are known to matter are listed: when they are on, ...
_OFF_BY_DEFAULT = """
    activation_func_fp8_input_store apply_residual_connection_post_layernorm attn_logit_softcapping batch_invariant_mode
    checkpoint_in_cpu cpu_offloading ddp_bucket_size ddp_num_buckets ddp_reduce_scatter_with_fp32_accumulation
    defer_embedding_wgrad_compute deterministic_mode disable_bf16_reduced_precision_matmul disable_jit_fuser
    distribute_checkpointed_activations distribute_saved_activations dynamic_context_parallel empty_unused_memory_level
    first_last_layers_bf16 fp16_lm_cross_entropy fp32_residual_connection fp8_dot_product_attention
    fp8_multi_head_attention fp8_output_proj freeze_all_layers fsdp_double_buffer heterogeneous_layers_config_path
    hierarchical_context_parallel_sizes hybrid_context_parallel keep_fp8_transpose_cache log_params_norm
    microbatch_group_size_per_vp_stage moe_router_padding_for_fp8
    moe_router_padding_for_quantization moe_shared_expert_overlap moe_shortcut_connection moe_use_legacy_grouped_gemm
    mtp_standalone mtp_use_repeated_layer nccl_ub overlap_param_gather_with_optimizer_step partition_activations profile
    qk_clip rampup_batch_size record_memory_history reuse_grad_buf_for_mxfp8_param_ag sequence_packing_scheduler
    standalone_embedding_stage step_batch_size_schedule symmetric_ar_type te_precision_config_file
    timing_log_level use_ring_exchange_p2p use_sharp wide_residual_num_streams yaml_cfg
""".split()  # noqa: SIM905
# ... or off.
_ON_BY_DEFAULT = ("fp8_wgrad", "masked_softmax_fusion", "bias_swiglu_fusion")
_PACKING = ("reset_attention_mask", "use_packed_seq_params")
# On a command line every other flag is listed, but for these.
_IDLE = re.compile(
    r"(?:no_|disable_)?(?:lr|min_lr|decoupled|adam|sgd|muon|weight_decay|(?:start|end)_weight|clip_grad|seed|save|load"
    r"|eval|log_(?!params)|logging|tensorboard|wandb|one_logger|enable_one|data(?!_parallel_sh)|(?:train|valid|test)_data"
    r"|split$|mock_data|num_workers|num_dataset|mmap|vocab_file|merge_file|tokenizer|tiktoken|patch_tok|trust_remote|ckpt"
    r"|dist_ckpt|use_dist_ckpt|auto_detect|async_save|exit|finetune|pretrained|override_|use_checkpoint|distributed_(?:b|t)"
    r"|init_method|(?:initial_|min_)?loss_scale|hysteresis|eod_mask|reset_position|use_mcore|use_cpu_init|initialization"
    r"|manual_gc|check_|rerun|local_rank|te_rng|spec$|moe_grouped_gemm|moe_(?:z_loss|router_bias_up|per_layer|token_drop)"
    r"|mtp_loss_scal|fp8_(?:amax|margin|interval)|apply_query_key|query_key_layer|dsa_indexer_|calculate_per|timing_log_o"
    r"|enable_experimental|DDP_impl|make_vocab|extra_vocab|max_padding|train_mode|dataset|barrier_with|fp32_allreduce"
    r"|pipeline_parallel$|async_tensor|enable_expert_tensor|gloo|warmup|attention_softmax|ddp_average|position_embedding$"
    r"|profile_|use_mpi|use_z_loss|create_attention_mask)"
)
_OFF: tuple[object, ...] = (None, False, 0, "None", "False", "false", "0", "", "[]", [])


def list_unmodelled(args: Arguments) -> None:
    for name, value in args.others.items():
        is_on = value not in _OFF
        if name in _PACKING:
            if is_on:
                _packing(args, name)
        elif args.origin == "flags":
            if not _IDLE.match(name) and (is_on or name not in _OFF_BY_DEFAULT):
                args.found.not_modelled(_as_written(args, name, value))
        elif name in (_OFF_BY_DEFAULT if is_on else _ON_BY_DEFAULT) and value not in (None, "None"):
            args.found.not_modelled(_as_written(args, name, value))
    if args.get("dataloader_inter_document_masking"):
        _packing(args, "dataloader_inter_document_masking")
    for text in _other_than_priced(args):
        args.found.not_modelled(text)


def _packing(args: Arguments, name: str) -> None:
    def unless_given(_: Known) -> None:
        """It is asked only if nothing surer states the length."""
        args.found.not_modelled(f"{args.source(name)}: give the documents' length with --set train.mean_document_len=N")

    args.found.later("train.mean_document_len", unless_given, args.source(name), Basis.DEFAULT)


def _as_written(args: Arguments, name: str, value: Any) -> str:
    words = " ".join(map(str, value)) if isinstance(value, list) else str(value)
    return args.source(name) if words == "True" else f"{args.source(name)} {words}"


def _other_than_priced(args: Arguments) -> Iterator[str]:
    """An estimate assumes the flags that its export would have."""

    def absent(name: str) -> str:
        return f"the absence of {args.source(name)}"

    sharded, experts = args.get("use_distributed_optimizer"), args.get("num_experts") not in (None, 0, 1)
    if args.get("deepspeed"):
        yield "DeepSpeed's engine under Megatron's layers, priced as Megatron's own"
    elif has_own_layers(args):
        yield "Megatron's local layers, priced as Transformer Engine's"
    if sharded and args.get("overlap_grad_reduce") and args.get("overlap_param_gather") is False:
        yield absent("overlap_param_gather")
    plain_adam = args.get("optimizer") == "adam" and not args.get("optimizer_cpu_offload")
    if (
        sharded
        and plain_adam
        and args.get("megatron_fsdp_main_params_dtype") == "fp32"
        and args.get("fp8")
        and args.get("fp8_param_gather") is False
    ):
        yield absent("fp8_param_gather")
    if experts and args.get("moe_permute_fusion") is False and not args.get("deepspeed"):
        yield absent("moe_permute_fusion")
    if experts and (args.others.get("moe_grouped_gemm") in (False, "False") or "no_moe_grouped_gemm" in args.others):
        yield "experts without a grouped GEMM"
    if args.get("gradient_accumulation_fusion") is False and not args.get("use_megatron_fsdp"):
        yield args.source("gradient_accumulation_fusion")
    rotates = args.get("position_embedding_type") == "rope" and not args.get("dsa_indexer_topk")
    if rotates and args.get("apply_rope_fusion") is False:
        yield args.source("apply_rope_fusion")
    if args.get("use_torch_fsdp2"):
        yield f"{args.source('use_torch_fsdp2')}, priced as Megatron's FSDP"
    if args.get("delay_wgrad_compute") and not args.get("overlap_moe_expert_parallel_comm"):
        yield args.source("delay_wgrad_compute")
    if args.get("use_transformer_engine_op_fuser") and not experts:
        yield args.source("use_transformer_engine_op_fuser")
