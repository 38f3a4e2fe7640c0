"""A job joined with the built-in cost tables and constants."""

from functools import lru_cache

from ..catalogue.cost_tables import builtin_table
from ..catalogue.fitted import DEFAULT_CONSTANTS, VALIDATED
from ..estimates.estimate import estimate_layout
from ..frameworks import FRAMEWORKS
from ..hardware.table import CostTable
from ..jobs.job import Job
from ..jobs.results import Estimate
from ..layout.seating import Arrangement
from ..workload.reported import model_key
from ..workload.resolve import layout_of_job
from ..workload.setup import Setup
from ..workload.workload import Workload

MOST_SHARED_RESULTS = 1000

_recent_setup = lru_cache(maxsize=32)(Setup)


def workload_of(job: Job, gpu_index: int = 0, table: CostTable | None = None, *, shared: bool = False) -> Workload:
    """With `shared`, jobs that differ only in layout, batch or price reuse what the earlier ones worked out."""
    gpu, framework = job.cluster.gpus[gpu_index], FRAMEWORKS[job.software.framework]
    stack = framework.stack(job, gpu)
    table = table.for_model(model_key(job.model)) if table else builtin_table(gpu)
    setup = (_recent_setup if shared else Setup)(job.model, gpu, framework, stack, job.train.seq_len, table)
    if len(setup.memo) > MOST_SHARED_RESULTS:
        setup.memo.clear()
    price = job.cluster.prices_per_gpu_hour[gpu_index]
    arrangement = Arrangement(job.layout.gpus_per_rack, job.layout.idle_gpus or 0, job.layout.rank_order)
    return Workload(setup, job.train, DEFAULT_CONSTANTS, VALIDATED, price, job.reliability, arrangement=arrangement)


def estimate_job(job: Job, table: CostTable | None = None) -> Estimate:
    workload = workload_of(job, 0, table, shared=True)
    return estimate_layout(workload, layout_of_job(workload, job))
