"""Megatron-LM's command-line flags, as at commit d98e8a6 (core 0.20)."""

import shlex
from collections.abc import Iterable, Iterator
from itertools import count

from ...models.architecture import Architecture
from ...models.frameworks.megatron import Megatron
from ...models.layout import Layout
from ...models.memory.parameters import vocabulary_rows
from ...models.workload import Workload
from .common import Written, environment_note, missing_features_note, torchrun, unusual_features

Flag = tuple[object, ...]  # a name, then its values

DROPOUT = 0.1  # what GPT-2 and BERT use; any rate above zero costs the same
RECOMPUTE_MODULES = {
    "core_attention": "core_attn",
    "latent_up": "mla_up_proj",
    "norm": "layernorm",
    "expert_activation": "moe_act",
}
FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}


def write(workload: Workload, layout: Layout) -> Written:
    flags = [
        *_shape(workload, layout),
        *_attention(workload.model),
        *_experts(workload, layout),
        *_batch(workload, layout),
        *_degrees(layout),
        *_stages(workload.model, layout),
        *_sharding(layout),
        *_recompute(workload, layout),
        *_precision(workload, layout),
        *_kernels(workload),
        *_cuda_graphs(workload, layout),
        *_overlap(workload, layout),
    ]
    # One line, so that it can be pasted after a command as well as read by xargs.
    text = shlex.join(str(word) for flag in flags for word in flag)
    return Written(f"{text}\n", list(_notes(workload, layout)))


def _shape(workload: Workload, layout: Layout) -> Iterator[Flag]:
    model = workload.model
    yield "--num-layers", model.num_layers
    yield "--hidden-size", model.hidden_size
    yield "--ffn-hidden-size", model.mlp_size
    yield "--vocab-size", model.vocab_size
    yield "--padded-vocab-size", vocabulary_rows(workload, layout.tp) * layout.tp  # or the tokenizer's size would count
    positions = "learned_absolute" if model.learned_positions else "rope" if model.attention.rotary else "none"
    yield "--position-embedding-type", positions
    yield "--max-position-embeddings", max(model.learned_positions or model.max_positions or 0, workload.train.seq_len)
    yield "--normalization", "LayerNorm" if model.norm == "layer" else "RMSNorm"
    if model.activation == "clamped_silu":
        yield from (("--quick-geglu",), ("--glu-linear-offset", 1.0), ("--activation-func-clamp-value", 7.0))
    elif model.gated_mlp:
        yield ("--swiglu",) if model.activation == "silu" else ("--quick-geglu",)
    elif model.activation == "relu2":
        yield ("--squared-relu",)
    if not _linear_bias(model):
        yield ("--disable-bias-linear",)
    if not model.tied_embeddings:
        yield ("--untie-embeddings-and-output-weights",)
    yield "--hidden-dropout", DROPOUT if model.residual_dropout else 0.0
    if model.mtp_layers:
        yield "--mtp-num-layers", model.mtp_layers


def _linear_bias(model: Architecture) -> bool:
    """One switch gives every linear layer a bias."""
    return model.mlp_bias or bool(model.experts and model.experts.bias)


def _attention(model: Architecture) -> Iterator[Flag]:
    attention = model.attention
    yield "--num-attention-heads", attention.num_heads
    yield "--kv-channels", attention.value_dim
    if latent := attention.latent:
        yield ("--multi-latent-attention",)
        if latent.query_rank:
            yield "--q-lora-rank", latent.query_rank
        yield "--kv-lora-rank", latent.kv_rank
        yield "--qk-head-dim", attention.head_dim - latent.rope_dim
        yield "--qk-pos-emb-head-dim", latent.rope_dim
        yield "--v-head-dim", latent.value_dim
    elif attention.num_kv_heads != attention.num_heads:
        yield from (("--group-query-attention",), ("--num-query-groups", attention.num_kv_heads))
    if attention.latent or attention.qk_norm == "head":  # under MLA, it adds the norms of the two latents
        yield ("--qk-layernorm",)
    elif attention.qk_norm == "unweighted":
        yield ("--qk-l2-norm",)
    if attention.qkv_bias and not _linear_bias(model):
        yield ("--add-qkv-bias",)
    if attention.sinks:
        yield "--softmax-type", "learnable"
    if windows := [layer.window for layer in model.layers if layer.window]:
        yield "--window-size", f"{max(windows) - 1},0"  # keys to the left and right of the query's own
        if len(windows) < model.num_layers:
            yield "--window-attn-skip-freq", _pattern(bool(layer.window) for layer in model.layers)
    yield "--attention-dropout", DROPOUT if attention.dropout else 0.0


