"""Everything about one layout: whether it fits and launches, where its memory and its time go."""

import numpy as np

from ..base.arithmetic import SCALARS
from ..base.values import GIB, SECONDS_PER_DAY, SECONDS_PER_HOUR
from ..costs.pieces import Pricer
from ..costs.step import COST, LayoutPrices, StepCosts
from ..costs.totals import step_totals
from ..hardware.table import CostTable
from ..jobs.job import Job
from ..jobs.results import CalendarTime, Estimate, StageEstimate
from ..layout.axes import Axes, axes_of
from ..layout.layout import Layout
from ..layout.placement import SCALEOUT
from ..memory.loads import stage_load
from ..memory.stages import MemoryTerms
from ..pipeline import timeline
from ..pipeline.shape import Pipeline
from ..workload.resolve import layout_of_job, refusal
from ..workload.workload import Workload, shared_workload
from .reliability import workload_goodput
from .validity import outside_validation, step_time_interval_s


def estimate_job(job: Job, table: CostTable | None = None) -> Estimate:
    workload = shared_workload(job, table)
    return estimate_layout(workload, layout_of_job(workload, job))


def estimate_layout(workload: Workload, layout: Layout) -> Estimate:
    train, gpu = workload.train, workload.gpu
    pipeline, axes, pricer = workload.pipeline_of(layout), axes_of(layout), Pricer(workload)
    refusals = [
        f"{rule.name}: {refusal(rule, axes)}" for rule in workload.rules(SCALARS, pipeline, axes) if not rule.holds
    ]
    costs = StepCosts(LayoutPrices(pricer), pipeline, [axes])
    step_s, _, durations = costs.simulate(0)
    times = _Times(costs, step_s, durations.slots[0])
    totals = step_totals(pricer, pipeline, axes, durations.slots[0])
    stages = stage_estimates(workload, pipeline, axes)
    peak_memory_gib = max(stage.peak_memory_gib for stage in stages)

    tokens = train.global_batch_size * train.seq_len
    model_flops = workload.step_flops
    train_s = train.total_steps * step_s if train.total_steps else None
    train_days, gpu_hours, cost = _run_totals(workload, layout, train_s)
    return Estimate(
        model=workload.model.name,
        gpu=gpu.name,
        num_gpus=layout.num_gpus,
        framework=workload.framework.name,
        precision=train.precision,
        seq_len=train.seq_len,
        global_batch_size=train.global_batch_size,
        layout=layout,
        fits=peak_memory_gib <= gpu.memory_gib,
        launchable=not refusals,
        warnings=tuple(refusals),
        peak_allocated_gib=max(stage.peak_allocated_gib for stage in stages),
        peak_memory_gib=peak_memory_gib,
        capacity_gib=gpu.memory_gib,
        step_time_s=step_s,
        step_time_interval_s=step_time_interval_s(workload, step_s),
        outside_validation=outside_validation(workload, layout),
        compute_time_s=times.compute_s,
        time_breakdown_s=times.breakdown_s,
        exposed_by_link_s=times.by_link_s,
        traffic_bytes=totals.traffic,
        hbm_bytes=totals.hbm_bytes,
        memory_bound_share=times.memory_bound_share,
        model_flops=model_flops,
        tokens_per_s=tokens / step_s,
        mfu=model_flops_utilisation(model_flops / step_s / layout.num_gpus, workload),
        train_days=train_days,
        gpu_hours=gpu_hours,
        cost=cost,
        with_failures=_calendar_time(workload, layout, train_s),
        cost_table_id=workload.table.cost_table_id,
        cost_basis=totals.cost_basis,
        stages=stages,
    )


def model_flops_utilisation(flops_per_gpu_s: float, workload: Workload) -> float:
    return flops_per_gpu_s / (workload.gpu.bf16_tflops * 1e12)


