"""Searches to tune on, each solved to its optimum, and the split into those that are tuned on and those held out."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from ....models.architecture.counts import parameter_counts
from ....models.base.errors import InputError
from ....models.catalogue import builtin_models
from ....models.hardware.table import CostTable
from ....models.inputs.jobs import load_job
from ....models.jobs.job import Job
from ..best_first import Progress
from ..refine.finalists import Leaves, Refiner
from ..refine.frontier import Goal
from ..rerank import BOUND_ORDER, UNFIT, shortlist
from ..run import spaces_of

SIMULATIONS = (1, 3, 10)
FEWEST_LAYOUTS = 2 * max(SIMULATIONS)  # with fewer, any order would do
MESHES = 3  # a scenario has the leaves that a search for this many places makes
HELD_OUT_ONE_IN = 3
TUNING_SEED = 1  # of the scenarios that the shipped weights were tuned on
TRIES_A_SCENARIO = 3

GPUS = ("A100_80G_SXM", "H100_80G_SXM", "H800_80G_SXM", "B200_180G_SXM", "GB200_186G")
FRAMEWORKS = ("megatron", "megatron", "generic", "torchtitan", "deepspeed")
SEQ_LENS = (2048, 4096, 8192, 32768)
TOKENS_A_STEP = (2**21, 2**22, 2**24)
PARAMETERS_A_GPU = (2**26, 2**28, 2**30)


class Scenario(NamedTuple):
    job: Job
    candidates: Leaves
    optimum: float

    def regrets(self, weights: Mapping[str, float]) -> np.ndarray:
        """By how much the best so far misses the optimum, after each number of simulations in `SIMULATIONS`."""
        values = [self.candidates.value(n) for n in shortlist(self.candidates, weights, max(SIMULATIONS))]
        return np.array([min(min(values[:simulations]) / self.optimum, UNFIT) - 1 for simulations in SIMULATIONS])


def builtin_jobs(seed: int) -> Iterator[Job]:
    """Without end: each built-in model in turn, on a random cluster in proportion to its size."""
    dice, models = random.Random(seed), list(builtin_models())
    dice.shuffle(models)
    for model in cycle(models):
        gpus = max(parameter_counts(model).total // dice.choice(PARAMETERS_A_GPU), 8)
        seq_len = dice.choice(SEQ_LENS)
        yield load_job(
            {
                "model": model,
                "cluster": {"gpu": dice.choice(GPUS), "num_gpus": 1 << (gpus - 1).bit_length()},
                "train": {"seq_len": seq_len, "global_batch_size": dice.choice(TOKENS_A_STEP) // seq_len},
                "software": {"framework": dice.choice(FRAMEWORKS)},
            }
        )


def solved(jobs: Iterator[Job], wanted: int, tables: Mapping[str, CostTable], report: Progress) -> list[Scenario]:
    """Leaves out jobs that cannot be planned, or that have few layouts."""
    scenarios: list[Scenario] = []
    for job in islice(jobs, TRIES_A_SCENARIO * wanted):
        report("scenarios", len(scenarios), wanted)
        try:
            scenarios += filter(None, [scenario_of(load_job(job), tables)])
        except InputError:
            continue
        if len(scenarios) == wanted:
            break
    return scenarios


def scenario_of(job: Job, tables: Mapping[str, CostTable]) -> Scenario | None:
    """Its bounds are those from before any timeline."""
    refiner = Refiner(job, spaces_of(job, tables), BOUND_ORDER, None, lambda: False, _silent)
    frontier = refiner.frontier
    frontier.sweep(Goal(MESHES, np.arange(len(frontier.gpu_of_mesh))), lambda: False)
    leaves = Leaves(frontier, np.flatnonzero(np.isfinite(frontier.bounds)))
    if len(leaves.numbers) < FEWEST_LAYOUTS:
        return None
    optimum = np.inf
    for number in np.argsort(leaves.bounds, kind="stable").tolist():
        if leaves.bounds[number] < optimum:
            optimum = min(optimum, leaves.value(number))
    return Scenario(job, leaves, optimum) if optimum < np.inf else None


def split(scenarios: Sequence[Scenario]) -> tuple[list[Scenario], list[Scenario]]:
    """Those to tune on, and those held out. Where there are enough models, no model is in both."""
    if len(scenarios) < HELD_OUT_ONE_IN:
        problem = f"only {len(scenarios)} of the searches have {FEWEST_LAYOUTS} feasible layouts or more"
        raise InputError(problem, fix=f"Tuning needs {HELD_OUT_ONE_IN}: list more GPU counts or models, or pin less.")
    keys: Sequence[object] = [scenario.job.model.name for scenario in scenarios]
    if len(set(keys)) < HELD_OUT_ONE_IN:
        keys = range(len(scenarios))
    held_out = set(list(dict.fromkeys(keys))[HELD_OUT_ONE_IN - 1 :: HELD_OUT_ONE_IN])
    pairs = list(zip(scenarios, keys, strict=True))
    return [each for each, key in pairs if key not in held_out], [each for each, key in pairs if key in held_out]


def _silent(phase: str, done: int, total: int) -> None:
    pass
