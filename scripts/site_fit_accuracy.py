"""How well a few of a site's runs predict its others.

    python scripts/site_fit_accuracy.py [RUNS...] [--draws N] [--trials]

A site is one source's timed runs on one GPU and framework, eight or more. Each draw fits five of them, as
`meshplan calibrate --runs` does, and scores the rest. Without files it takes the built-in runs. Figures are percent.

`--trials` replays `meshplan trials` instead, on each sweep of four or more layouts, in a database that starts empty.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import cast

import numpy as np

from meshplan.models.estimates.sites import Belief, draw_sites, likely_range, run_spread
from meshplan.models.inputs.jobs import job_to_dict
from meshplan.models.inputs.runs import MeasuredRun, read_runs
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.workload.reported import model_key
from meshplan.models.workload.resolve import layout_of_job
from meshplan.planner.calibration.run import Request, calibrate
from meshplan.planner.calibration.site_fit import TimedRun, fit_site
from meshplan.planner.trials.run import trials
from meshplan.planner.validation import BUILTIN_RUNS_PATH, OTHER_RUNS_PATH
from meshplan.storage.store import open_store

FITTED_RUNS = 5
SMALLEST_SITE = 8
SMALLEST_SWEEP = 4
MOST_SCORED = 40  # of a site's other runs, in each draw


def timed(run: MeasuredRun) -> TimedRun:
    workload, measured = workload_of(run.job, shared=True), run.measured
    time_s = measured.step_time_s or measured.compute_time_s or 0.0
    return TimedRun(workload, layout_of_job(workload, run.job), time_s, compute_only=not measured.step_time_s)


def scores(run: TimedRun, belief: Belief, noise_scale: float = 1.0) -> tuple[float, float, bool, float]:
    """The error before and after, whether the likely range holds, and its high end over its low."""
    before_s, after_s, *drawn_s = run.times_s(np.vstack([0 * belief.mean, belief.mean, draw_sites(belief)]))
    low_s, high_s = np.exp(likely_range(np.log(drawn_s), noise_scale * run_spread(run.workload)))
    return abs(before_s / run.time_s - 1), abs(after_s / run.time_s - 1), low_s <= run.time_s <= high_s, high_s / low_s


def one_draw(runs: list[TimedRun], seed: int) -> np.ndarray:
    shuffled = Random(seed).sample(runs, len(runs))
    fit, others = fit_site(shuffled[:FITTED_RUNS]), shuffled[FITTED_RUNS:][:MOST_SCORED]
    rows = []
    for run in others:
        own = fit.models.get(model_key(run.workload.model))
        rows.append(scores(run, own, fit.noise_scale) if own else scores(run, fit.site))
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


def replay(sweep: list[MeasuredRun]) -> list[float]:
    """The best of one and of two trials against the sweep's best; the same when told to stop, and the trials so far."""
    left, times_s, needed = dict(enumerate(sweep)), [], 0
    with TemporaryDirectory() as folder, open_store(Path(folder, "site.db")) as store:
        while left and not (needed and len(times_s) >= 2):
            named = trials(db=store, count=1, among=[(key, run.job) for key, run in left.items()])
            needed = needed or (len(times_s) if named.status == "done" else 0)
            run = left.pop(cast(int, named.trials[0].id))
            times_s.append(run.measured.step_time_s or 0.0)
            path = Path(folder, "run.jsonl")
            path.write_text(json.dumps({"job": job_to_dict(run.job), "measured": run.measured.model_dump()}))
            calibrate(Request(runs=[path], accept=True), store, lambda *_: None)
    best_s, needed = min(run.measured.step_time_s or 0.0 for run in sweep), needed or len(times_s)
    return [*(100 * (min(times_s[:count]) / best_s - 1) for count in (1, 2, needed)), needed]


def score_trials(runs: list[MeasuredRun]) -> None:
    sweeps: dict[str, dict[str, list[MeasuredRun]]] = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if run.group and run.measured.step_time_s:
            sweeps[run.source][run.group].append(run)
    print(f"{'source':22}{'after one':>12}{'after two':>12}{'at the end':>12}{'trials':>12}")
    means = []
    for source, own in sorted(sweeps.items()):
        if large := [sweep for sweep in own.values() if len(sweep) >= SMALLEST_SWEEP]:
            means.append(np.mean(list(map(replay, large)), axis=0))
            print_row(source, means[-1])
    print_row("mean of sources", np.mean(means, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="*", type=Path, default=[BUILTIN_RUNS_PATH, OTHER_RUNS_PATH])
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--trials", action="store_true")
    arguments = parser.parse_args()
    runs = [run for path in arguments.runs for run in read_runs(path) if not run.measured.oom]
    if arguments.trials:
        score_trials(runs)
    else:
        score_fits([run for run in runs if run.measured.step_time_s or run.measured.compute_time_s], arguments.draws)


if __name__ == "__main__":
    main()