def stage_estimates(workload: Workload, pipeline: Pipeline, axes: Axes) -> tuple[StageEstimate, ...]:
    terms, stages = MemoryTerms(SCALARS, workload, pipeline, axes), []
    for stage in range(pipeline.pp):
        load = stage_load(workload, pipeline, stage)
        memory = terms.stage(load)
        moment = max(memory.moments, key=lambda moment: moment.total)
        parts = {
            "weights": moment.weights,
            "gradients": moment.gradients,
            "optimizer": memory.optimizer,
            "activations": moment.activations + moment.activation_gradients,
        }
        parts["other"] = memory.peak - sum(parts.values())
        held = [(count, terms.pieces[piece].parameters) for piece, count in load.pieces.items()]
        stages.append(
            StageEstimate(
                layers=pipeline.layers_of(stage),
                dense_params=sum(count * parameters.dense for count, parameters in held),
                expert_params=sum(count * parameters.expert for count, parameters in held),
                memory_gib={name: size / GIB for name, size in parts.items()},
                master_weights_gib=memory.master / GIB,
                activation_gradients_gib=moment.activation_gradients / GIB,
                peak_allocated_gib=memory.allocated / GIB,
                peak_memory_gib=memory.peak / GIB,
            )
        )
    return tuple(stages)


class _Times:
    """Splits a step by simulating it again with less and less communication."""

    def __init__(self, costs: StepCosts, step_s: float, slots: np.ndarray):
        pipeline = costs.pipeline
        self.compute_s, _, alone = costs.simulate(0, "none")
        with_layers_s = costs.simulate(0, "layers")[0]
        with_sends_s = costs.simulate(0, "pipeline")[0] if pipeline.pp > 1 else with_layers_s
        # With staggered steps a wait can shorten a stage's span, so keep the four times in order.
        self.compute_s, with_layers_s, with_sends_s, _ = np.minimum.accumulate(
            [step_s, with_sends_s, with_layers_s, self.compute_s]
        ).tolist()[::-1]
        counts = timeline.micro_batches_by_slot(pipeline, costs.micro_batches[0])
        by_stage = (counts[:, None] * (pipeline.piece_counts @ costs.pieces[0])).reshape(pipeline.pp, -1, len(COST))
        stages = by_stage.sum(axis=1)
        busy_s = stages[:, [COST.forward_alone_s, COST.input_gradient_alone_s, COST.weight_gradient_s]].sum(axis=1)
        busiest = stages[busy_s.argmax()].tolist()
        optimizer_s = float(alone.update_s[0].min() if costs.staggered else alone.update_s[0].max())
        compute_s = min(float(busy_s.max()), self.compute_s - optimizer_s)

        waits_s = stages.sum(axis=0)[COST.tp_s : COST.scaleout_s + 1].tolist()
        scale = (with_layers_s - self.compute_s) / (sum(waits_s[:4]) or 1)
        tp_s, cp_s, ep_s, dp_s, scaleout_s = (scale * wait_s for wait_s in waits_s)
        pp_s, sync_s = with_sends_s - with_layers_s, step_s - with_sends_s
        self.breakdown_s = {
            "compute": compute_s,
            "bubble": max(self.compute_s - compute_s - optimizer_s, 0.0),
            "optimizer": optimizer_s,
            "tp": tp_s,
            "cp": cp_s,
            "ep": ep_s,
            "pp": pp_s,
            "dp": dp_s + sync_s,
        }
        sends_s = slots[:, timeline.SEND_S : timeline.SEND_LINK]
        crossing = float((sends_s * slots[:, timeline.SEND_LINK : timeline.SYNC_S]).sum() / (sends_s.sum() or 1))
        scaleout_s += pp_s * crossing + sync_s * bool(costs.links.sync_link[0] == SCALEOUT)
        self.by_link_s = {"scaleup": max(step_s - self.compute_s - scaleout_s, 0.0), "scaleout": scaleout_s}
        self.memory_bound_share = min(busiest[COST.memory_bound_s] / float(busy_s.max()), 1.0)


def _run_totals(
    workload: Workload, layout: Layout, train_s: float | None
) -> tuple[float | None, float | None, float | None]:
    """Days, GPU-hours and cost."""
    if train_s is None:
        return None, None, None
    gpu_hours, price = train_s * layout.num_gpus / SECONDS_PER_HOUR, workload.price_per_gpu_hour
    return train_s / SECONDS_PER_DAY, gpu_hours, None if price is None else gpu_hours * price


def _calendar_time(workload: Workload, layout: Layout, train_s: float | None) -> CalendarTime | None:
    if workload.reliability is None:
        return None
    interval_s, goodput = workload_goodput(workload, layout.num_gpus)
    days, gpu_hours, cost = _run_totals(workload, layout, train_s and train_s / goodput)
    return CalendarTime(
        checkpoint_interval_s=interval_s, goodput=goodput, train_days=days, gpu_hours=gpu_hours, cost=cost
    )
