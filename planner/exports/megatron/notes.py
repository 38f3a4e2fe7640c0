"""What the flags cannot say, and the user must do or know for the plan to hold."""

from collections.abc import Iterator

from ....models.frameworks.megatron_layers import is_sparse
from ....models.frameworks.megatron_settings import (
    FLEX_DISPATCHERS,
    graphed_modules,
    offloaded_layers,
    offloaded_modules,
    recomputed_modules,
)
from ....models.frameworks.stack import Features
from ....models.jobs.job import Lora
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload


def lora_note(lora: Lora) -> str:
    return (
        "train.lora launches only through Megatron-Bridge: Megatron-LM has no adapters, and with these flags alone "
        f"trains every weight. Carry them into a Bridge recipe with LoRA of rank {lora.rank} "
        f"(targets: {', '.join(lora.targets)})."
    )


def plan_notes(workload: Workload, layout: Layout, features: Features) -> Iterator[str]:
    stack = workload.stack
    if stack.style.loss == "fused":
        yield (
            "software.loss_kernel: te launches only through Megatron-Bridge: pretrain_gpt.py refuses it with "
            "Transformer Engine before 2.19. Otherwise search again with `native`, which needs more memory."
        )
    yield from _packages(workload, features)
    if workload.model.experts and stack.routing == "balanced":
        yield "The plan assumes even routing. --moe-router-force-load-balancing forces it, for benchmarks only."
    if stack.optimizer.state_dtype == "int8":
        yield "Megatron's 8-bit moments are fp8, with one scale for each tensor."
    if stack.mean_document_len:
        yield f"Your data's documents set the masks. The plan assumes {stack.mean_document_len} tokens each on average."
    yield from _approximations(workload, layout, features)


def _packages(workload: Workload, features: Features) -> Iterator[str]:
    stack = workload.stack
    if features.dispatcher in FLEX_DISPATCHERS:
        branch = ", from its hybrid-ep branch" if features.dispatcher == "hybridep" else ""
        yield f"Install DeepEP{branch}: the plan assumes its dispatcher."
    if stack.style.fused_attention and stack.style.attention_kernel != "vendor":
        yield "Install flash-attn: the plan assumes its attention kernels."
    if workload.model.mamba2:
        yield "Install mamba-ssm and causal-conv1d: Megatron takes Mamba-2's kernels from them."
    if workload.model.gated_delta:
        yield "Install flash-linear-attention: Megatron takes Gated DeltaNet's kernels from it."
    if is_sparse(workload.model.attention):
        yield "Install fast-hadamard-transform for the indexer, and the kernels that --dsa-kernel-backend names."
    if stack.optimizer.name == "muon":
        yield "Install emerging-optimizers: Megatron takes Muon from it."


def _approximations(workload: Workload, layout: Layout, features: Features) -> Iterator[str]:
    stack, model, selective = workload.stack, workload.model, layout.recompute == "selective"
    if layers := offloaded_layers(stack, model):
        share = f"the plan's share of {stack.offload.activations}"
        yield f"Megatron offloads whole layers, and never the last: {layers} of {model.num_layers} stand for {share}."
    offloaded = stack.offload.activations if isinstance(stack.offload.activations, tuple) else ()
    named = {*offloaded, *(stack.recompute_modules if selective else ())}
    if absent := named - {*offloaded_modules(stack, model), *recomputed_modules(stack, model)}:
        yield f"The model has no {', '.join(sorted(absent))} to recompute or offload, so the flags leave that out."
    eager = [module for module, captured in graphed_modules(stack, model, selective).items() if not captured]
    if eager and features.cuda_graphs == "partial":
        yield f"CUDA graphs cannot capture {', '.join(eager)} here, so the host launches more than the plan assumes."
