"""Megatron-LM's arguments, with the defaults of megatron-core 0.21.0. The export writes from this table, and the
import reads by it."""

from collections.abc import Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple

from .words import Flag


class Argument(NamedTuple):
    flag: str
    usual: Any  # its default, or its type where it has none. A switch's flag gives the opposite of its default
    key: str = ""  # the job's key, or the model's field, that holds the same value
    dest: str = ""  # its name in a log's dump, where that is not the flag's
    also: tuple[str, ...] = ()  # the flags of older releases and of forks
    words: Mapping[str, str] = {}  # Megatron's word for each of ours, where they differ

    @property
    def name(self) -> str:
        return self.dest or self.flag[2:].replace("-", "_")

    @property
    def default(self) -> Any:
        return None if isinstance(self.usual, type) else self.usual

    @property
    def kind(self) -> type:
        return self.usual if isinstance(self.usual, type) else type(self.usual)


FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
# Megatron's help says `allgather`, but it hands the word to Transformer Engine, which knows only this spelling.
_CP_COMM_TYPES = {"ring": "p2p", "all_to_all": "a2a", "all_gather": "all_gather"}
# No flag says that a router is expected to balance itself. This label, which changes nothing in Megatron, does.
BALANCED_ROUTING_TAG = "planned-for-balanced-routing"
_GRAPHS = {"none": "none", "partial": "transformer_engine", "full": "full_iteration"}

