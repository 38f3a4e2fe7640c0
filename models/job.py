"""A validated job: what to train, on what, and how to search."""

from typing import Literal

from .architecture import Architecture
from .hardware import Gpu
from .values import CURRENT_YEAR, FrameworkName, Frozen, Objective, Precision, Recompute, Routing, ScheduleName


class Cluster(Frozen):
    gpus: tuple[Gpu, ...]  # with the job's gpus_per_node and scaleout_gbps applied
    num_gpus: tuple[int, ...] = ()  # empty: 8, 16, ... up to search.max_gpus, or what an estimate's layout needs
    prices_per_gpu_hour: tuple[float | None, ...]  # one for each of `gpus`


class Train(Frozen):
    seq_len: int
    global_batch_size: int
    total_tokens: int | None = None
    precision: Precision = "bf16"


class Software(Frozen):
    """None leaves a setting to the framework's tuned practice."""

    framework: FrameworkName = "megatron"
    year: int = CURRENT_YEAR
    attention: Literal["flash", "unfused"] = "flash"
    compiled: bool = False
    tp_overlap: bool | None = None
    dp_overlap: bool | None = None
    ep_overlap: bool | None = None
    fused_loss: bool | None = None
    routing: Routing = "balanced"


class LayoutPins(Frozen):
    """The values that each axis may take. An empty one is searched, or takes its default in an estimate."""

    dp: tuple[int, ...] = ()
    tp: tuple[int, ...] = ()
    pp: tuple[int, ...] = ()
    cp: tuple[int, ...] = ()
    ep: tuple[int, ...] = ()
    etp: tuple[int, ...] = ()
    vpp: tuple[int, ...] = ()
    zero: tuple[int, ...] = ()
    shard_size: tuple[int, ...] = ()
    micro_batch_size: tuple[int, ...] = ()
    recompute: tuple[Recompute, ...] = ()
    sequence_parallel: tuple[bool, ...] = ()
    schedule: tuple[ScheduleName, ...] = ()
    # These two are one value each, not a choice of values.
    recompute_layers: tuple[int, ...] | None = None
    stage_layers: tuple[int, ...] | None = None


class SearchSettings(Frozen):
    objective: Objective = "time"
    top: int = 10
    degrees: Literal["pow2", "any", "auto"] = "auto"
    max_gpus: int = 16384
    max_memory_fraction: float = 0.95
    refine: bool = False
    time_budget_s: float = 60.0
    seed: int = 0


class Reliability(Frozen):
    failures_per_gpu_year: float
    checkpoint_gb_per_s: float  # of the whole job
    restart_s: float


class Job(Frozen):
    name: str
    model: Architecture
    cluster: Cluster
    train: Train
    software: Software = Software()
    layout: LayoutPins = LayoutPins()
    search: SearchSettings = SearchSettings()
    reliability: Reliability | None = None
