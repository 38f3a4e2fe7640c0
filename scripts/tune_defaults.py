"""Tunes the rank weights that ship, starting from bound order, and writes them and the regret table in docs/speed.md.

python scripts/tune_defaults.py

Run it when the cost model, the bound or the features change.
"""

import json
import re
import sys
from pathlib import Path

from meshplan.planner.cli.common import progress_bar
from meshplan.planner.cli.tune import SCENARIOS, TRIALS, regret_table
from meshplan.planner.search.rerank import BOUND_ORDER, DEFAULT_WEIGHTS_FILE
from meshplan.planner.search.tuning.fit import tune
from meshplan.planner.search.tuning.scenarios import TUNING_SEED, builtin_jobs, solved

PAGE = Path(__file__).parent.parent / "docs" / "speed.md"
SECTION = re.compile(r"(?<=<!-- regret -->\n).*?(?=<!-- /regret -->)", re.DOTALL)


def main() -> int:
    with progress_bar() as update:
        tuning = tune(
            solved(builtin_jobs(TUNING_SEED), SCENARIOS, {}, update), BOUND_ORDER, TRIALS, TUNING_SEED, update
        )
    DEFAULT_WEIGHTS_FILE.write_text(json.dumps(tuning.weights, indent=2) + "\n")
    headers, *rows = regret_table(tuning)
    text = f"Tuned on {tuning.tuned_on} scenarios in {TRIALS} trials; measured on {tuning.held_out} others.\n\n"
    text += "".join(f"| {' | '.join(row)} |\n" for row in (headers, ["---"] * len(headers), *rows))
    PAGE.write_text(SECTION.sub(text, PAGE.read_text()))
    print(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
