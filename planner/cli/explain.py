"""One estimate, explained: where the memory and the time go."""

from itertools import groupby, zip_longest

from ...models.base.values import GIB, SECONDS_PER_HOUR
from ...models.jobs.job import Job
from ...models.jobs.results import Estimate, StageEstimate
from ...models.layout.axes import axes_of
from ...models.workload.reported import RAN_OUT
from .common import number, percent, print_facts, print_heading, print_table, print_text
from .plan_table import cluster_text, offload_text, plan_row, settings_text
from .seats import seat_facts

BAR_WIDTH = 30
_TIME_PARTS = {
    "stragglers": "stragglers",
    "compute": "compute",
    "bubble": "pipeline bubble",
    "optimizer": "optimizer",
    "tp": "exposed tp traffic",
    "cp": "exposed cp traffic",
    "ep": "exposed ep traffic",
    "pp": "exposed pp traffic",
    "dp": "exposed dp traffic",
    "host": "waiting for the host",
}


def print_estimate(estimate: Estimate, job: Job) -> None:
    row = {**job.settings(), **plan_row(estimate)}
    print_heading(f"{estimate.model} on {cluster_text(row)}")
    print_text(settings_text(row) + "\n")
    print_facts([*_layout_facts(estimate), *_outcome_facts(estimate), *_trust_facts(estimate)])
    _print_memory(estimate)
    _print_time(estimate)
    _print_traffic(estimate)


def _layout_facts(estimate: Estimate) -> list[tuple[str, str]]:
    layout = estimate.layout
    degrees = ", ".join(f"{axis} {getattr(layout, axis)}" for axis in ("dp", "tp", "pp", "cp", "ep", "etp"))
    micro_batches = axes_of(layout).micro_batches(estimate.global_batch_size)
    pipeline = f"{micro_batches:,} of size {layout.micro_batch_size}"
    if layout.pp > 1:
        pipeline += f", {layout.schedule}" + (f", {layout.vpp} chunks a stage" if layout.vpp > 1 else "")
    if layout.pipeline_micro_batches:
        pipeline += f", flushed every {layout.pipeline_micro_batches:,}"
    recompute: str = layout.recompute
    if layout.recompute == "selective" and layout.recompute_modules:
        recompute += f": {', '.join(layout.recompute_modules)}"
    switches = ", ".join(f"{name} {str(value).lower()}" for name, value in layout.switches().items())
    offload = offload_text(plan_row(estimate))
    if any(layout.recompute_layers):
        recompute += f"; whole layers by stage: {', '.join(map(str, layout.recompute_layers))}"
    return [
        ("Layout", degrees + (", sequence parallel" if layout.sequence_parallel else "")),
        *seat_facts(estimate),
        ("ZeRO", f"stage {layout.zero}" + (f" over {layout.shard_size:,} ranks" if layout.zero else "")),
        ("Micro-batches", pipeline),
        ("Recompute", recompute),
        *[("Switches", switches)] * bool(switches),
        *[("Offload", f"{offload}; {number(estimate.host_memory_gib)} GiB on the fullest host")] * bool(offload),
        *[("Trained", f"{estimate.trainable_params or 0:,} parameters")] * (estimate.trainable_params is not None),
    ]


