"""How well a few of a site's runs predict its others.

    python scripts/site_fit_accuracy.py [RUNS...] [--draws N]

A site is one source's timed runs on one GPU and framework, eight or more. Each draw fits five of them, as
`meshplan calibrate --runs` does, and scores the rest. Without files it takes the built-in runs. Figures are percent.
"""

import argparse
from collections import defaultdict
from pathlib import Path
from random import Random

import numpy as np

from meshplan.models.estimates.sites import Belief, draw_sites, likely_range, run_spread
from meshplan.models.inputs.runs import MeasuredRun, read_runs
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.workload.reported import model_key
from meshplan.models.workload.resolve import layout_of_job
from meshplan.planner.calibration.site_fit import TimedRun, fit_site
from meshplan.planner.validation import BUILTIN_RUNS_PATH

FITTED_RUNS = 5
SMALLEST_SITE = 8
MOST_SCORED = 40  # of a site's other runs, in each draw


def timed(run: MeasuredRun) -> TimedRun:
    workload, measured = workload_of(run.job, shared=True), run.measured
    time_s = measured.step_time_s or measured.compute_time_s or 0.0
    return TimedRun(workload, layout_of_job(workload, run.job), time_s, compute_only=not measured.step_time_s)


def scores(run: TimedRun, belief: Belief) -> tuple[float, float, bool, float]:
    """The error before and after, whether the likely range holds, and its high end over its low."""
    before_s, after_s, *drawn_s = run.times_s(np.vstack([0 * belief.mean, belief.mean, draw_sites(belief)]))
    low_s, high_s = np.exp(likely_range(np.log(drawn_s), run_spread(run.workload)))
    return abs(before_s / run.time_s - 1), abs(after_s / run.time_s - 1), low_s <= run.time_s <= high_s, high_s / low_s


def one_draw(runs: list[TimedRun], seed: int) -> np.ndarray:
    shuffled = Random(seed).sample(runs, len(runs))
    fit, others = fit_site(shuffled[:FITTED_RUNS]), shuffled[FITTED_RUNS:][:MOST_SCORED]
    rows = [scores(run, fit.models.get(model_key(run.workload.model), fit.site)) for run in others]
    return np.mean(rows, axis=0) * [100, 100, 100, 1]


def print_row(label: str, figures: np.ndarray) -> None:
    print(f"{label:22}" + "".join(f"{figure:12.{2 if figure < 3 else 1}f}" for figure in figures), flush=True)


def score_fits(runs: list[MeasuredRun], draws: int) -> None:
    sites: dict[str, dict[object, list[MeasuredRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        sites[run.source][run.job.cluster.gpus[0].name, run.job.software.framework].append(run)
    print(f"{'source':22}{'error':>12}{'after five':>12}{'range holds':>12}{'high/low':>12}")
    means = []
    for source, own in sorted(sites.items()):
        if large := [list(map(timed, site)) for site in own.values() if len(site) >= SMALLEST_SITE]:
            means.append(np.mean([one_draw(site, seed) for site in large for seed in range(draws)], axis=0))
            print_row(source, means[-1])
    print_row("mean of sources", np.mean(means, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, default=[BUILTIN_RUNS_PATH])
    parser.add_argument("--draws", type=int, default=5)
    arguments = parser.parse_args()
    runs = [run for path in arguments.runs for run in read_runs(path) if not run.measured.oom]
    score_fits([run for run in runs if run.measured.step_time_s or run.measured.compute_time_s], arguments.draws)


if __name__ == "__main__":
    main()
