"""Which of a search's plans to run at a site that is not fully known, and why."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.estimates.sites import site_belief, step_times_at
from ...models.jobs.results import Estimate
from ...models.workload.site_spread import FACTOR_WORDS, SITE_FACTORS
from ...models.workload.workload import Workload

POOR_DEVIATIONS = 1.28  # one site in ten is worse


class Recommendation(NamedTuple):
    rank: int
    because: str | None  # None for the first


def recommend(plans: Sequence[Estimate], values: Sequence[float], workloads: Sequence[Workload]) -> Recommendation:
    """`values` are the objective's on paper, the least first. Every objective grows in proportion to the step time."""
    expected = [
        value * (plan.expected_step_time_s or plan.step_time_s) / plan.step_time_s
        for plan, value in zip(plans, values, strict=True)
    ]
    best = int(np.argmin(expected))
    if best == 0:
        return Recommendation(1, None)
    first, chosen = (_losses(workloads[index], plans[index]) for index in (0, best))
    weakest = int((first - chosen).argmax())
    behind, ahead = values[best] / values[0] - 1, 1 - expected[best] / expected[0]
    return Recommendation(
        best + 1,
        f"{behind:.1%} behind the first on paper but {ahead:.1%} ahead on average, as it leans less on "
        f"{FACTOR_WORDS[SITE_FACTORS[weakest]]}: a poor site adds {chosen[weakest]:.0%}, not {first[weakest]:.0%}",
    )


def _losses(workload: Workload, plan: Estimate) -> np.ndarray:
    """By site factor: the share that the step grows by where that factor alone is poor."""
    mean, covariance = site_belief(workload)
    poor = mean + POOR_DEVIATIONS * np.diag(np.sqrt(covariance.diagonal()))
    return step_times_at(workload, plan.layout, poor) / plan.step_time_s - 1
