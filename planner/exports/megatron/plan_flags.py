"""The flags that say how a model is trained: its batch, its layout, and the kernels that the plan was priced with."""

from collections.abc import Iterator
from itertools import count

from ....models.architecture.model import Architecture
from ....models.frameworks.stack import Features
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload
from .words import Flag

RECOMPUTE_MODULES = {
    "core_attention": "core_attn",
    "latent_up": "mla_up_proj",
    "norm": "layernorm",
    "expert_activation": "moe_act",
}
LOSS_KERNELS = {"compiled": "native", "fused": "te"}
FSDP_STRATEGIES = {2: "optim_grads", 3: "optim_grads_params"}
# Megatron's help says `allgather`, but it hands the word to Transformer Engine, which knows only this spelling.
CP_COMM_TYPES = {"ring": "p2p", "all_to_all": "a2a", "all_gather": "all_gather"}


def plan_flags(workload: Workload, layout: Layout, features: Features) -> Iterator[Flag]:
    yield from _batch(workload, layout)
    yield from _degrees(layout)
    yield from _stages(workload.model, layout)
    yield from _sharding(workload, layout)
    yield from _recompute(workload, layout)
    yield from _precision(workload, layout)
    yield from _attention(workload, features)
    yield from _dispatch(workload, features)
    yield from _cuda_graphs(workload, features)
    yield from _overlap(workload, layout, features)
    if workload.stack.style.fused_loss:
        yield from (
            ("--cross-entropy-loss-fusion",),
            ("--cross-entropy-fusion-impl", LOSS_KERNELS[workload.stack.style.loss]),
        )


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


def _sharding(workload: Workload, layout: Layout) -> Iterator[Flag]:
    if layout.zero == 0:
        return
    yield ("--use-distributed-optimizer",)
    if (replicas := layout.dp * layout.cp // layout.shard_size) > 1:
        yield "--num-distributed-optimizer-instances", replicas
    if layout.zero in FSDP_STRATEGIES:
        yield from (("--use-megatron-fsdp",), ("--data-parallel-sharding-strategy", FSDP_STRATEGIES[layout.zero]))
        yield from (("--ckpt-format", "fsdp_dtensor"), ("--no-gradient-accumulation-fusion",))
        if workload.stack.style.unquantized == "bf16":  # FSDP ignores the usual flag, and would keep them in bf16
            yield "--megatron-fsdp-main-grads-dtype", "fp32"
    if layout.zero == 3:  # or each rank would build all of its layers whole before sharding them
        yield ("--init-model-with-meta-device",)


def _recompute(workload: Workload, layout: Layout) -> Iterator[Flag]:
    if layout.recompute == "full":
        yield from _full_recompute("uniform", 1)
    elif any(layout.recompute_layers):
        yield from _full_recompute("block", _block_size(layout))
    elif layout.recompute == "selective":
        modules = [module for module in RECOMPUTE_MODULES if module in workload.stack.selective.replayed]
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


def _attention(workload: Workload, features: Features) -> Iterator[Flag]:
    yield "--transformer-impl", "transformer_engine"
    if not workload.stack.style.fused_attention:
        yield "--attention-backend", "unfused"
        return
    # Never `auto`, which falls back to unfused attention without a word. `fused` is the vendor's: cuDNN.
    vendor = workload.stack.style.attention_kernel == "vendor" or workload.model.attention.sinks
    yield "--attention-backend", "fused" if vendor else "flash"
    yield ("--no-create-attention-mask-in-dataloader",)
    kinds = [CP_COMM_TYPES[features.cp_kind(block)] for block in workload.setup.blocks.layers]
    if set(kinds) != {"p2p"}:
        yield "--cp-comm-type", *(kinds if len(set(kinds)) > 1 else kinds[:1])


def _dispatch(workload: Workload, features: Features) -> Iterator[Flag]:
    if not workload.model.experts:
        return
    if workload.stack.routing == "capacity":
        yield "--moe-expert-capacity-factor", 1.0
    yield from (("--moe-grouped-gemm",), ("--moe-permute-fusion",), ("--moe-router-fusion",))
    if features.dispatcher == "alltoall":
        yield "--moe-token-dispatcher-type", "alltoall"
    else:
        yield from (("--moe-token-dispatcher-type", "flex"), ("--moe-flex-dispatcher-backend", features.dispatcher))
        yield "--moe-router-dtype", "fp32"  # the only one that DeepEP sends


def _cuda_graphs(workload: Workload, features: Features) -> Iterator[Flag]:
    if features.cuda_graphs != "none":
        waits_for_host = workload.stack.routing == "capacity" and features.dispatcher == "alltoall"
        yield from (("--cuda-graph-impl", "transformer_engine"), ("--te-rng-tracker",))
        yield "--cuda-graph-modules", "attn", "moe_router", *(() if waits_for_host else ("moe_preprocess",))


def _overlap(workload: Workload, layout: Layout, features: Features) -> Iterator[Flag]:
    if workload.stack.dp_overlap:
        yield ("--overlap-grad-reduce",)
        if layout.zero:
            yield ("--overlap-param-gather",)
    if features.tp_overlap:
        yield ("--tp-comm-overlap",)
    if features.ep_overlap:
        yield ("--overlap-moe-expert-parallel-comm",)
        if not (
            features.cuda_graphs != "none" and workload.model.attention.qkv_bias
        ):  # a graph cannot delay a bias's gradient
            yield ("--delay-wgrad-compute",)
