"""How well five of a site's runs predict its others, for each site among the built-in measured runs.

    python scripts/site_fit_accuracy.py [--draws N] [--write]

A site is one source's runs on one GPU and framework, eight or more. Each draw fits the site factors to five of them,
as `meshplan calibrate --runs` does, and scores the rest. The shipped constants were fitted on all these runs, so the
test is repeated from the constants' priors, which saw none. `--write` puts the table into docs/calibration.md.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path
from random import Random

import numpy as np

from meshplan.models.catalogue.cost_tables import builtin_table
from meshplan.models.catalogue.fitted import DEFAULT_CONSTANTS
from meshplan.models.inputs.runs import read_runs
from meshplan.models.workload.constants import Constants
from meshplan.planner.calibration.site_fit import TimedJob, fit_site, predicted_times_s
from meshplan.planner.calibration.sources.training_runs import TIME_FIELDS
from meshplan.planner.validation import BUILTIN_RUNS_PATH

FITTED_RUNS = 5
SMALLEST_SITE = 8
PAGE = Path(__file__).parents[1] / "docs" / "calibration.md"
HEADER = "| Source | Runs | Shipped constants | With five runs | Priors | With five runs |"


def sites_by_source() -> dict[str, list[list[TimedJob]]]:
    sites = defaultdict(list)
    for run in read_runs(BUILTIN_RUNS_PATH):
        if field := next((field for field in TIME_FIELDS.values() if getattr(run.measured, field)), None):
            key = run.source, run.job.cluster.gpus[0].name, run.job.software.framework
            sites[key].append(TimedJob(run.job, field, getattr(run.measured, field)))
    by_source = defaultdict(list)
    for (source, _, _), runs in sorted(sites.items()):
        if len(runs) >= SMALLEST_SITE:
            by_source[source].append(runs)
    return by_source


def errors(runs: list[TimedJob], constants: Constants, seed: int) -> list[float]:
    """Mean absolute error on the runs that were not fitted, in percent: without the site factors, and with them."""
    shuffled = Random(seed).sample(runs, len(runs))
    fitted, others = shuffled[:FITTED_RUNS], shuffled[FITTED_RUNS:]
    table = builtin_table(runs[0].job.cluster.gpus[0])
    own = table.with_factors(runs[0].job.software.framework, fit_site(table, fitted, constants).factors)
    measured_s = np.array([run.time_s for run in others])
    return [100 * np.abs(predicted_times_s(it, others, constants) / measured_s - 1).mean() for it in (table, own)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=5)
    parser.add_argument("--write", action="store_true")
    arguments = parser.parse_args()
    lines, figures = [HEADER, "|---|" + "--:|" * 5], []

    def add(label: str, runs: object, row: np.ndarray) -> None:
        lines.append(f"| {label} | {runs} | " + " | ".join(f"{figure:.1f}" for figure in row) + " |")
        print(lines[-1], flush=True)

    print(*lines, sep="\n")
    for source, sites in sites_by_source().items():
        draws = [(runs, seed) for runs in sites for seed in range(arguments.draws)]
        rows = [errors(runs, DEFAULT_CONSTANTS, seed) + errors(runs, Constants(), seed) for runs, seed in draws]
        figures.append(np.mean(rows, axis=0))
        add(source, sum(map(len, sites)), figures[-1])
    add("**Mean of sources**", "", np.mean(figures, axis=0))
    if arguments.write:
        PAGE.write_text(re.sub(rf"{re.escape(HEADER)}\n(\|.*\n)*", "\n".join(lines) + "\n", PAGE.read_text()))


if __name__ == "__main__":
    main()
