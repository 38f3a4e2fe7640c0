"""What `size` says of one GPU type: the count that balanced layouts need, bettered by searches of its neighbours."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ...models.base.values import Objective
from ...models.catalogue.evidence import datasheet_only
from ...models.jobs.job import Job
from ...models.jobs.outlook import expected_outlook, likely_days, outlook_at, recommended_plan
from ...models.jobs.results import Plan, SearchResult
from ...storage.store import Store
from .. import api
from . import size
from .run import run_search, timer
from .space import Space

NEIGHBOURS = 2  # plain counts that are searched beside an answer
SAFE_TRIES = 3
FEW_GPUS = 64


class Goal(NamedTuple):
    """With `max_cost`, the soonest for that. Else the fewest GPUs that finish in `days`, or that fit."""

    days: float | None = None
    max_cost: float | None = None
    at_slow_end: bool = False  # of a plan's likely range

    def is_met_by(self, plan: Plan) -> bool:
        run = outlook_at(plan, plan.step_time_interval_s[1] if self.at_slow_end else plan.step_time_s)
        limits = ((run.days, self.days), (run.cost, self.max_cost))
        return all(limit is None or (figure is not None and figure <= limit) for figure, limit in limits)


class Answer(NamedTuple):
    gpu: str
    status: str  # proven; budget: another count might do better; infeasible
    num_gpus: int | None = None
    train_days: float | None = None  # all of these count failures, where the job has `reliability`
    gpu_hours: float | None = None
    cost: float | None = None
    search_id: int | None = None
    plan: Plan | None = None
    reasons: tuple[str, ...] = ()
    cheaper: "Answer | None" = None  # with a deadline: a larger count that takes fewer GPU-hours
    safe: "Answer | None" = None  # where the plan misses the goal at its slow end: one that does not
    meets_at_slow_end: bool | None = None  # None without a deadline or a cost
    expected_days: float | None = None
    likely_days: tuple[float, float] | None = None
    recommended: Plan | None = None  # at this count, where that is not `plan`
    recommended_because: str | None = None
    datasheet_only: bool = False

    def as_json(self) -> dict[str, object]:
        return {name: it.as_json() if isinstance(it, Answer) else it for name, it in self._asdict().items()}


class Sizer:
    def __init__(self, job: Job, space: Space, store: Store, *, save: bool):
        self._job, self._store, self._save = job, store, save
        self._space = replace(space, num_gpus=size.counts_to_try(job, space))
        self._plain = size.plain_counts(job, self._space)
        self._planned: dict[int, SearchResult] = {}

    def answer(self, goal: Goal) -> Answer:
        found = self._balanced(goal, self._plain if goal.max_cost else self._space.num_gpus, slowdown=1)
        status = "proven" if found.proven else "budget"
        count = found.num_gpus and self._bettered(found.num_gpus, goal._replace(days=None) if goal.max_cost else goal)
        plans = self._plans_on(count) if count else self._best_of_the_doublings(goal)
        if isinstance(plans, Answer):
            return plans._replace(status="infeasible" if found.proven else "budget")
        answer = self._answer(plans.plans[0], status, goal)
        if goal.days and not goal.is_met_by(plans.plans[0]):
            return self._refusal(
                f"For that money, the soonest is {answer.num_gpus:,} GPUs, which take {_days_text(plans.plans[0])}."
            )
        if goal.days and not goal.max_cost:
            answer = answer._replace(cheaper=self._cheaper(answer, goal))
        if answer.meets_at_slow_end is False:
            answer = answer._replace(safe=self._safe(plans.plans[0], goal._replace(at_slow_end=True)))
        return answer

    def _balanced(self, goal: Goal, counts: Sequence[int], slowdown: float) -> size.Size:
        """For steps that take `slowdown` times as long as predicted."""
        space, out_of_time = replace(self._space, num_gpus=tuple(counts)), timer(self._job.search.time_budget_s)
        if goal.max_cost:
            return size.soonest_for(space, goal.max_cost / slowdown, out_of_time)
        return (
            size.fewest_in_time(space, goal.days / slowdown, out_of_time) if goal.days else size.fewest_that_fit(space)
        )

    def _bettered(self, count: int, goal: Goal) -> int:
        """Refined splits, the software's switches, idle GPUs or a narrower range may let a neighbouring count do."""
        job, out_of_time = self._job, timer(self._job.search.time_budget_s)
        while (job.search.refine or goal.at_slow_end or self._space.workload.gpu.has_racks) and not out_of_time():
            if goal.max_cost:
                larger = [other for other in self._plain if other > count][:NEIGHBOURS]
                plans = [plan for each in (count, *larger) for plan in self._search([each], "time", top=1).plans]
                best = min(filter(goal.is_met_by, plans), key=_days, default=None)
            else:
                smaller = self._smaller(count, goal)
                plans = list(self._search(smaller, "time", top=1).plans) if self._usable(smaller) else []
                best = min(filter(goal.is_met_by, plans), key=lambda plan: plan.num_gpus, default=None)
            if best is None or best.num_gpus == count:
                break
            count = best.num_gpus
        return count

    def _smaller(self, count: int, goal: Goal) -> list[int]:
        """The next plain counts, and on a few servers the very next. Odd counts are slow to search, and seldom do."""
        nearby = [other for other in self._space.num_gpus if count / (1.5 if goal.days else 2) <= other < count]
        plain = [other for other in nearby if other in self._plain][-NEIGHBOURS:]
        counts = sorted({*plain, *nearby[-1:]}) if count <= FEW_GPUS else plain
        return [n for n in counts if n not in self._planned or any(map(goal.is_met_by, self._planned[n].plans))]

    def _safe(self, plan: Plan, goal: Goal) -> Answer | None:
        """Another plan on the same GPUs, or else a plain count. Each try expects the slow end of the last."""
        count, slowdown = plan.num_gpus, 1.0
        for tries_left in range(SAFE_TRIES, -1, -1):
            plans = self._plans_on(count).plans
            if any(map(goal.is_met_by, plans)):
                count = count if count == plan.num_gpus else self._bettered(count, goal)
                result = self._plans_on(count)
                met = next(filter(goal.is_met_by, (recommended_plan(result), *result.plans)), None)
                return self._answer(met, "proven", goal) if met else None
            slowdown = max(1.02 * slowdown, plans[0].step_time_interval_s[1] / plans[0].step_time_s)
            others = [n for n in self._plain if (n < count if goal.max_cost else n > count)]
            if not (tries_left and self._usable(others) and (found := self._balanced(goal, others, slowdown).num_gpus)):
                break
            count = found
        return None

    def _cheaper(self, fewest: Answer, goal: Goal) -> Answer | None:
        """More GPUs that take fewer GPU-hours also take fewer days, and so meet the deadline."""
        assert fewest.num_gpus and fewest.gpu_hours
        if self._usable(counts := size.rounder_counts(self._job, self._space, fewest.num_gpus)):
            for plan in self._search([fewest.num_gpus, *counts], "gpu_hours", top=1, balanced=True).plans:
                other = self._answer(self._plans_on(plan.num_gpus).plans[0], fewest.status, goal)
                if other.gpu_hours and other.gpu_hours < fewest.gpu_hours:
                    return other
        return None

    def _best_of_the_doublings(self, goal: Goal) -> SearchResult | Answer:
        """When no balanced layout will do. A refined one may; else this says why nothing fits, or what it lacks."""
        counts = self._job.cluster.num_gpus if len(self._job.cluster.num_gpus) > 1 else ()
        result = self._search(counts, "gpu_hours" if goal.max_cost else "time", top=1)
        if not result.plans:
            return self._refusal(*result.reasons)
        best, most = result.plans[0], max(self._space.num_gpus)
        run = best.with_failures or best
        if goal.is_met_by(best):
            return self._plans_on(self._bettered(best.num_gpus, goal))
        if goal.max_cost:
            return self._refusal(
                f"No count does it for that money; the cheapest, {best.num_gpus:,}, cost {run.cost:,.0f}."
            )
        fix = "Allow more GPUs." if 2 * best.num_gpus > most else "More GPUs would need a larger batch."
        return self._refusal(
            f"No count up to {most:,} finishes in time; {best.num_gpus:,} take {_days_text(best)}. {fix}"
        )

    def _plans_on(self, count: int) -> SearchResult:
        if count not in self._planned:
            self._planned[count] = self._search([count], "time", self._job.search.top, save=self._save)
        return self._planned[count]

    def _search(
        self, counts: Sequence[int], objective: Objective, top: int, *, save: bool = False, balanced: bool = False
    ) -> SearchResult:
        job = size.job_on(self._job, self._space, tuple(counts), objective, top)
        if balanced:
            job = job.model_copy(update={"search": job.search.model_copy(update={"refine": False})})
        if save:
            return api.search(job, self._store)
        tables = {self._space.workload.gpu.name: self._space.workload.setup.table}
        return run_search(job, tables=tables, certified=top > 1)

    def _usable(self, counts: Sequence[int]) -> bool:
        return bool(counts) and replace(self._space, num_gpus=tuple(counts)).has_pipelines

    def _answer(self, plan: Plan, status: str, goal: Goal) -> Answer:
        result, run = self._planned[plan.num_gpus], plan.with_failures or plan
        recommended = recommended_plan(result)
        differs = recommended is not plan and plan.rank == 1
        return self._refusal()._replace(
            status=status,
            num_gpus=plan.num_gpus,
            train_days=run.train_days,
            gpu_hours=run.gpu_hours,
            cost=run.cost,
            search_id=result.search_id,
            plan=plan,
            meets_at_slow_end=goal._replace(at_slow_end=True).is_met_by(plan) if goal.days or goal.max_cost else None,
            expected_days=expected_outlook(plan).days,
            likely_days=likely_days(plan),
            recommended=recommended if differs else None,
            recommended_because=result.recommended_because if differs else None,
        )

    def _refusal(self, *reasons: str) -> Answer:
        gpu, table = self._space.workload.gpu, self._space.workload.setup.table
        return Answer(gpu.name, "infeasible", reasons=reasons, datasheet_only=datasheet_only(gpu, table.cost_table_id))


def _days(plan: Plan) -> float:
    return (plan.with_failures or plan).train_days or 0.0


def _days_text(plan: Plan) -> str:
    days = _days(plan)
    return f"{days:,.0f} days" if days >= 100 else f"{days:.3g} days"
