"""Fit the cost model's constants to the built-in measured runs, and report the error with each source left out.

    python scripts/fit_constants.py [--write]

Time constants minimise a robust loss on log(predicted / measured), held toward their priors, with sources weighing
about equally. The four memory constants are chosen on a grid, by the fit-or-not verdicts. `--write` stores the
constants, and what estimates say about their own error; `scripts/accuracy_page.py` then refreshes the docs.
"""

import argparse
import json
from collections import Counter
from dataclasses import asdict, fields, replace
from itertools import product
from typing import NamedTuple

import numpy as np

from meshplan.models.catalogue.fitted import DEFAULT_CONSTANTS, FITTED_PATH, VALIDATED_PATH
from meshplan.models.costs.step import layout_costs
from meshplan.models.estimates import validity
from meshplan.models.estimates.estimate import stage_estimates
from meshplan.models.inputs.runs import MeasuredRun, read_runs
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import axes_of
from meshplan.models.layout.layout import Layout
from meshplan.models.workload.constants import Constants
from meshplan.models.workload.resolve import resolve_layout
from meshplan.models.workload.workload import Workload
from meshplan.planner.calibration.robust_fit import Loss, best_point, slopes_at
from meshplan.planner.validation import BUILTIN_RUNS_PATH
from meshplan.planner.validation.score import Prediction, by_source, score

MEMORY_NAMES = ("context_gib", "communicator_gib", "fragmentation", "early_fragmentation")
TIME_FIELDS = [field for field in fields(Constants) if field.name not in MEMORY_NAMES]
PRIOR = np.log([field.default for field in TIME_FIELDS])
LOW, HIGH = np.log([field.metadata["range"] for field in TIME_FIELDS]).T
PRIOR_WEIGHT = 0.15  # a constant half its range from its prior costs as much as 4% of error on one source
NOISE = 0.03  # errors below this count quadratically, larger ones linearly
SMALL_SOURCE_RUNS = 6  # a source with fewer runs than about this weighs less than the others
RANKING_WEIGHT = 0.5  # of errors relative to the other layouts of the same sweep
INTERVAL_PERCENTILES = (10, 90)


class Case(NamedTuple):
    run: MeasuredRun
    workload: Workload
    layout: Layout

    @property
    def measured_s(self) -> float | None:
        return self.run.measured.step_time_s or self.run.measured.compute_time_s


def load_cases() -> list[Case]:
    cases = []
    for run in read_runs(BUILTIN_RUNS_PATH):
        workload = workload_of(run.job)
        cases.append(Case(run, workload, resolve_layout(workload, run.job.layout, run.job.cluster.num_gpus[0])))
    return cases


def constants_at(point: np.ndarray) -> Constants:
    values = {field.name: float(f"{value:.4g}") for field, value in zip(TIME_FIELDS, np.exp(point), strict=True)}
    return replace(DEFAULT_CONSTANTS, **values)


def log_errors(cases: list[Case], point: np.ndarray) -> np.ndarray:
    constants, errors = constants_at(point), []
    for case in cases:
        workload = replace(case.workload, constants=constants)
        costs = layout_costs(workload, case.layout)
        errors.append(costs.simulate(0, "all" if case.run.measured.step_time_s else "none")[0] / case.measured_s)
    return np.log(errors)


def loss_terms(cases: list[Case]) -> tuple[np.ndarray, np.ndarray]:
    """The matrix that turns errors into the loss's terms, and their weights."""
    sizes = Counter(case.run.source for case in cases)
    weights = np.array([1 / (sizes[case.run.source] + SMALL_SOURCE_RUNS) for case in cases])
    groups = np.array([case.run.group or case.run.id for case in cases])
    same = groups[:, None] == groups
    identity = np.eye(len(cases))
    return np.vstack([identity, identity - same / same.sum(1)]), np.concatenate([weights, RANKING_WEIGHT * weights])


def best_step(cases: list[Case], point: np.ndarray, errors: np.ndarray, slopes: np.ndarray, reach: float) -> np.ndarray:
    """The optimum of the linearised loss within `reach` of each constant's range."""
    mixing, weights = loss_terms(cases)
    span = HIGH - LOW
    loss = Loss("soft_l1", NOISE, NOISE * weights, PRIOR, np.diag(np.sqrt(2 * PRIOR_WEIGHT) / span))
    bounds = np.maximum(LOW, point - reach * span), np.minimum(HIGH, point + reach * span)
    return best_point(loss, point, mixing @ errors, mixing @ slopes, bounds)


def fit_time(cases: list[Case], point: np.ndarray, reaches: list[float]) -> tuple[np.ndarray, np.ndarray]:
    slopes = None
    for reach in reaches:
        errors = log_errors(cases, point)
        slopes = slopes_at(lambda at, rows: log_errors([cases[row] for row in rows], at), point, errors, slopes)
        point = best_step(cases, point, errors, slopes, reach)
    return point, slopes


def errors_left_out(cases: list[Case], point: np.ndarray, slopes: np.ndarray) -> np.ndarray:
    """Each run's error under constants fitted without its source. The refits reuse the full fit's slopes."""
    sources, errors = np.array([case.run.source for case in cases]), np.zeros(len(cases))
    for source in np.unique(sources):
        own, refitted = sources == source, point
        others = [case for case, left_out in zip(cases, own, strict=True) if not left_out]
        for reach in (0.4, 0.2, 0.1):
            refitted = best_step(others, refitted, log_errors(others, refitted), slopes[~own], reach)
        errors[own] = log_errors([case for case in cases if case.run.source == source], refitted)
    return errors


