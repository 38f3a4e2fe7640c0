"""`meshplan tune`."""

import random
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .common import DbOption, JsonOption, print_facts, print_heading, print_json, print_table, print_text, progress_bar

if TYPE_CHECKING:
    from ..search.tuning.fit import Tuning

SCENARIOS = 24
TRIALS = 200


def command(
    job: Annotated[
        Path | None, typer.Argument(metavar="JOB", help="A sweep whose cells are the scenarios. Default: a broad mix.")
    ] = None,
    scenarios: Annotated[
        int, typer.Option(min=3, max=500, metavar="N", help="Searches to use. A third are held out.")
    ] = SCENARIOS,
    trials: Annotated[int, typer.Option(min=1, max=5000, metavar="N", help="Optuna trials.")] = TRIALS,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="Seeds scenarios and trials.")] = 0,
    no_store: Annotated[bool, typer.Option("--no-store", help="Do not store the weights.")] = False,
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Fit the rerank weights across many searches, and store them. Later searches start from them.

    The weights decide which layouts a search simulates first. They cannot change a proven ranking.
    """
    from ...models.inputs.jobs import load_sweep
    from ...storage.settings import latest_rank_weights, save_rank_weights
    from .. import api
    from ..search.rerank import default_rank_weights
    from ..search.tuning.fit import tune
    from ..search.tuning.scenarios import builtin_jobs, solved

    cells = load_sweep(job) if job else []
    jobs = iter(random.Random(seed).sample(cells, len(cells))) if job else builtin_jobs(seed)
    with api.opened(db, create=not no_store) as store, progress_bar() as update:
        stored = latest_rank_weights(store)
        start = stored.weights if stored else default_rank_weights()
        tuning = tune(solved(jobs, scenarios, api.active_tables(store), update), start, trials, seed, update)
        regrets = [regret._asdict() for regret in tuning.regrets]
        report = tuning._asdict() | {"regrets": regrets, "trials": trials, "seed": seed}
        weights_id = None if no_store else save_rank_weights(store, tuning.weights, report)
    if as_json:
        print_json({"rank_weights_id": weights_id, **report})
        return
    print_heading(f"Weights, tuned on {tuning.tuned_on} scenarios in {trials} trials")
    print_facts((name, f"{weight:+.4f}") for name, weight in tuning.weights.items())
    print_heading(f"\nRegret on {tuning.held_out} other scenarios: mean / worst")
    headers, *rows = regret_table(tuning)
    print_table(headers, rows)
    if weights_id is not None:
        print_text("\nStored: searches and sweeps on this database now start from these weights.")


def regret_table(tuning: "Tuning") -> list[list[str]]:
    """With its headers. `first optimal` is the share of scenarios that one simulation gets right."""
    from ..search.tuning.scenarios import SIMULATIONS

    rows: dict[str, list[str]] = {}
    for regret in tuning.regrets:
        row = rows.setdefault(regret.order, [regret.order, f"{regret.optimal:.0%}"])
        row.append(f"{regret.mean:.2%} / {regret.worst:.1%}")
    return [["order", "first optimal", *(f"after {count}" for count in SIMULATIONS)], *rows.values()]
