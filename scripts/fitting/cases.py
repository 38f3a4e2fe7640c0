"""The built-in measured runs, ready to be priced under any constants and at any site."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from meshplan.models.estimates.sites import step_times_at
from meshplan.models.inputs.runs import MeasuredRun, read_runs
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.layout import Layout
from meshplan.models.workload.constants import Constants
from meshplan.models.workload.resolve import layout_of_job
from meshplan.models.workload.workload import Workload
from meshplan.planner.validation import BUILTIN_RUNS_PATH, OTHER_RUNS_PATH


class Case(NamedTuple):
    run: MeasuredRun
    workload: Workload
    layout: Layout
    is_ordinary: bool  # or else from a tuned benchmark

    @property
    def measured_s(self) -> float | None:
        return self.run.measured.step_time_s or self.run.measured.compute_time_s

    def log_errors(self, constants: Constants, sites: np.ndarray) -> np.ndarray:
        """Of predicted over measured, at each site. A constant may have a value for each."""
        communication = "all" if self.run.measured.step_time_s else "none"
        times_s = step_times_at(replace(self.workload, constants=constants), self.layout, sites, communication)
        return np.log(times_s / self.measured_s)


def load_cases() -> list[Case]:
    cases = []
    for path in (BUILTIN_RUNS_PATH, OTHER_RUNS_PATH):
        for run in read_runs(path):
            workload = workload_of(run.job, shared=True)
            cases.append(Case(run, workload, layout_of_job(workload, run.job), path == OTHER_RUNS_PATH))
    return cases


def sources_of(cases: Sequence[Case]) -> np.ndarray:
    return np.array([case.run.source for case in cases])


def source_sizes(cases: Sequence[Case]) -> np.ndarray:
    """By run: how many of the runs share its source."""
    sizes = Counter(case.run.source for case in cases)
    return np.array([sizes[case.run.source] for case in cases])
