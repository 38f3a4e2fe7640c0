"""Everything about one layout: whether it fits and launches, where its memory and its time go."""

from ..base.arithmetic import SCALARS
from ..base.values import GIB, SECONDS_PER_DAY, SECONDS_PER_HOUR
from ..costs.step import layout_costs
from ..jobs.results import CalendarTime, Estimate, StageEstimate
from ..layout.axes import Axes, axes_of
from ..layout.layout import Layout
from ..memory.host import fullest_host_bytes, host_warning
from ..memory.in_flight import stage_pieces
from ..memory.parameters import TRAINED, model_parameters
from ..memory.stages import MemoryTerms
from ..pipeline.shape import Pipeline
from ..workload.reported import RAN_OUT, reported_out_of_memory
from ..workload.workload import Workload, launch_rules
from .breakdown import breakdown
from .reliability import workload_goodput
from .seats import seat_warnings, seats_of
from .sites import forecast
from .traffic import step_totals
from .validity import outside_validation


def estimate_layout(workload: Workload, layout: Layout) -> Estimate:
    workload = workload.seated_as(layout)
    train, gpu, seats = workload.train, workload.gpu, seats_of(workload, layout)
    costs, axes = layout_costs(workload, layout), axes_of(layout)
    pipeline = costs.pipeline
    broken = [rule for rule in launch_rules(SCALARS, workload, pipeline, axes) if not rule.holds]
    step_s, _, durations = costs.simulate(0)
    slots = durations.slots.of_layout(0)
    times, totals = breakdown(costs, step_s, slots), step_totals(costs, slots)
    likely, stages = forecast(workload, layout), stage_estimates(workload, pipeline, axes)
    peak_memory_gib = max(stage.peak_memory_gib for stage in stages)
    host_gib = fullest_host_bytes(SCALARS, gpu, axes.mesh, [round(stage.offloaded_gib * GIB) for stage in stages]) / GIB
    overflow = host_warning(gpu, host_gib)
    ran_out = RAN_OUT if reported_out_of_memory(workload, layout.pp, axes, peak_memory_gib * GIB) else None
    cautions = [overflow, ran_out, *seat_warnings(gpu, layout, seats)]

    tokens = train.global_batch_size * train.seq_len
    model_flops = workload.step_flops
    train_s = train.total_steps * step_s if train.total_steps else None
    train_days, gpu_hours, cost = _run_totals(workload, layout, train_s)
    return Estimate(
        model=workload.model.name,
        gpu=gpu.name,
        num_gpus=layout.held_gpus,
        framework=workload.framework.name,
        precision=train.precision,
        seq_len=train.seq_len,
        global_batch_size=train.global_batch_size,
        layout=layout,
        fits=peak_memory_gib <= gpu.memory_gib and not overflow and not ran_out,
        launchable=not broken,
        warnings=(*(f"{rule.name}: {rule.refusal(axes)}" for rule in broken), *filter(None, cautions)),
        peak_allocated_gib=max(stage.peak_allocated_gib for stage in stages),
        peak_memory_gib=peak_memory_gib,
        capacity_gib=gpu.memory_gib,
        step_time_s=step_s,
        step_time_interval_s=likely.interval_s,
        outside_validation=outside_validation(workload, layout),
        compute_time_s=times.compute_time_s,
        time_breakdown_s=times.by_cause_s,
        exposed_by_link_s=times.exposed_by_link_s,
        traffic_bytes=totals.traffic,
        hbm_bytes=totals.hbm_bytes,
        memory_bound_share=times.memory_bound_share,
        model_flops=model_flops,
        tokens_per_s=tokens / step_s,
        mfu=model_flops_utilisation(model_flops / step_s / layout.held_gpus, workload),
        train_days=train_days,
        gpu_hours=gpu_hours,
        cost=cost,
        with_failures=_calendar_time(workload, layout, train_s),
        cost_table_id=workload.setup.table.cost_table_id,
        cost_basis=totals.cost_basis,
        stages=stages,
        host_memory_gib=host_gib,
        expected_step_time_s=likely.expected_s,
        placement=seats,
        trainable_params=model_parameters(workload.setup, TRAINED),
    )


def model_flops_utilisation(flops_per_gpu_s: float, workload: Workload) -> float:
    return flops_per_gpu_s / (workload.gpu.bf16_tflops * 1e12)


def stage_estimates(workload: Workload, pipeline: Pipeline, axes: Axes[int]) -> tuple[StageEstimate, ...]:
    terms, stages = MemoryTerms(SCALARS, workload, pipeline, axes), []
    for stage in range(pipeline.pp):
        memory = terms.stage(stage_pieces(workload.setup, pipeline, stage))
        fullest = max(memory.instants, key=lambda instant: instant.total)
        parts = {
            "weights": fullest.weights,
            "gradients": fullest.gradients,
            "optimizer": memory.lasting.master + memory.lasting.moments,
            "activations": fullest.activations + fullest.activation_gradients,
        }
        parts["other"] = memory.peak - sum(parts.values())
        held = [(count, terms.pieces.of[piece].parameters) for piece, count in memory.pieces.items()]
        stages.append(
            StageEstimate(
                layers=pipeline.layers_of(stage),
                dense_params=sum(count * parameters.dense for count, parameters in held),
                expert_params=sum(count * parameters.expert for count, parameters in held),
                memory_gib={name: size / GIB for name, size in parts.items()},
                master_weights_gib=memory.lasting.master / GIB,
                activation_gradients_gib=fullest.activation_gradients / GIB,
                peak_allocated_gib=memory.allocated / GIB,
                peak_memory_gib=memory.peak / GIB,
                offloaded_gib=memory.host / GIB,
            )
        )
    return tuple(stages)


def _run_totals(
    workload: Workload, layout: Layout, train_s: float | None
) -> tuple[float | None, float | None, float | None]:
    """Days, GPU-hours and cost."""
    if train_s is None:
        return None, None, None
    gpu_hours, price = train_s * layout.held_gpus / SECONDS_PER_HOUR, workload.price_per_gpu_hour
    return train_s / SECONDS_PER_DAY, gpu_hours, None if price is None else gpu_hours * price


def _calendar_time(workload: Workload, layout: Layout, train_s: float | None) -> CalendarTime | None:
    if workload.reliability is None:
        return None
    interval_s, goodput = workload_goodput(workload, layout.num_gpus)
    days, gpu_hours, cost = _run_totals(workload, layout, train_s and train_s / goodput)
    return CalendarTime(
        checkpoint_interval_s=interval_s, goodput=goodput, train_days=days, gpu_hours=gpu_hours, cost=cost
    )
