"""Whether a job lies within what the measured runs cover. `scripts/fit_constants.py` writes down what that is."""

from collections.abc import Iterator

from ..costs.work import section_calls, sections_of
from ..graph.mixing import Indexer, Mixing, Scan, SparseAttention
from ..graph.ops import Op
from ..hardware.kernels import MixingKernel
from ..layout.axes import axes_of
from ..layout.layout import Layout
from ..workload.workload import Workload, situations

SCAN_NAMES = {"gated_delta": "Gated DeltaNet", "kimi_delta": "Kimi delta attention", "mamba2": "Mamba-2"}


def categories(workload: Workload, layout: Layout) -> dict[str, str]:
    gpu = workload.gpu
    return {
        "GPU": gpu.base or gpu.name,
        "framework": workload.framework.name,
        "precision": workload.train.precision,
        "schedule": layout.schedule,
    }


def techniques(workload: Workload) -> list[str]:
    """Those of the job's settings that bring costs of their own."""
    train, offload = workload.train, workload.stack.offload
    used = {
        "Muon": train.optimizer == "muon",
        "8-bit optimizer state": train.optimizer_state_dtype == "int8",
        "an nf4 base": train.lora and train.lora.base_dtype == "nf4",
        "packed documents": (train.mean_document_len or train.seq_len) < train.seq_len,
        **{f"offload of the {part}": share for part, share in offload},
    }
    return [name for name, is_used in used.items() if is_used]


def extents(workload: Workload, layout: Layout) -> dict[str, int]:
    return {"GPU count": layout.num_gpus, "sequence length": workload.train.seq_len}


def outside_validation(workload: Workload, layout: Layout) -> tuple[str, ...]:
    reasons = [
        f"no measured run has the {name} {value}"
        for name, value in categories(workload, layout).items()
        if value not in workload.validated.seen[name]
    ]
    reasons += [
        f"no measured run has a {name} above {workload.validated.largest[name]:,}"
        for name, value in extents(workload, layout).items()
        if value > workload.validated.largest[name]
    ]
    if names := [name for name in techniques(workload) if name not in workload.validated.seen.get("technique", ())]:
        reasons.append(f"no run behind the likely range uses {' or '.join(names)}")
    if names := list(dict.fromkeys(_priced_by_formula(workload, layout))):
        reasons.append(f"formulas alone, and no kernel measured on this GPU, give the cost of {', '.join(names)}")
    return tuple(reasons)


def _priced_by_formula(workload: Workload, layout: Layout) -> Iterator[str]:
    """The kinds of layer, beyond attention and feed-forwards, of whose kernels the cost table knows nothing."""
    setup = workload.setup
    pipeline = setup.pipeline_of(layout)
    if workload.model.hyper_connections:
        yield "hyper-connections"
    for block in dict.fromkeys(piece.block for piece in pipeline.pieces):
        ops = setup.graph(block).ops
        if not any(isinstance(op.work, Mixing) for op in ops):
            continue
        (situation,) = situations(workload, pipeline, [axes_of(layout)])
        for section in sections_of(block, situation, setup.features(situation)):
            for index, calls in section_calls(setup, section).items():
                kernels = [call.kernel for call in calls if isinstance(call.kernel, MixingKernel)]
                bases = {setup.table.timing(setup.gpu, kernel).basis for kernel in kernels}
                if (name := _mixer_name(ops[index])) and (not bases or "datasheet" in bases):
                    yield name
        if any(op.module == "scan" and not isinstance(op.work, Scan) for op in ops):
            yield "a scan in plain PyTorch"


def _mixer_name(op: Op) -> str | None:
    match op.work:
        case Scan(rule):
            return SCAN_NAMES[rule]
        case SparseAttention():
            return "sparse attention"
        case Indexer():
            return "the attention indexer"
    return None
