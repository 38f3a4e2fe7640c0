"""The constants of the memory that PyTorch does not count, chosen on a grid by the fit-or-not verdicts."""

from dataclasses import fields, replace
from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

from meshplan.models.estimates.estimate import stage_estimates
from meshplan.models.layout.axes import axes_of
from meshplan.models.workload.constants import Constants

from .cases import Case, source_sizes, sources_of

MEMORY_NAMES = ("context_gib", "communicator_gib", "fragmentation", "early_fragmentation")
PULL = 0.05  # toward the priors; with much less, one verdict throws a constant to the end of its range
SLACKS = np.geomspace(0.005, 0.2, 33)
UNEXPLAINED_VERDICTS = 0.05  # the share of runs that fit or fail for a cause that their job does not state


class MemoryFit(NamedTuple):
    constants: Constants
    fits_left_out: np.ndarray  # by run, under the constants that were chosen without its source
    allocator_slack: float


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


def fit_memory(cases: list[Case], constants: Constants) -> MemoryFit:
    ranges = {field.name: field.metadata["range"] for field in fields(Constants)}
    grid = np.array(list(product(*(np.geomspace(*ranges[name], 12) for name in MEMORY_NAMES))))
    terms = [memory_terms(case, constants) for case in cases]
    excess_gib = np.array([(term[:, :1] + term[:, 1:] @ grid.T).max(axis=0) for term in terms])
    oom = np.array([case.run.measured.oom for case in cases])
    # A soft step, 0.5 GiB wide, puts the line in the middle of a gap instead of at its edge.
    wrong = (1 + np.tanh(np.where(oom[:, None], -excess_gib, excess_gib) / 0.5)) / 2
    priors = [getattr(Constants(), name) for name in MEMORY_NAMES]
    pull = PULL * (np.log(grid / priors) ** 2).sum(axis=1)

    def choose(rows: np.ndarray) -> int:
        return int((wrong[rows & oom].mean(axis=0) + wrong[rows & ~oom].mean(axis=0) + pull).argmin())

    sources, said_no = sources_of(cases), np.zeros(len(cases), dtype=bool)
    for source in np.unique(sources):
        said_no[sources == source] = excess_gib[sources == source, choose(sources != source)] > 0
    best = choose(np.ones(len(cases), dtype=bool))
    values = {name: float(f"{value:.3g}") for name, value in zip(MEMORY_NAMES, grid[best], strict=True)}
    return MemoryFit(replace(constants, **values), ~said_no, _slack(cases, excess_gib[:, best], oom))


def _slack(cases: list[Case], excess_gib: np.ndarray, oom: np.ndarray) -> float:
    """The deviation of a run's true need about its estimate that makes the verdicts most likely."""
    over = np.log1p(excess_gib / [case.workload.gpu.memory_gib for case in cases])
    agrees = ndtr(np.where(oom, over, -over) / SLACKS[:, None])
    likelihood = np.log(UNEXPLAINED_VERDICTS / 2 + (1 - UNEXPLAINED_VERDICTS) * agrees) @ source_sizes(cases) ** -0.5
    return round(float(SLACKS[likelihood.argmax()]), 3)
