"""What CP-SAT's memory constraints and Optuna's objective are worth, on jobs that the shipped weights never saw.

    python scripts/ablate_search.py [--jobs N]

Writes its two tables into docs/speed.md, whatever they show.
"""

import argparse
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import numpy as np

from meshplan.planner.cli.tune import SCENARIOS
from meshplan.planner.search.refine.cut import cut
from meshplan.planner.search.refine.finalists import Leaves
from meshplan.planner.search.refine.split import SplitModel
from meshplan.planner.search.rerank import (
    BOUND_ORDER,
    UNFIT,
    best_weights,
    default_rank_weights,
    shortlist,
    tune_order,
    work_order,
)
from meshplan.planner.search.tuning.scenarios import SIMULATIONS, TUNING_SEED, Scenario, builtin_jobs, solved

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
SECTION = re.compile(r"(?<=<!-- ablations -->\n).*?(?=<!-- /ablations -->)", re.DOTALL)
SEEDS = (2, 3, 4)
LEAVES_CUT = 10  # of each job, with and without the memory constraints


class Inverted:
    """To Optuna, the slowest timelines then look the best."""

    def __init__(self, leaves: Leaves):
        self.bounds, self.features, self.meshes, self._leaves = leaves.bounds, leaves.features, leaves.meshes, leaves

    def value(self, number: int) -> float:
        return -min(self._leaves.value(number), UNFIT * self.bounds.min())


def orders(leaves: Leaves, seed: int) -> dict[str, Mapping[str, float]]:
    def tuned(candidates: Leaves | Inverted) -> Mapping[str, float]:
        return best_weights(tune_order(candidates, default_rank_weights(), seed, lambda: False))

    return {
        "as shipped": tuned(leaves),
        "no Optuna: bound order": BOUND_ORDER,
        "objective inverted": tuned(Inverted(leaves)),
    }


def cuts_to_prove(leaves: Leaves, weights: Mapping[str, float]) -> int:
    """The first place: a leaf is cut unless one before it has come to less than its bound."""
    best, cuts = np.inf, 0
    for number in work_order(leaves, weights).tolist():
        if leaves.bounds[number] <= best:
            best, cuts = min(best, leaves.value(number)), cuts + 1
    return cuts


def without_memory(leaves: Leaves) -> tuple[int, int, float]:
    """Of the first leaves: those that get a split that fits, those that still do, and how much slower the best is."""
    numbers = [n for n in shortlist(leaves, BOUND_ORDER, LEAVES_CUT) if leaves.value(n) < np.inf]
    cuttings = [leaves.frontier.cutting(int(leaves.numbers[number])) for number in numbers]
    with patch.object(SplitModel, "_limit", lambda *_: None):
        times_s = np.array([cut(cutting).step_s for cutting in cuttings])
    return len(numbers), int(np.isfinite(times_s).sum()), times_s.min() / min(map(leaves.value, numbers)) - 1


def unseen(seed: int, jobs: int) -> list[Scenario]:
    seen = set(islice(builtin_jobs(TUNING_SEED), 3 * SCENARIOS))
    return solved((job for job in builtin_jobs(seed) if job not in seen), jobs, {}, lambda *_: None)


def table(headers: list[str], rows: list[list[str]]) -> Iterator[str]:
    return (f"| {' | '.join(row)} |\n" for row in (headers, ["---"] * len(headers), *rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=6, help="for each seed")
    jobs, by_order, by_memory = parser.parse_args().jobs, [], []
    for seed in SEEDS:
        scenarios = unseen(seed, jobs)
        tuned = [(scenario, orders(scenario.candidates, seed)) for scenario in scenarios]
        for name in tuned[0][1]:
            regrets = np.mean([scenario.regrets(weights[name]) for scenario, weights in tuned], axis=0)
            cuts = sum(cuts_to_prove(scenario.candidates, weights[name]) for scenario, weights in tuned)
            by_order.append([str(seed), name, *(f"{regret:.2%}" for regret in regrets), str(cuts)])
        fitted, still, slower = np.array([without_memory(scenario.candidates) for scenario in scenarios]).T
        counts = (len(scenarios), fitted.sum(), still.sum(), (slower > 1e-9).sum())
        by_memory.append(
            [str(seed), *(f"{count:.0f}" for count in counts), f"{slower.max():.1%}".replace("inf%", "no plan")]
        )
        print(*by_order[-3:], by_memory[-1], sep="\n", flush=True)
    order_headers = ["seed", "order", *(f"regret after {count}" for count in SIMULATIONS), "cuts to prove"]
    memory_headers = ["seed", "jobs", "layouts that fit", "without the constraints", "jobs that got slower", "at worst"]
    text = "".join([*table(order_headers, by_order), "\n", *table(memory_headers, by_memory)])
    PAGE.write_text(SECTION.sub(text, PAGE.read_text()))


if __name__ == "__main__":
    main()