def _pattern(per_layer: Iterable[bool]) -> str:
    return f"[{','.join(str(int(flag)) for flag in per_layer)}]"


def _experts(workload: Workload, layout: Layout) -> Iterator[Flag]:
    model = workload.model
    if not (experts := model.experts):
        return
    yield "--num-experts", experts.count
    yield "--moe-router-topk", experts.top_k
    yield "--moe-ffn-hidden-size", experts.mlp_size
    is_moe = [layer.moe for layer in model.layers]
    yield "--moe-layer-freq", 1 if all(is_moe) else _pattern(is_moe)
    if experts.top_k == 1:  # a softmax over one chosen score would leave the router without a gradient
        yield ("--moe-router-pre-softmax",)
    if experts.groups > 1:
        yield from (("--moe-router-num-groups", experts.groups), ("--moe-router-group-topk", experts.top_groups))
    if experts.shared_mlp_size:
        yield "--moe-shared-expert-intermediate-size", experts.shared_mlp_size
    if experts.shared_gate:
        yield ("--moe-shared-expert-gate",)
    if workload.software.routing == "capacity":
        yield "--moe-expert-capacity-factor", 1.0
    yield from (("--moe-grouped-gemm",), ("--moe-permute-fusion",))
    if _uses_deepep(workload, layout):
        backend = "hybridep" if workload.gpu.gpus_per_node > 8 else "deepep"  # plain DeepEP knows nodes of eight
        yield from (("--moe-token-dispatcher-type", "flex"), ("--moe-flex-dispatcher-backend", backend))
        yield "--moe-router-dtype", "fp32"  # the only one that DeepEP sends
    else:
        yield "--moe-token-dispatcher-type", "alltoall"


def _uses_deepep(workload: Workload, layout: Layout) -> bool:
    return workload.style.deduplicates_dispatch and layout.ep > 1


def _batch(workload: Workload, layout: Layout) -> Iterator[Flag]:
    yield "--seq-length", workload.train.seq_len
    yield "--micro-batch-size", layout.micro_batch_size
    yield "--global-batch-size", workload.train.global_batch_size
    if steps := workload.train.total_steps:
        yield "--train-iters", steps


def _degrees(layout: Layout) -> Iterator[Flag]:
    yield "--tensor-model-parallel-size", layout.tp
    yield "--pipeline-model-parallel-size", layout.pp
    yield "--context-parallel-size", layout.cp
    yield "--expert-model-parallel-size", layout.ep
    yield "--expert-tensor-parallel-size", layout.etp  # Megatron's default is tp
    if layout.sequence_parallel:
        yield ("--sequence-parallel",)


def _stages(model: Architecture, layout: Layout) -> Iterator[Flag]:
    if len(set(layout.stage_layers)) > 1:
        chunks = [f"t*{layers}" if layers else "" for layers in layout.stage_layers]
        yield "--pipeline-model-parallel-layout", f"E{'|'.join(chunks)}{'m' * model.mtp_layers}L"
    elif layout.vpp > 1:  # a layout string implies this count, and Megatron refuses both at once
        yield "--num-virtual-stages-per-pipeline-rank", layout.vpp


