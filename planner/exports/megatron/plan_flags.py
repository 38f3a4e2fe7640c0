"""The flags that say how a model is trained: its batch, its layout, and the kernels that the plan was priced with."""

from collections.abc import Iterator

from ....models.architecture.model import Architecture
from ....models.frameworks.megatron_layers import is_sparse, needs_hybrid_model
from ....models.frameworks.megatron_settings import FLEX_DISPATCHERS, graphed_modules, offloaded_modules
from ....models.frameworks.stack import Features
from ....models.layout.layout import Layout
from ....models.layout.seating import REPLICAS_OUTERMOST
from ....models.workload.workload import Workload
from .mixer_flags import hybrid_pattern
from .saving_flags import saving_flags
from .table import BALANCED_ROUTING_TAG, FSDP_STRATEGIES, flags_for, flags_of
from .words import Flag

LOSS_KERNELS = {"compiled": "native", "fused": "te"}
RANK_CAPACITY_FACTOR = 1.5  # as in Megatron-Bridge's DeepSeek recipes. A step that overflows it is run again.


def plan_flags(workload: Workload, layout: Layout, features: Features) -> Iterator[Flag]:
    yield from _batch(workload, layout)
    yield from _degrees(workload.model, layout)
    yield from _stages(workload.model, layout)
    yield from _sharding(workload, layout)
    yield from saving_flags(workload, layout)
    yield from _attention(workload, features)
    yield from _dispatch(workload, features)
    yield from _cuda_graphs(workload, layout, features)
    yield from _overlap(workload, layout, features)
    if workload.stack.style.fused_loss:
        yield from flags_for("software.fused_loss", True)
        yield from flags_for("software.loss_kernel", LOSS_KERNELS[workload.stack.style.loss])


def _batch(workload: Workload, layout: Layout) -> Iterator[Flag]:
    yield from flags_of("train", workload.train, "seq_len")
    yield from flags_of("layout", layout, "micro_batch_size")
    yield from flags_of("train", workload.train, "global_batch_size")
    if steps := workload.train.total_steps:
        yield "--train-iters", steps


def _degrees(model: Architecture, layout: Layout) -> Iterator[Flag]:
    reordered = layout.rank_order == REPLICAS_OUTERMOST
    yield from flags_of("layout", layout, "tp", "pp", "cp", "ep")
    # That order needs as many replicas of the experts as of the rest, even where there are no experts.
    yield from flags_for("layout.etp", layout.tp * layout.cp if reordered and not model.experts else layout.etp)
    yield from flags_of("layout", layout, "sequence_parallel")
    yield from flags_for("layout.rank_order", reordered)


def _stages(model: Architecture, layout: Layout) -> Iterator[Flag]:
    if needs_hybrid_model(model):
        yield "--hybrid-layer-pattern", hybrid_pattern(model, layout.stage_layers)
    elif len(set(layout.stage_layers)) > 1:
        chunks = [f"t*{layers}" if layers else "" for layers in layout.stage_layers]
        yield "--pipeline-model-parallel-layout", f"E{'|'.join(chunks)}{'m' * model.mtp_layers}L"
    elif layout.vpp > 1:  # a layout string implies this count, and Megatron refuses both at once
        yield from flags_of("layout", layout, "vpp")


