"""What an estimate and a search return. `model_dump(mode="json")` is the documented JSON."""

from typing import Literal

from pydantic import JsonValue

from ..base.values import FrameworkName, Frozen, Objective, Precision
from ..layout.layout import Layout
from ..layout.seating import RankOrder


class StageEstimate(Frozen):
    layers: int
    dense_params: int
    expert_params: int
    memory_gib: dict[str, float]  # weights, gradients, optimizer, activations, other; sums to peak_memory_gib
    master_weights_gib: float  # the part of `optimizer` that is not Adam's moments
    activation_gradients_gib: float  # the part of `activations` that backward creates
    peak_allocated_gib: float
    peak_memory_gib: float
    offloaded_gib: float = 0.0  # of one rank, in its host's memory


class Traffic(Frozen):
    """Bytes that the busiest rank sends in one step."""

    by_collective: dict[str, float]  # all_reduce, all_gather, reduce_scatter, all_to_all, send_recv
    by_link: dict[str, float]  # scaleup, scaleout


class CalendarTime(Frozen):
    """The run with failures, restarts and checkpoints counted."""

    checkpoint_interval_s: float | None  # None when nothing ever fails
    goodput: float
    train_days: float | None
    gpu_hours: float | None
    cost: float | None


class Seats(Frozen):
    """What lies where. Racks and pods are numbered from 0, in the order of the ranks."""

    racks: int | None  # that hold ranks; None on servers
    gpus_per_rack: int | None  # at work
    idle_gpus: int  # paid for
    pods: int
    gpus_per_pod: int | None  # at work; None in one pod
    rank_order: RankOrder
    across_racks: tuple[str, ...]  # the axes that have a group in more than one
    across_pods: tuple[str, ...]
    stage_racks: tuple[tuple[int, int], ...]  # by stage: its first and its last; empty on servers
    stage_pods: tuple[tuple[int, int], ...]  # empty in one pod


class Estimate(Frozen):
    model: str
    gpu: str
    num_gpus: int
    framework: FrameworkName
    precision: Precision
    seq_len: int
    global_batch_size: int
    layout: Layout
    fits: bool  # on each GPU, and what is offloaded on each host
    launchable: bool
    warnings: tuple[str, ...]
    peak_allocated_gib: float
    peak_memory_gib: float
    capacity_gib: float
    step_time_s: float
    step_time_interval_s: tuple[float, float]
    outside_validation: tuple[str, ...]  # why the interval may be too narrow
    compute_time_s: float
    time_breakdown_s: dict[str, float]  # compute, bubble, optimizer, tp, cp, ep, pp, dp
    exposed_by_link_s: dict[str, float]  # scaleup, scaleout
    traffic_bytes: Traffic
    hbm_bytes: float  # moved through HBM by all GPUs in one step
    memory_bound_share: float  # of compute
    model_flops: float  # of one step, forward and backward, causal
    tokens_per_s: float
    mfu: float
    train_days: float | None
    gpu_hours: float | None
    cost: float | None
    with_failures: CalendarTime | None
    cost_table_id: int | None  # None: the built-in table
    cost_basis: dict[str, float]  # shares of time: measured, interpolated, datasheet
    stages: tuple[StageEstimate, ...]
    # None in plans that were stored before these were worked out.
    host_memory_gib: float | None = None  # on the fullest host
    trainable_params: int | None = None
    placement: Seats | None = None
    expected_step_time_s: float | None = None  # the mean over the sites that are plausible


class Origin(Frozen):
    """The balanced layout that a refined plan came from. It may not have fitted."""

    layout: Layout
    step_time_s: float
    peak_memory_gib: float


class Plan(Estimate):
    plan_id: int | None = None  # None until stored
    rank: int
    refined_from: Origin | None = None


class Trial(Frozen):
    """One Optuna trial of a search's rerank study."""

    number: int
    weights: dict[str, float]
    value: float


class Hint(Frozen):
    """A change to the job that lies outside its search's space."""

    change: dict[str, JsonValue]  # dotted job keys and their values
    step_time_s: float


class SearchResult(Frozen):
    search_id: int | None = None  # None until stored
    status: Literal["proven", "budget", "infeasible"]
    objective: Objective
    gap: float
    feasible_layouts: int
    simulated: int
    reasons: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    plans: tuple[Plan, ...] = ()
    trials: tuple[Trial, ...] = ()
    hints: tuple[Hint, ...] = ()  # the best first
    roomy_rank: int | None = None  # a plan within 1% of the first that has much more memory to spare
    best_by_gpu: tuple[Estimate, ...] = ()  # of the GPU types that have no plan above
    gap_any_split: float | None = None  # how much better than the first plan any split and recompute could be
    recommended_rank: int | None = None  # the best plan by the objective, at its expected step time
    recommended_because: str | None = None  # None where that is also the first