def memory_terms(case: Case, constants: Constants) -> np.ndarray:
    """By stage: GiB over capacity with no overhead, then the GiB that one unit of each memory constant adds."""

    def peaks(**values: float) -> np.ndarray:
        workload = replace(
            case.workload, constants=replace(constants, **{**dict.fromkeys(MEMORY_NAMES, 0.0), **values})
        )
        stages = stage_estimates(workload, workload.setup.pipeline_of(case.layout), axes_of(case.layout))
        return np.array([stage.peak_memory_gib for stage in stages])

    bare = peaks()
    return np.column_stack(
        [bare - case.workload.gpu.memory_gib, *(peaks(**{name: 1.0}) - bare for name in MEMORY_NAMES)]
    )


def fit_memory(cases: list[Case], constants: Constants) -> tuple[Constants, np.ndarray, np.ndarray]:
    """Also returns whether each run fits: by these constants, and by those chosen without the run's source."""
    ranges = {field.name: field.metadata["range"] for field in fields(Constants)}
    grid = np.array(list(product(*(np.geomspace(*ranges[name], 12) for name in MEMORY_NAMES))))
    terms = [memory_terms(case, constants) for case in cases]
    excess_gib = np.array([(term[:, :1] + term[:, 1:] @ grid.T).max(axis=0) for term in terms])
    oom = np.array([case.run.measured.oom for case in cases])
    # A soft step, 0.5 GiB wide, puts the line in the middle of a gap instead of at its edge.
    wrong = (1 + np.tanh(np.where(oom[:, None], -excess_gib, excess_gib) / 0.5)) / 2
    priors = [getattr(Constants(), name) for name in MEMORY_NAMES]
    pull = 1e-3 * (np.log(grid / priors) ** 2).sum(axis=1)

    def choose(rows: np.ndarray) -> int:
        return int((wrong[rows & oom].mean(axis=0) + wrong[rows & ~oom].mean(axis=0) + pull).argmin())

    sources, said_no = np.array([case.run.source for case in cases]), np.zeros(len(cases), dtype=bool)
    for source in np.unique(sources):
        said_no[sources == source] = excess_gib[sources == source, choose(sources != source)] > 0
    best = choose(np.ones(len(cases), dtype=bool))
    values = {name: float(f"{value:.3g}") for name, value in zip(MEMORY_NAMES, grid[best], strict=True)}
    return replace(constants, **values), excess_gib[:, best] <= 0, ~said_no


def summary(cases: list[Case], errors: dict[str, float], fits: np.ndarray) -> dict:
    """`errors` has the log error of each timed run. Allocated memory has no fitted constant but uneven routing's."""
    predictions = []
    for case, verdict in zip(cases, fits.tolist(), strict=True):
        time_s = case.measured_s and case.measured_s * float(np.exp(errors[case.run.id]))
        stages = stage_estimates(case.workload, case.workload.setup.pipeline_of(case.layout), axes_of(case.layout))
        predictions.append(Prediction(case.run, time_s, time_s, max(s.peak_allocated_gib for s in stages), verdict))
    sources = {source: score(own) for source, own in by_source(predictions).items()}
    return {
        **{name: round(value, 1) for name, value in score(predictions)},
        "by_source": {source: round(own.time_mean or own.compute_mean, 1) for source, own in sources.items()},
    }


def validated(cases: list[Case], timed: list[Case], left_out: np.ndarray) -> dict:
    kinds, sizes = np.array([validity.model_kind(case.workload) for case in timed]), loss_terms(timed)[1][: len(timed)]
    ratios = {}
    for kind in np.unique(kinds):
        order = np.argsort(-left_out[kinds == kind])
        share = np.cumsum(sizes[kinds == kind][order]) / sizes[kinds == kind].sum()
        ends = np.interp(np.array(INTERVAL_PERCENTILES) / 100, share, np.exp(-left_out[kinds == kind][order]))
        ratios[str(kind)] = ends.round(3).tolist()
    seen = [validity.categories(case.workload, case.layout) for case in timed]
    extents = [validity.extents(case.workload, case.layout) for case in timed]
    techniques = sorted({name for case in timed for name in validity.techniques(case.workload)})
    return {
        "measured_over_predicted": ratios,
        "seen": {name: sorted({values[name] for values in seen}) for name in seen[0]} | {"technique": techniques},
        "largest": {name: max(values[name] for values in extents) for name in extents[0]},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--write", action="store_true", help="store the result in the package")
    parser.add_argument("--quick", action="store_true", help="start from the stored constants, not from the priors")
    arguments = parser.parse_args()

    cases = load_cases()
    timed = [case for case in cases if case.measured_s]
    stored = np.clip(np.log([getattr(DEFAULT_CONSTANTS, field.name) for field in TIME_FIELDS]), LOW, HIGH)
    start, reaches = (stored, [0.2, 0.1]) if arguments.quick else (PRIOR, [0.25, 0.25, 0.2, 0.1, 0.05, 0.03])
    point, slopes = fit_time(timed, start, reaches)
    constants, fits, fits_left_out = fit_memory(cases, constants_at(point))
    left_out, ids = errors_left_out(timed, point, slopes), [case.run.id for case in timed]
    report = {
        "fitted": summary(cases, dict(zip(ids, log_errors(timed, point), strict=True)), fits),
        "left_out": summary(cases, dict(zip(ids, left_out, strict=True)), fits_left_out),
    }
    print(json.dumps(asdict(constants)), *(f"{name}: {json.dumps(part)}" for name, part in report.items()), sep="\n")
    if arguments.write:
        FITTED_PATH.write_text(json.dumps(asdict(constants), indent=2) + "\n")
        document = {**validated(cases, timed, left_out), "left_out": report["left_out"]}
        VALIDATED_PATH.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
