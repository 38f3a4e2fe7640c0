"""The job's settings, in torchtitan's terms. Launch rules refuse those that it lacks."""

from collections.abc import Iterator
from typing import NamedTuple

from ....models.frameworks.state import gradient_bytes
from ....models.frameworks.torchtitan_settings import BLOCK_WIDTHS, PREALLOCATING_DISPATCHERS
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload

DTYPES = {2: "bfloat16", 4: "float32"}  # by bytes
DISPATCHERS = {"deepep": "DeepEPTokenDispatcher", "hybridep": "HybridEPTokenDispatcher"}
DISPATCHER_PACKAGES = {"deepep": "DeepEP 2", "hybridep": "DeepEP's hybrid-ep branch"}
QUANTIZERS = {"fp8": "MXFP8", "fp4": "NVFP4"}
USUAL_DOCUMENT_TOKENS = 512
# torchtitan's names for the graph's matrices.
_MATRICES = {
    "q_proj": ("wq",),
    "k_proj": ("wk",),
    "v_proj": ("wv",),
    "o_proj": ("wo",),
    "q_a_proj": ("wq_a",),
    "q_b_proj": ("wq_b",),
    "kv_a_proj_with_mqa": ("wkv_a",),
    "kv_b_proj": ("wkv_b",),
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "gate_proj": ("w13",),
    "up_proj": ("w13",),
    "down_proj": ("w2",),
}
_FUSED_QKV = dict.fromkeys(("q_proj", "k_proj", "v_proj"), ("wqkv",))


class Dtypes(NamedTuple):
    shards: str
    compute: str
    reduce: str
    frozen: str | None  # of a LoRA base, where it differs from `shards`
    narrow_moments: bool  # bf16, beside fp32 shards


class Dispatch(NamedTuple):
    kind: str  # the class
    tokens: int  # that one rank sends
    capacity_factor: float | None  # of the worst case. With one, it never waits for the host, and drops the excess


def dtypes_of(workload: Workload) -> Dtypes:
    stack = workload.stack
    compute = stack.style.element_bytes
    shards = 4 if stack.optimizer.master_weights else compute
    frozen = shards if not stack.lora else 4 if stack.lora.base_dtype == "fp32" else compute
    return Dtypes(
        DTYPES[shards],
        DTYPES[compute],
        DTYPES[gradient_bytes(stack, shards)],
        DTYPES[frozen] if frozen != shards else None,
        stack.optimizer.state_dtype == "bf16" and shards == 4,
    )


def dispatch_of(workload: Workload, layout: Layout) -> Dispatch | None:
    stack, experts = workload.stack, workload.model.experts
    if not experts or stack.dispatcher not in PREALLOCATING_DISPATCHERS:
        return None
    tokens = layout.micro_batch_size * workload.train.seq_len // (layout.cp * layout.tp)
    even_share = experts.top_k / (layout.ep * min(experts.count // layout.ep, experts.top_k))
    drops = stack.dispatcher == "hybridep" and stack.routing == "capacity"
    return Dispatch(DISPATCHERS[stack.dispatcher], tokens, even_share if drops else None)


def lora_modules(workload: Workload) -> list[str]:
    """The matrices that have adapters in the plan."""
    setup, attention = workload.setup, workload.model.attention
    blocks = {*setup.blocks.layers, setup.blocks.head, *[setup.blocks.mtp] * bool(workload.model.mtp_layers)}
    weights = {weight.name for block in blocks for op in setup.graph(block).ops for weight in op.weights}
    adapted = (name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A"))
    names = _MATRICES if attention.latent or attention.output_gate else _MATRICES | _FUSED_QKV
    return sorted({module for name in adapted for module in names.get(name, (name,))})


def most_documents(workload: Workload, layout: Layout) -> int:
    """In a micro-batch. The loader pads one that would hold more, so there is room for twice the mean."""
    mean = workload.train.mean_document_len
    shortest = min(USUAL_DOCUMENT_TOKENS, max(mean // 2, 1)) if mean else USUAL_DOCUMENT_TOKENS
    return max(16, layout.micro_batch_size, layout.micro_batch_size * workload.train.seq_len // shortest)


def settings_notes(workload: Workload, layout: Layout) -> Iterator[str]:
    model, stack, precision = workload.model, workload.stack, workload.train.precision
    if not stack.current_release:
        yield "The plan is priced for an earlier release. This recipe has 0.4's recompute, cp and fp8, which differ."
    if stack.style.quantized:
        yield (
            f"{QUANTIZERS[precision]} needs a nightly torchao. Routers, and matrices whose widths are not multiples of "
            f"{BLOCK_WIDTHS[precision]} on a rank, stay in bf16: the recipe logs them."
        )
    if stack.optimizer.name == "muon":
        yield "Muon trains the layers' matrices at AdamW's update size, and AdamW the rest. Both take LEARNING_RATE."
    if stack.lora:
        yield "LoRA's base is random until you give recipe() a checkpointer that loads it. Its alpha is twice its rank."
        if {"wqkv", "w13", "in_proj_q"} & set(lora_modules(workload)):
            yield "torchtitan groups some matrices unlike the plan (wqkv, w13, in_proj), and each takes one adapter."
    if dispatch := dispatch_of(workload, layout):
        yield f"The dispatcher needs {DISPATCHER_PACKAGES[stack.dispatcher]} installed."
    if dispatch and dispatch.capacity_factor:
        yield "HybridEP drops the tokens that exceed a rank's even share, as routing: capacity assumes."
    elif model.experts and stack.routing != "dropless":
        yield f"The plan assumes {stack.routing} routing. torchtitan drops no token, so loads will be uneven."
