"""The plans of several searches of one job, each on other GPUs, in one ranking."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ...models.base.values import Objective
from ...models.hardware.table import CostTable
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.jobs.results import Estimate, Plan, SearchResult
from ...models.workload.workload import Workload
from ..api import job_of_plan
from ..search.candidates import objective_value
from ..search.recommend import Recommendation, recommend


class Contender(NamedTuple):
    plan: Plan
    search: SearchResult
    workload: Workload

    def value(self, objective: Objective) -> float:
        step_s, num_gpus = np.array([self.plan.step_time_s]), np.array([self.plan.layout.num_gpus])
        return float(objective_value(objective, self.workload, step_s, num_gpus)[0])


class JointRanking(NamedTuple):
    contenders: list[Contender]  # the best first
    recommended: Recommendation | None  # None without plans
    cheapest_rank: int | None  # None unless every plan has a price


def rank_together(searches: Sequence[tuple[Job, SearchResult]], tables: Mapping[int, CostTable]) -> JointRanking:
    """By the searches' own objective. `tables` has, by id, those that priced the plans."""
    # Where GPU counts are ceilings, several searches can find the same plan.
    unique = {
        (plan.gpu, plan.global_batch_size, plan.layout): (job, result, plan)
        for job, result in searches
        for plan in result.plans
    }
    contenders = [Contender(plan, result, workload_of_plan(job, plan, tables)) for job, result, plan in unique.values()]
    if not contenders:
        return JointRanking([], None, None)
    objective = contenders[0].search.objective
    contenders.sort(key=lambda each: each.value(objective))
    plans, _, workloads = zip(*contenders, strict=True)
    recommended = recommend(plans, [each.value(objective) for each in contenders], workloads)
    if any(workload.price_per_gpu_hour is None for workload in workloads):
        return JointRanking(contenders, recommended, None)
    return JointRanking(contenders, recommended, 1 + int(np.argmin([each.value("cost") for each in contenders])))


def workload_of_plan(job: Job, plan: Estimate, tables: Mapping[int, CostTable]) -> Workload:
    table = tables[plan.cost_table_id] if plan.cost_table_id else None
    workload = workload_of(job_of_plan(job, plan), table=table, shared=True)
    return replace(workload, batch_scale=plan.global_batch_size / job.train.global_batch_size)
