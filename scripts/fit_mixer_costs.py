"""Fits the formulas of scans and convolutions to the built-in tables: python scripts/fit_mixer_costs.py

It prints the values for models/hardware/mixing.py, with the errors of the present ones and of a table that lacks the
shape that it is asked for.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from meshplan.models.catalogue.cost_tables import BUILTIN_FOLDER, shipped_times_s
from meshplan.models.catalogue.gpus import find_gpu
from meshplan.models.hardware.gpu import Gpu
from meshplan.models.hardware.kernels import CausalConvolution, ChunkedScan, Kernel
from meshplan.models.hardware.mixing import CONVOLUTION_COSTS, SCAN_COSTS
from meshplan.models.hardware.rooflines import analytic_time_s
from meshplan.models.hardware.table import CostTable

GUESSES = {
    "passes": 1,
    "operand_passes": 5,
    "operand_flops": 3000,
    "element_flops": 3000,
    "step_s": 2e-6,
    "fixed_s": 2e-5,
}


def report(name: str, backward: bool, times_s: dict[tuple[Gpu, Kernel], float]) -> None:
    costs: Any = SCAN_COSTS if name in SCAN_COSTS else CONVOLUTION_COSTS
    present = costs[name][backward]
    fields = [field for field in present._fields if field in GUESSES]

    def values(logs: np.ndarray) -> Any:
        return present._replace(**{field: float(value) for field, value in zip(fields, np.exp(logs), strict=True)})

    def errors(cost: Any) -> np.ndarray:
        costs[name] = (costs[name][0], cost) if backward else (cost, costs[name][1])
        return np.log([analytic_time_s(*key) / time_s for key, time_s in times_s.items()])

    fitted = values(least_squares(lambda logs: errors(values(logs)), np.log([GUESSES[it] for it in fields])).x)
    formula, left_out = abs(np.expm1(errors(present))), []
    for (gpu, kernel), time_s in times_s.items():
        rest = {other: own_s for (card, other), own_s in times_s.items() if card is gpu and other != kernel}
        left_out.append(abs(CostTable(gpu, rest).timing(gpu, kernel).time_s / time_s - 1))
    print(
        f"{name} {'backward' if backward else 'forward'}: ({', '.join(f'{value:.3g}' for value in fitted)});",
        f"formula {formula.mean():.1%}, at worst {formula.max():.1%}; left out {np.mean(left_out):.1%}",
    )


if __name__ == "__main__":
    families: dict[tuple[str, bool], dict[tuple[Gpu, Kernel], float]] = defaultdict(dict)
    for card in (find_gpu(path.stem) for path in sorted(BUILTIN_FOLDER.glob("*.json"))):
        for measured, measured_s in shipped_times_s(card).items():
            if isinstance(measured, ChunkedScan | CausalConvolution):
                families[measured[0], measured.backward][card, measured] = measured_s
    for family, own in sorted(families.items()):
        report(*family, own)
