"""What each job could run on: its stored searches, by pool and size."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from ...models.base.limits import MAX_SWEEP_CELLS, check_limit
from ...models.jobs.fleet import Fleet
from ...models.jobs.results import Plan
from ...storage.cells import StoredCell, load_cells
from ...storage.store import Store
from ..api import active_tables
from ..sweeps.run import Sweep, stale_warning
from .problem import Option, Problem, worthwhile
from .sizes import Cell, job_of, option_of

RunSweep = Callable[[Sweep], None]  # runs and stores the cells that wait


class Menu:
    """Cost tables are read once, so that all of an allocation's plans rest on the same."""

    def __init__(self, fleet: Fleet, store: Store, run_sweep: RunSweep):
        self.fleet, self._store, self._run_sweep = fleet, store, run_sweep
        names = [pool.gpu.name for pool in fleet.pools]
        self._tables = active_tables(store, names)
        self.table_ids = {name: self._tables[name].cost_table_id if name in self._tables else None for name in names}
        self.found: dict[Cell, StoredCell] = {}
        self._faults = 0

    def search(self, cells: Sequence[Cell]) -> None:
        check_limit(len(cells), MAX_SWEEP_CELLS, "searches", field="jobs", fix="Give some jobs a `gpu` or `num_gpus`.")
        new = [cell for cell in cells if cell not in self.found]
        sweep = Sweep([job_of(self.fleet, cell) for cell in new], self._store, self._tables)
        if sweep.waiting:
            self._run_sweep(sweep)
        self._faults += sweep.faults
        stored = dict(load_cells(self._store, list(sweep.jobs)))
        self.found |= {cell: stored[key] for cell, key in zip(new, sweep.keys, strict=True)}

    def plan(self, cell: Cell) -> Plan:
        plan = self.found[cell].recommended
        assert plan
        return plan

    def problem(self, cells: Iterable[Cell]) -> Problem:
        """A job that fits in none of the cells has no option."""
        fleet = self.fleet
        options: list[list[Option]] = [[] for _ in fleet.jobs]
        for cell in cells:
            if plan := self.found[cell].recommended:
                options[cell.job].append(option_of(fleet, cell, plan))
        number = {entry.name: job for job, entry in enumerate(fleet.jobs)}
        return Problem(
            capacities=[pool.num_gpus for pool in fleet.pools],
            options=list(map(worthwhile, options)),
            deadlines={job: entry.deadline_days for job, entry in enumerate(fleet.jobs) if entry.deadline_days},
            order=[(number[name], job) for job, entry in enumerate(fleet.jobs) for name in entry.after],
            max_spend=fleet.max_cost,
        )

    def warnings(self) -> Iterator[str]:
        if self._faults:
            yield (
                f"{self._faults:,} of the searches failed, so their sizes were left out. Run it again, or see why: "
                'meshplan sql "SELECT * FROM failed_cells"'
            )
        yield from stale_warning(self._store, self.table_ids)