def _outcome_facts(estimate: Estimate) -> list[tuple[str, str]]:
    spare_gib = number(abs(estimate.capacity_gib - estimate.peak_memory_gib))
    verdict = f"fits, with {spare_gib} GiB to spare" if estimate.fits else f"DOES NOT FIT, by {spare_gib} GiB"
    if not estimate.fits and estimate.peak_memory_gib <= estimate.capacity_gib:
        reported = RAN_OUT in estimate.warnings
        verdict = "REPORTED TO RUN OUT here" if reported else "fits the GPU, but DOES NOT FIT the host's memory"
    low, high = estimate.step_time_interval_s
    likely = f"likely {number(low)} to {number(high)} s"
    if estimate.expected_step_time_s is not None:
        likely = f"{likely}, expected {number(estimate.expected_step_time_s)} s"
    facts = [
        ("Memory", f"{number(estimate.peak_memory_gib)} of {number(estimate.capacity_gib)} GiB: {verdict}"),
        ("Step time", f"{number(estimate.step_time_s, 4)} s, {likely}"),
        ("Throughput", f"{number(estimate.tokens_per_s)} tokens/s, MFU {percent(estimate.mfu)}"),
        ("Whole run", _run_text(estimate.train_days, estimate.gpu_hours, estimate.cost)),
    ]
    if failures := estimate.with_failures:
        text = f"goodput {percent(failures.goodput)}"
        if failures.checkpoint_interval_s is not None:
            text += f", a checkpoint every {number(failures.checkpoint_interval_s / SECONDS_PER_HOUR)} h"
        if failures.train_days is not None:
            text = f"{_run_text(failures.train_days, failures.gpu_hours, failures.cost)}; {text}"
        facts.append(("With failures", text))
    if not estimate.launchable:
        facts.append(("Launch", f"{estimate.framework} WOULD REFUSE this layout"))
    return facts


def _run_text(days: float | None, gpu_hours: float | None, cost: float | None) -> str:
    if days is None:
        return "give --total-tokens for days and GPU-hours"
    return f"{number(days)} days, {number(gpu_hours)} GPU-hours" + ("" if cost is None else f", cost {number(cost)}")


def _trust_facts(estimate: Estimate) -> list[tuple[str, str]]:
    table = "built-in table" if estimate.cost_table_id is None else f"table {estimate.cost_table_id}"
    shares = ", ".join(f"{share:.0%} {basis}" for basis, share in estimate.cost_basis.items())
    doubts = [("" if index else "Less certain", reason) for index, reason in enumerate(estimate.outside_validation)]
    return [("Costs", f"{table}: {shares}"), *doubts]


def _print_memory(estimate: Estimate) -> None:
    """Neighbouring stages that would print alike share a row."""
    parts = list(estimate.stages[0].memory_gib)

    def cells(stage: StageEstimate) -> list[str]:
        gib = [*(stage.memory_gib[part] for part in parts), stage.peak_memory_gib]
        return [str(stage.layers), *(f"{value:,.1f}" for value in gib)]

    peak = max(range(len(estimate.stages)), key=lambda index: estimate.stages[index].peak_memory_gib)
    rows = []
    for values, group in groupby(enumerate(estimate.stages), key=lambda pair: cells(pair[1])):
        stages = [index for index, _ in group]
        label = str(stages[0]) if len(stages) == 1 else f"{stages[0]}-{stages[-1]}"
        rows.append([label, *values, "peak" if peak in stages and len(estimate.stages) > 1 else ""])
    print_heading("\nMemory of one GPU, GiB")
    print_table(["stage", "layers", *parts, "total", ""], rows)
    print_text(f"PyTorch would report {number(estimate.peak_allocated_gib)} GiB as its peak allocation.")


def _print_time(estimate: Estimate) -> None:
    rows = []
    for part, seconds in sorted(estimate.time_breakdown_s.items(), key=lambda pair: -pair[1]):
        if seconds > 0:
            share = seconds / estimate.step_time_s
            rows.append(
                [
                    _TIME_PARTS.get(part, f"exposed {part}"),
                    f"{seconds:,.3f}",
                    percent(share),
                    "#" * round(share * BAR_WIDTH),
                ]
            )
    print_heading("\nTime of one step")
    print_table(["part", "seconds", "share", ""], rows, left=(0, 3))


def _print_traffic(estimate: Estimate) -> None:
    traffic = estimate.traffic_bytes
    if not any(traffic.by_link.values()):
        return
    print_heading("\nTraffic of the busiest GPU in one step")
    columns = [
        [(name, number(size / GIB)) for name, size in sizes.items() if size]
        for sizes in (traffic.by_collective, traffic.by_link)
    ]
    rows = ([*collective, "", *link] for collective, link in zip_longest(*columns, fillvalue=("", "")))
    print_table(["collective", "GiB", "", "link", "GiB"], rows, left=(0, 3))