def _sharding(workload: Workload, layout: Layout) -> Iterator[Flag]:
    if layout.zero == 0:
        return
    yield ("--use-distributed-optimizer",)
    if (replicas := layout.dp * layout.cp // layout.shard_size) > 1:
        yield "--num-distributed-optimizer-instances", replicas
    if layout.zero in FSDP_STRATEGIES:
        yield from (("--use-megatron-fsdp",), ("--data-parallel-sharding-strategy", FSDP_STRATEGIES[layout.zero]))
        yield from (("--ckpt-format", "fsdp_dtensor"), ("--no-gradient-accumulation-fusion",))
    if layout.zero == 3:  # or each rank would build all of its layers whole before sharding them
        yield ("--init-model-with-meta-device",)


def _attention(workload: Workload, features: Features) -> Iterator[Flag]:
    yield "--transformer-impl", "transformer_engine"
    if workload.stack.mean_document_len:
        yield ("--dataloader-inter-document-masking",)
    style, attention = workload.stack.style, workload.model.attention
    if is_sparse(attention):
        kernels = "cudnn" if workload.gpu.generation in ("hopper", "blackwell") or attention.compressed else "tilelang"
        yield "--dsa-kernel-backend", kernels if style.fused_sparse else "none"
    if style.fused_attention:
        # Never `auto`, which falls back to unfused attention without a word. `fused` is the vendor's: cuDNN.
        yield "--attention-backend", "fused" if style.attention_kernel == "vendor" or attention.sinks else "flash"
        yield ("--no-create-attention-mask-in-dataloader",)
    else:
        yield "--attention-backend", "unfused"
    kinds = [features.cp_kind(block) for block in workload.setup.blocks.layers]
    if set(kinds) != {"ring"}:
        yield from flags_for("software.cp_kind", *(kinds if len(set(kinds)) > 1 else kinds[:1]))


def _dispatch(workload: Workload, features: Features) -> Iterator[Flag]:
    if not workload.model.experts:
        return
    if workload.stack.routing == "capacity":
        yield "--moe-expert-capacity-factor", 1.0
    elif workload.stack.routing == "balanced":
        yield "--app-tag-run-name", BALANCED_ROUTING_TAG
    yield from (("--moe-grouped-gemm",), ("--moe-permute-fusion",), ("--moe-router-fusion",))
    if features.dispatcher in FLEX_DISPATCHERS:
        yield from (("--moe-token-dispatcher-type", "flex"), ("--moe-flex-dispatcher-backend", features.dispatcher))
        yield "--moe-router-dtype", "fp32"  # the only one that DeepEP sends
    else:
        yield "--moe-token-dispatcher-type", features.dispatcher
    if "fused_group_mlp" in offloaded_modules(workload.stack, workload.model):
        yield from _fused_experts(workload.model)


def _fused_experts(model: Architecture) -> Iterator[Flag]:
    yield ("--use-transformer-engine-op-fuser",)
    if model.activation == "relu2":
        yield ("--use-fused-weighted-squared-relu",)


def _cuda_graphs(workload: Workload, layout: Layout, features: Features) -> Iterator[Flag]:
    if features.cuda_graphs == "full":
        yield from _whole_step_graph(workload)
    elif features.cuda_graphs == "partial":
        capturable = graphed_modules(workload.stack, workload.model, layout.recompute == "selective")
        modules = [module for module, captured in capturable.items() if captured]
        waits_for_host = workload.stack.routing == "capacity" and features.dispatcher == "alltoall"
        if "moe_router" in modules and not waits_for_host:
            modules.append("moe_preprocess")
        yield from (*flags_for("software.cuda_graphs", "partial"), ("--te-rng-tracker",))
        yield "--cuda-graph-modules", *modules


def _whole_step_graph(workload: Workload) -> Iterator[Flag]:
    """Nothing in the step may wait for the host: not the check for NaNs, and not the experts' row counts."""
    stack, model = workload.stack, workload.model
    yield from (*flags_for("software.cuda_graphs", "full"), ("--te-rng-tracker",))
    yield ("--no-check-for-nan-in-loss-and-grad",)
    if offloaded_modules(stack, model):
        yield "--fine-grained-offloading-max-inflight-offloads", 1
    if model.experts and stack.routing == "capacity":
        yield ("--moe-pad-expert-input-to-capacity",)
    elif model.experts:
        yield from (("--moe-expert-rank-capacity-factor", RANK_CAPACITY_FACTOR), ("--moe-paged-stash",))
        yield from _fused_experts(model)


def _overlap(workload: Workload, layout: Layout, features: Features) -> Iterator[Flag]:
    yield from flags_of("software", workload.stack, "dp_overlap")
    if workload.stack.dp_overlap and layout.zero:
        yield ("--overlap-param-gather",)
    yield from flags_of("software", features, "tp_overlap", "ep_overlap")
    if features.ep_overlap:
        # A graph of a layer delays only those gradients that a GEMM adds straight into the gradient buffer.
        by_autograd = workload.model.attention.qkv_bias or layout.zero in FSDP_STRATEGIES
        if not (features.cuda_graphs == "partial" and by_autograd):
            yield ("--delay-wgrad-compute",)
