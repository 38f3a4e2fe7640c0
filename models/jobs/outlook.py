"""What a whole run takes at the expected step time, or at an end of the likely range."""

from typing import NamedTuple

from .results import Estimate, Plan, SearchResult


class Outlook(NamedTuple):
    """With failures counted, where the job has `reliability`. None without the tokens, or without a price."""

    days: float | None
    gpu_hours: float | None
    cost: float | None


def outlook_at(estimate: Estimate, step_time_s: float) -> Outlook:
    """Goodput does not depend on the step time, so all three scale with it."""
    run, scale = estimate.with_failures or estimate, step_time_s / estimate.step_time_s
    return Outlook(*(figure and figure * scale for figure in (run.train_days, run.gpu_hours, run.cost)))


def expected_outlook(estimate: Estimate) -> Outlook:
    return outlook_at(estimate, estimate.expected_step_time_s or estimate.step_time_s)


def likely_days(estimate: Estimate) -> tuple[float, float] | None:
    quick, slow = (outlook_at(estimate, step_s).days for step_s in estimate.step_time_interval_s)
    return (quick, slow) if quick and slow else None


def recommended_plan(result: SearchResult) -> Plan:
    """Of a search that has plans. One from before recommendations were made recommends its first."""
    return result.plans[(result.recommended_rank or 1) - 1]
