"""The job's settings, in torchtitan's terms. Launch rules refuse those that it lacks."""

from collections.abc import Iterator
from contextlib import suppress
from pprint import pformat
from typing import Any, NamedTuple

from ....models.base.errors import InputError
from ....models.base.values import CURRENT_YEAR
from ....models.catalogue import builtin_models
from ....models.catalogue.huggingface.writer import transformers_config
from ....models.frameworks.state import gradient_bytes
from ....models.frameworks.torchtitan_settings import BLOCK_WIDTHS, PREALLOCATING_DISPATCHERS
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload
from .words import ASSUMED, DISPATCHERS, FUSED_QKV, MATRICES, QUANTIZERS

DTYPES = {2: "bfloat16", 4: "float32"}  # by bytes
DISPATCHER_PACKAGES = {"deepep": "DeepEP 2", "hybridep": "DeepEP's hybrid-ep branch"}
USUAL_DOCUMENT_TOKENS = 512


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
    names = MATRICES if attention.latent or attention.output_gate else MATRICES | FUSED_QKV
    return sorted({module for name in adapted for module in names.get(name, (name,))})


def most_documents(workload: Workload, layout: Layout) -> int:
    """In a micro-batch. The loader pads one that would hold more, so there is room for twice the mean."""
    mean = workload.train.mean_document_len
    shortest = min(USUAL_DOCUMENT_TOKENS, max(mean // 2, 1)) if mean else USUAL_DOCUMENT_TOKENS
    return max(16, layout.micro_batch_size, layout.micro_batch_size * workload.train.seq_len // shortest)


def assumptions(workload: Workload) -> str:
    """As a line of Python. The model is a built-in one's name, or a config that holds no text of the user's."""
    model, stack = workload.model, workload.stack
    assumed: dict[str, Any] = {
        "model": model.name if model in builtin_models() else None,
        "train.mean_document_len": stack.mean_document_len,
        "train.lora.base_dtype": stack.lora and stack.lora.base_dtype,
        "software.year": CURRENT_YEAR - stack.age_years if stack.age_years else None,
        "software.routing": stack.routing if model.experts else None,
        "software.dp_overlap": None if stack.dp_overlap else False,
    }
    with suppress(InputError):
        assumed["model"] = assumed["model"] or transformers_config(model)
    stated = {key: value for key, value in assumed.items() if value is not None}
    return f"{ASSUMED} = {pformat(stated, width=100, compact=True, sort_dicts=False)}"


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