_LAYOUT = (
    Argument("--seq-length", int, "train.seq_len", also=("--encoder-seq-length",)),
    Argument("--micro-batch-size", int, "layout.micro_batch_size", also=("--batch-size",)),
    Argument("--global-batch-size", int, "train.global_batch_size"),
    Argument("--train-iters", int),
    Argument("--train-samples", int),
    Argument("--tensor-model-parallel-size", 1, "layout.tp", also=("--model-parallel-size",)),
    Argument("--pipeline-model-parallel-size", 1, "layout.pp"),
    Argument("--context-parallel-size", 1, "layout.cp"),
    Argument("--expert-model-parallel-size", 1, "layout.ep", also=("--moe-expert-parallel-size",)),
    Argument("--expert-tensor-parallel-size", int, "layout.etp"),
    Argument("--sequence-parallel", False, "layout.sequence_parallel"),
    Argument(
        "--num-virtual-stages-per-pipeline-rank", int, "layout.vpp", also=("--virtual-pipeline-model-parallel-size",)
    ),
    Argument("--num-layers-per-virtual-pipeline-stage", int),
    Argument("--pipeline-model-parallel-layout", str),
    Argument("--decoder-first-pipeline-num-layers", int, also=("--num-layers-in-first-pipeline-stage",)),
    Argument("--decoder-last-pipeline-num-layers", int, also=("--num-layers-in-last-pipeline-stage",)),
    Argument("--account-for-embedding-in-pipeline-split", False),
    Argument("--account-for-loss-in-pipeline-split", False),
    Argument("--use-tp-pp-dp-mapping", False, "layout.rank_order"),
    Argument("--use-distributed-optimizer", False),
    Argument("--num-distributed-optimizer-instances", 1),
    Argument("--use-megatron-fsdp", False, also=("--use-custom-fsdp",)),
    Argument("--data-parallel-sharding-strategy", "optim_grads_params"),
    Argument("--use-torch-fsdp2", False),
    Argument("--torch-fsdp2-no-reshard-after-forward", True, dest="torch_fsdp2_reshard_after_forward"),
)
_SAVINGS = (
    Argument("--recompute-granularity", str, also=("--activations-checkpoint-granularity",)),
    Argument("--recompute-method", str, also=("--activations-checkpoint-method",)),
    Argument("--recompute-num-layers", int, also=("--activations-checkpoint-num-layers", "--checkpoint-num-layers")),
    Argument("--recompute-modules", list, "layout.recompute_modules"),
    Argument("--recompute-activations", False),
    Argument("--checkpoint-activations", False),
    Argument("--moe-layer-recompute", False),
    Argument("--bf16", False),
    Argument("--fp16", False),
    Argument("--fp8-format", str, dest="fp8"),
    Argument("--fp8-recipe", "delayed", "software.fp8_recipe"),
    Argument("--fp8-param-gather", False),
    Argument("--fp4-format", str, dest="fp4"),
    Argument("--fp4-recipe", "nvfp4"),
    Argument("--fp4-param-gather", False),
    Argument("--grad-reduce-in-bf16", False),
    Argument("--accumulate-allreduce-grads-in-fp32", False),
    Argument("--main-grads-dtype", "fp32"),
    Argument("--megatron-fsdp-main-grads-dtype", "auto"),
    Argument("--megatron-fsdp-main-params-dtype", "fp32"),
    Argument("--optimizer", "adam", "train.optimizer"),
    Argument("--layer-wise-param-layout", "padded"),
    Argument("--use-precision-aware-optimizer", False),
    Argument("--exp-avg-dtype", "fp32", "train.optimizer_state_dtype", words={"int8": "fp8"}),
    Argument("--exp-avg-sq-dtype", "fp32"),
    Argument("--optimizer-cpu-offload", False, also=("--cpu-optimizer",)),
    Argument("--optimizer-offload-fraction", 1.0, "layout.offload.optimizer"),
    Argument("--overlap-cpu-optimizer-d2h-h2d", False),
    Argument("--cpu-offloading-num-layers", 0),
    Argument("--fine-grained-activation-offloading", False),
    Argument("--fine-grained-offloading-max-inflight-offloads", int),
    Argument("--offload-modules", list, "layout.offload.activations"),
    Argument("--init-model-with-meta-device", False),
)
_KERNELS = (
    Argument("--transformer-impl", "transformer_engine"),
    Argument("--attention-backend", "auto"),
    Argument("--use-flash-attn", False, also=tuple(f"--use-flash-attn-{kind}" for kind in ("v1", "v2", "triton"))),
    Argument("--no-create-attention-mask-in-dataloader", True, dest="create_attention_mask_in_dataloader"),
    Argument("--dataloader-inter-document-masking", False),
    Argument("--dsa-kernel-backend", str),
    Argument("--cp-comm-type", ["p2p"], "software.cp_kind", words=_CP_COMM_TYPES),
    Argument("--cross-entropy-loss-fusion", False, "software.fused_loss"),
    Argument("--cross-entropy-fusion-impl", "native", "software.loss_kernel"),
    Argument("--overlap-grad-reduce", False, "software.dp_overlap"),
    Argument("--overlap-param-gather", False),
    Argument("--tp-comm-overlap", False, "software.tp_overlap"),
    Argument("--overlap-moe-expert-parallel-comm", False, "software.ep_overlap"),
    Argument("--delay-wgrad-compute", False),
    Argument("--no-gradient-accumulation-fusion", True, dest="gradient_accumulation_fusion"),
    Argument("--no-bias-gelu-fusion", True, dest="bias_gelu_fusion"),
    Argument("--no-bias-dropout-fusion", True, dest="bias_dropout_fusion"),
    Argument("--no-rope-fusion", True, dest="apply_rope_fusion"),
    Argument("--cuda-graph-impl", "none", "software.cuda_graphs", words=_GRAPHS),
    Argument("--cuda-graph-modules", list, also=("--cuda-graph-scope",)),
    Argument("--enable-cuda-graph", False),
    Argument("--external-cuda-graph", False),
    Argument("--moe-token-dispatcher-type", "alltoall"),
    Argument("--moe-flex-dispatcher-backend", "deepep"),
    Argument("--moe-expert-capacity-factor", float, also=("--moe-train-capacity-factor",)),
    Argument("--moe-pad-expert-input-to-capacity", False),
    Argument("--moe-expert-rank-capacity-factor", float),
    Argument("--moe-router-force-load-balancing", False),
    Argument("--app-tag-run-name", str),
    Argument("--moe-paged-stash", False),
    Argument("--moe-permute-fusion", False),
    Argument("--moe-router-fusion", False),
    Argument("--use-transformer-engine-op-fuser", False),
    Argument("--use-fused-weighted-squared-relu", False),
    Argument("--use-fused-mhc", False),
)
_SHAPE = (
    Argument("--num-layers", int, also=("--encoder-num-layers",)),
    Argument("--hybrid-layer-pattern", str, also=("--hybrid-override-pattern",)),
    Argument("--hidden-size", int, "model.hidden_size"),
    Argument("--ffn-hidden-size", int, "model.mlp_size"),
    Argument("--vocab-size", int, "model.vocab_size"),
    Argument("--padded-vocab-size", int),
    Argument("--make-vocab-size-divisible-by", 128),
    Argument("--tokenizer-type", str),
    Argument("--tokenizer-model", str, also=("--tokenizer-name-or-path",)),
    Argument("--max-position-embeddings", int),
    Argument("--normalization", "LayerNorm"),
    Argument("--norm-epsilon", 1e-5, "numerics.norm_epsilon", dest="layernorm_epsilon"),
    Argument("--apply-layernorm-1p", False, "numerics.zero_centered_norm", dest="layernorm_zero_centered_gamma"),
    Argument("--disable-bias-linear", True, "attention.output_bias", dest="add_bias_linear"),
    Argument("--untie-embeddings-and-output-weights", False),
    Argument("--init-method-std", 0.02, "numerics.init_std"),
    Argument("--hidden-dropout", 0.1, "numerics.residual_dropout"),
    Argument("--mtp-num-layers", int, "model.mtp_layers"),
    Argument("--swiglu", False),
    Argument("--quick-geglu", False),
    Argument("--squared-relu", False),
    Argument("--glu-linear-offset", 0.0),
    Argument("--activation-func-clamp-value", float, "numerics.swiglu_limit"),
    Argument("--position-embedding-type", "learned_absolute"),
    Argument("--use-rotary-position-embeddings", False),
    Argument("--no-position-embedding", True, dest="add_position_embedding"),
    Argument("--rotary-base", 10000.0, also=("--rope-theta",)),
    Argument("--rotary-percent", 1.0),
    Argument("--rotary-interleaved", False),
    Argument("--rope-type", str),
    Argument("--use-rope-scaling", False),
    Argument("--rope-scaling-factor", 8.0),
    Argument("--rotary-seq-len-interpolation-factor", int),
    Argument("--rotary-scaling-factor", 1.0),
    Argument("--mscale", 1.0),
    Argument("--mscale-all-dim", 0.0),
    Argument("--original-max-position-embeddings", 4096),
    Argument("--yarn-original-max-position-embeddings", int),
    Argument("--yarn-beta-fast", float),
    Argument("--yarn-beta-slow", float),
    Argument("--no-yarn-correction-range-round-to-int", True, dest="yarn_correction_range_round_to_int"),
    Argument("--no-rope-freq", str),
)
_ATTENTION = (
    Argument("--num-attention-heads", int, "attention.num_heads"),
    Argument("--kv-channels", int),
    Argument("--attention-dropout", 0.1, "numerics.attention_dropout"),
    Argument("--attention-output-gate", False, "attention.output_gate"),
    Argument("--group-query-attention", False),
    Argument("--num-query-groups", 1),
    Argument("--qk-layernorm", False),
    Argument("--qk-l2-norm", False),
    Argument("--add-qkv-bias", False),
    Argument("--softmax-type", "vanilla"),
    Argument("--attention-softmax-in-fp32", False, "numerics.fp32_attention_scores"),
    Argument("--window-size", str),
    Argument("--window-attn-skip-freq", str),
    Argument("--multi-latent-attention", False),
    Argument("--q-lora-rank", int, "latent.query_rank"),
    Argument("--kv-lora-rank", 32, "latent.kv_rank"),
    Argument("--qk-head-dim", 128, also=("--qk-nope-head-dim",)),
    Argument("--qk-pos-emb-head-dim", 64, "latent.rope_dim", also=("--qk-rope-head-dim",)),
    Argument("--v-head-dim", 128, "latent.value_dim"),
    Argument("--experimental-attention-variant", str, also=("--linear-attention-type",)),
    Argument("--dsa-indexer-n-heads", int, "indexer.heads"),
    Argument("--dsa-indexer-head-dim", int, "indexer.head_dim"),
    Argument("--dsa-indexer-topk", int, "indexer.top_k"),
    Argument("--dsa-indexer-skip-topk-offset", 0),
    Argument("--dsa-indexer-topk-freq", 1),
    Argument("--output-projection-groups", 8, "compressed.output_groups"),
    Argument("--output-projection-lora-rank", 1024, "compressed.output_rank"),
    Argument("--csa-window-size", 128),
    Argument("--csa-compress-rotary-base", 40000.0),
)
_MIXERS = (
    Argument("--mamba-num-heads", int, "mamba2.heads"),
    Argument("--mamba-head-dim", 64, "mamba2.head_dim"),
    Argument("--mamba-state-dim", 128, "mamba2.state_size"),
    Argument("--mamba-num-groups", 8, "mamba2.groups"),
    Argument("--linear-attention-freq", str),
    Argument("--linear-num-key-heads", 16, "gated_delta.key_heads"),
    Argument("--linear-num-value-heads", 32, "gated_delta.value_heads"),
    Argument("--linear-key-head-dim", 128, "gated_delta.key_dim"),
    Argument("--linear-value-head-dim", 128, "gated_delta.value_dim"),
    Argument("--linear-conv-kernel-dim", 4, "gated_delta.conv_kernel"),
    Argument("--enable-mhc-connections", False),
    Argument("--mhc-num-residual-streams", 4, "hyper_connections.streams"),
    Argument("--mhc-sinkhorn-iterations", 20, "hyper_connections.sinkhorn_iterations"),
)
_EXPERTS = (
    Argument("--num-experts", int, "experts.count", also=("--num-moe-experts",)),
    Argument("--moe-router-topk", 2, "experts.top_k"),
    Argument("--moe-ffn-hidden-size", int, "experts.mlp_size"),
    Argument("--moe-layer-freq", "1"),
    Argument("--moe-latent-size", int, "experts.latent_size"),
    Argument("--moe-num-hash-layers", 0),
    Argument("--moe-router-num-groups", int, "experts.groups"),
    Argument("--moe-router-group-topk", int, "experts.top_groups"),
    Argument("--moe-shared-expert-intermediate-size", int, "experts.shared_mlp_size"),
    Argument("--moe-shared-expert-gate", False, "experts.shared_gate"),
    Argument("--moe-router-score-function", "softmax", "router.score"),
    Argument("--moe-router-pre-softmax", False),
    Argument("--moe-router-topk-scaling-factor", float, "router.scale"),
    Argument("--moe-router-enable-expert-bias", False, "router.balancing_bias"),
    Argument("--moe-apply-probs-on-input", False, "router.weights_inputs"),
    Argument("--moe-router-dtype", str),
    Argument("--moe-input-jitter-eps", float, "router.jitter"),
    Argument("--moe-router-load-balancing-type", ["aux_loss"]),
    Argument("--moe-aux-loss-coeff", 0.0, "router.aux_loss_coefficient"),
)
ARGUMENTS = (*_LAYOUT, *_SAVINGS, *_KERNELS, *_SHAPE, *_ATTENTION, *_MIXERS, *_EXPERTS)
BY_KEY = {argument.key: argument for argument in ARGUMENTS if argument.key}


def flags_for(key: str, *values: Any) -> Iterator[Flag]:
    """The flag that gives a key its value, or its list of values. None, and a switch at its default, have none."""
    argument = BY_KEY[key]
    if argument.kind is bool:
        if bool(values[0]) != argument.default:
            yield (argument.flag,)
    elif None not in values:
        yield argument.flag, *(argument.words.get(value, value) for value in values)


def flags_of(section: str, holder: object, *fields: str) -> Iterator[Flag]:
    """The flags of these fields of a part of a job or a model; by default, of all that the table has."""
    for field in fields or arguments_of(section):
        yield from flags_for(f"{section}.{field}", attrgetter(field)(holder))


def arguments_of(section: str) -> dict[str, Argument]:
    """By field."""
    return {key.partition(".")[2]: argument for key, argument in BY_KEY.items() if key.startswith(f"{section}.")}