def _sharding(layout: Layout) -> Iterator[Flag]:
    if layout.zero == 0:
        return
    yield ("--use-distributed-optimizer",)
    if (replicas := layout.dp * layout.cp // layout.shard_size) > 1:
        yield "--num-distributed-optimizer-instances", replicas
    if layout.zero in FSDP_STRATEGIES:
        yield from (("--use-megatron-fsdp",), ("--data-parallel-sharding-strategy", FSDP_STRATEGIES[layout.zero]))
        yield from (("--ckpt-format", "fsdp_dtensor"), ("--no-gradient-accumulation-fusion",))


def _recompute(workload: Workload, layout: Layout) -> Iterator[Flag]:
    if layout.recompute == "full":
        yield from _full_recompute("uniform", 1)
    elif any(layout.recompute_layers):
        yield from _full_recompute("block", _block_size(layout))
    elif layout.recompute == "selective":
        modules = Megatron().selective_modules(workload.model, workload.software)
        yield "--recompute-granularity", "selective"
        yield "--recompute-modules", *(RECOMPUTE_MODULES[module] for module in modules)


def _full_recompute(method: str, layers: int) -> list[Flag]:
    return [("--recompute-granularity", "full"), ("--recompute-method", method), ("--recompute-num-layers", layers)]


def _block_size(layout: Layout) -> int:
    """The `block` method recomputes this many layers of every chunk. A launch rule ensures that one size fits."""
    wanted = sum(layout.recompute_layers)
    return next(size for size in count(1) if sum(min(size, layers) for layers in layout.stage_layers) >= wanted)


def _precision(workload: Workload, layout: Layout) -> Iterator[Flag]:
    precision = workload.train.precision
    if precision == "fp16":
        yield ("--fp16",)
    elif precision != "fp32":
        yield from (("--bf16",), ("--accumulate-allreduce-grads-in-fp32",))
    if precision == "fp8":  # the default, delayed scaling, cannot recompute norms and activations
        yield from (("--fp8-format", "hybrid"), ("--fp8-recipe", "tensorwise"))
        if layout.zero:  # no bf16 copy of the weights is kept
            yield ("--fp8-param-gather",)


def _kernels(workload: Workload) -> Iterator[Flag]:
    yield "--transformer-impl", "transformer_engine"
    if workload.software.attention == "unfused":
        yield "--attention-backend", "unfused"
    else:
        # Never `auto`, which falls back to unfused attention without a word. `fused` is cuDNN.
        attention = workload.model.attention
        cudnn = workload.gpu.generation in ("hopper", "blackwell") or attention.latent or attention.sinks
        yield "--attention-backend", "fused" if cudnn else "flash"
        yield ("--no-create-attention-mask-in-dataloader",)
    if workload.software.fused_loss:
        yield from (("--cross-entropy-loss-fusion",), ("--cross-entropy-fusion-impl", "te"))


def _assumes_graphs(workload: Workload) -> bool:
    return workload.style.graphs_moe and workload.model.experts is not None


def _has_graphs(workload: Workload, layout: Layout) -> bool:
    recomputes_layers = layout.recompute == "full" or any(layout.recompute_layers)
    return _assumes_graphs(workload) and not recomputes_layers and layout.zero not in FSDP_STRATEGIES


def _cuda_graphs(workload: Workload, layout: Layout) -> Iterator[Flag]:
    if _has_graphs(workload, layout):
        waits_for_host = workload.software.routing == "capacity" and not _uses_deepep(workload, layout)
        yield from (("--cuda-graph-impl", "transformer_engine"), ("--te-rng-tracker",))
        yield "--cuda-graph-scope", "attn", "moe_router", *(() if waits_for_host else ("moe_preprocess",))


def _overlap(workload: Workload, layout: Layout) -> Iterator[Flag]:
    software = workload.software
    if software.dp_overlap:
        yield ("--overlap-grad-reduce",)
        if layout.zero:
            yield ("--overlap-param-gather",)
    if software.tp_overlap and layout.sequence_parallel:
        yield ("--tp-comm-overlap",)
    if layout.ep > 1 and workload.overlaps_experts(workload.pipeline_of(layout), layout.recompute == "full"):
        yield from (("--overlap-moe-expert-parallel-comm",), ("--delay-wgrad-compute",))


def _notes(workload: Workload, layout: Layout) -> Iterator[str]:
    model = workload.model
    yield f"Launch on {layout.num_gpus} GPUs (dp={layout.dp}): {torchrun(workload, layout)} pretrain_gpt.py FLAGS"
    yield "Add the data, tokenizer, learning rate and checkpoint flags, and the model's RoPE and norm constants."
    one_queue = layout.tp * layout.cp > 1 and layout.zero < 2 and workload.gpu.generation != "blackwell"
    variables = {"CUDA_DEVICE_MAX_CONNECTIONS=1": one_queue, "NCCL_GRAPH_REGISTER=0": _has_graphs(workload, layout)}
    yield from environment_note(workload, *(variable for variable, needed in variables.items() if needed))
    if _assumes_graphs(workload) and not _has_graphs(workload, layout):
        yield "The plan assumes CUDA graphs, which do not go with this recompute or sharding: steps may be slower."
    if _uses_deepep(workload, layout):
        yield "Install DeepEP: the plan assumes its dispatcher."
    if workload.train.precision == "fp32" and workload.software.attention == "flash":
        yield "Transformer Engine has no fused attention in fp32. Search again with software.attention: unfused."
    if model.experts:
        yield "Add the router's score function and load-balancing loss."
        if workload.software.routing == "balanced":
            yield "The plan assumes even routing. --moe-router-force-load-balancing forces it, for benchmarks only."
    exact_activations = ("silu", "clamped_silu") if model.gated_mlp else ("gelu", "gelu_tanh", "gelu_new", "relu2")
    features = unusual_features(model) | {
        f"the {model.activation} activation (GELU stands in)": model.activation not in exact_activations,
        "biases in only some linear layers": model.attention.output_bias != _linear_bias(model),
        "windows of several sizes": len({layer.window for layer in model.layers} - {None}) > 1,
    }
    yield from missing_features_note("Megatron-LM", features, "Pass a layer spec of your own with --spec.")
