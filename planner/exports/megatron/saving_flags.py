"""The flags that save memory: low precision, the optimizer's state, recompute and offload."""

from collections.abc import Iterator
from itertools import count

from ....models.frameworks.distributed_optimizer import gathers_quantized
from ....models.frameworks.megatron_layers import needs_hybrid_model
from ....models.frameworks.megatron_settings import (
    offloaded_layers,
    offloaded_modules,
    recomputed_modules,
)
from ....models.frameworks.stack import Stack
from ....models.layout.layout import Layout
from ....models.workload.workload import Workload
from .mixer_flags import symbols
from .table import FSDP_STRATEGIES, flags_for, flags_of
from .words import Flag


def saving_flags(workload: Workload, layout: Layout) -> Iterator[Flag]:
    yield from _recompute(workload, layout)
    yield from _precision(workload.stack, layout.zero)
    yield from _gradients(workload.stack, layout.zero)
    yield from _optimizer(workload.stack, layout.zero)
    if layers := offloaded_layers(workload.stack, workload.model):
        yield "--cpu-offloading-num-layers", layers
    if modules := offloaded_modules(workload.stack, workload.model):
        yield from (("--fine-grained-activation-offloading",), *flags_for("layout.offload.activations", *modules))


def _recompute(workload: Workload, layout: Layout) -> Iterator[Flag]:
    model = workload.model
    each = len(symbols(model, model.layers[0])) if needs_hybrid_model(model) else 1  # of Megatron's layers
    if layout.recompute == "full":
        yield from _full_recompute("uniform", each)
    elif any(layout.recompute_layers):
        yield from _full_recompute("block", each * _block_size(layout))
    elif layout.recompute == "selective" and (modules := recomputed_modules(workload.stack, workload.model)):
        yield from (("--recompute-granularity", "selective"), *flags_for("layout.recompute_modules", *modules))


def _full_recompute(method: str, layers: int) -> list[Flag]:
    return [("--recompute-granularity", "full"), ("--recompute-method", method), ("--recompute-num-layers", layers)]


def _block_size(layout: Layout) -> int:
    """The `block` method recomputes this many layers of every chunk. A launch rule ensures that one size fits."""
    wanted = sum(layout.recompute_layers)
    return next(size for size in count(1) if sum(min(size, layers) for layers in layout.stage_layers) >= wanted)


def _precision(stack: Stack, zero: int) -> Iterator[Flag]:
    style = stack.style
    if style.unquantized != "fp32":
        yield (f"--{style.unquantized}",)
    if style.precision == "fp8":  # blockwise and microscaled gradients have range enough in e4m3
        yield "--fp8-format", "hybrid" if style.fp8_recipe in ("tensorwise", "delayed") else "e4m3"
        yield from flags_of("software", style, "fp8_recipe")
    elif style.precision == "fp4":
        yield from (("--fp4-format", "e2m1"), ("--fp4-recipe", "nvfp4"))
    if gathers_quantized(stack, zero):
        yield (f"--{style.precision}-param-gather",)


def _gradients(stack: Stack, zero: int) -> Iterator[Flag]:
    weights = stack.style.unquantized
    dtype = stack.optimizer.gradient_dtype or ("fp32" if weights == "bf16" else weights)
    if dtype == "bf16":
        yield ("--grad-reduce-in-bf16",)
    elif dtype != weights:
        yield ("--accumulate-allreduce-grads-in-fp32",)
        if zero in FSDP_STRATEGIES:  # FSDP would keep them as it keeps the weights
            yield "--megatron-fsdp-main-grads-dtype", "fp32"


def _optimizer(stack: Stack, zero: int) -> Iterator[Flag]:
    optimizer = stack.optimizer
    if optimizer.name != "adam":
        yield from flags_for("train.optimizer", optimizer.name)
        if zero == 1:  # the default pads every bucket to dp times its largest matrix
            yield "--layer-wise-param-layout", "compact"
    if optimizer.state_dtype != "fp32":
        yield ("--use-precision-aware-optimizer",)
        for flag, dtype in flags_for("train.optimizer_state_dtype", optimizer.state_dtype):
            yield from ((flag, dtype), ("--exp-avg-sq-dtype", dtype))
    if not optimizer.master_weights and stack.style.precision != "fp32":
        yield "--megatron-fsdp-main-params-dtype", stack.style.unquantized
    if share := stack.offload.optimizer:
        yield from (("--optimizer-cpu-offload",), *flags_for("layout.offload.optimizer", share))
        yield from (("--use-precision-aware-optimizer",), ("--overlap-cpu-optimizer-d2h-h2d",))
