"""All that a table learns from its training runs, for each framework, in the form that is stored."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ...models.catalogue.fitted import VALIDATED
from ...models.estimates.sites import Belief, run_spread, site_belief
from ...models.frameworks import FRAMEWORKS
from ...models.hardware.table import CostTable
from ...models.workload.reported import model_key
from ...models.workload.site_spread import FACTOR_WORDS, SITE_FACTORS
from .comparison import Change, change_of
from .reports import TIME_FIELDS, Report, sample_of
from .site_fit import SiteFit, TimedRun, fit_site
from .site_memory import fit_margin
from .site_prior import factors_of_links, with_logged_links
from .succession import FAR_FROM_RUNS

MOST_FITTED_RUNS = 48
ODD_DEVIATIONS = 4  # of a run about its site


@dataclass
class Learnt:
    factors: dict[str, dict[str, float]] = field(default_factory=dict)
    sites: dict[str, dict[str, Any]] = field(default_factory=dict)  # as table_of_record reads them
    site_fits: dict[str, dict[str, Any]] = field(default_factory=dict)  # for the user, as are the rest
    site_memory: dict[str, dict[str, Any]] = field(default_factory=dict)
    changes: list[Change] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Ground:
    """What the runs are fitted on."""

    kernels: CostTable  # the new table's kernel times
    before: CostTable  # the table that was active
    logged_links: Collection[str]
    outdated_to: Mapping[str, int]  # by link: the last measurement from before it changed


def learn_times(learnt: Learnt, framework: str, reports: Sequence[Report], ground: Ground) -> None:
    timed = [report for report in reports if report.measurement.op in TIME_FIELDS]
    if not timed:
        return
    sample = sample_of(timed, MOST_FITTED_RUNS)
    runs = [_timed_run(report, ground) for report in sample]
    fit = fit_site(runs, ground.logged_links)
    site, models = _stored(fit.site), {key: _stored(belief) for key, belief in fit.models.items()}
    learnt.factors[framework] = site.pop("factors")
    learnt.sites.setdefault(framework, {}).update(site, models=models, noise_scale=round(fit.noise_scale, 3))
    learnt.site_fits[framework] = {
        "factors": learnt.factors[framework],
        "spreads": dict(zip(SITE_FACTORS, np.sqrt(fit.site.covariance.diagonal()).round(3).tolist(), strict=True)),
        "runs": len(timed),
        "error_before": float(np.abs(np.expm1(fit.before)).mean()),
        "error_after": float(np.abs(np.expm1(fit.after)).mean()),
        "trust": fit.trust,
    }
    pairs = [(1.0, _time_ratio(report, run, fit, ground.before)) for report, run in zip(sample, runs, strict=True)]
    learnt.changes.append(change_of(f"{framework} training steps", pairs, framework in ground.before.factors))
    if any(report.measurement_id is None for report in sample):
        learnt.conflicts += _conflicts(framework, sample, runs, fit, ground.logged_links)


def learn_memory(learnt: Learnt, framework: str, reports: Sequence[Report]) -> None:
    margin, conflicts = fit_margin(reports)
    learnt.sites.setdefault(framework, {})["memory_margin"] = margin
    learnt.site_memory[framework] = {"margin": margin, "ran_out": sum(report.ran_out for report in reports)}
    learnt.conflicts += conflicts


def learn_links(learnt: Learnt, logged_links: Collection[str]) -> None:
    """A log narrows its link for the frameworks that have no runs, too."""
    covariance = with_logged_links(VALIDATED.sites.covariance(), logged_links)
    for framework in FRAMEWORKS.keys() - learnt.factors.keys() if logged_links else ():
        learnt.sites.setdefault(framework, {})["covariance"] = covariance.round(8).tolist()


def _timed_run(report: Report, ground: Ground) -> TimedRun:
    measurement, own_id = report.measurement, report.measurement_id
    outdated = [link for link, last_id in ground.outdated_to.items() if own_id is not None and own_id <= last_id]
    compute_only = TIME_FIELDS[measurement.op] == "compute_time_s"
    return TimedRun(report.workload(ground.kernels), report.layout, measurement.time_us * 1e-6, compute_only, outdated)


def _stored(belief: Belief) -> dict[str, Any]:
    factors = dict(zip(SITE_FACTORS, np.exp(belief.mean).round(4).tolist(), strict=True))
    return {"factors": factors, "covariance": belief.covariance.round(8).tolist()}


def _time_ratio(report: Report, run: TimedRun, fit: SiteFit, before: CostTable) -> float:
    """Of the run's estimate, by the new table over the old."""
    old = run._replace(workload=report.workload(before))
    new_site = fit.models[model_key(run.workload.model)].mean
    return float(run.times_s(new_site[None])[0] / old.times_s(site_belief(old.workload).mean[None])[0])


def _conflicts(
    framework: str, reports: Sequence[Report], runs: Sequence[TimedRun], fit: SiteFit, logged_links: Collection[str]
) -> Iterator[str]:
    if fit.trust < 1 and len(runs) > 2 and np.abs(fit.after).max() > ODD_DEVIATIONS * run_spread(runs[0].workload):
        yield (
            f"the {framework} runs disagree in ways that no site factor explains, and a full fit would predict them "
            f"worse from each other: {fit.trust:.0%} of it is applied"
        )
    for report, run, error in zip(reports, runs, fit.after, strict=True):
        if abs(error) > ODD_DEVIATIONS * run_spread(run.workload):
            yield f"{report} took {np.exp(-error):.2f} times what the site's runs suggest: it counts for little"
    for link in sorted(logged_links):
        factor = float(np.exp(fit.site.mean @ factors_of_links([link])))
        if max(factor, 1 / factor) > FAR_FROM_RUNS:
            yield (
                f"the {framework} runs spend {factor:.2f} times as long on {FACTOR_WORDS[link]} as the "
                "nccl-tests logs say: run those tests again"
            )
