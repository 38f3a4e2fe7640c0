"""A sweep's answer: each cell's best plan, the Pareto fronts, and where scaling stops paying."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...models.base.values import SECONDS_PER_DAY, SECONDS_PER_HOUR
from ...models.catalogue.evidence import datasheet_only
from ...models.jobs.job import Job, Lora, Software, Train
from ...models.jobs.results import CalendarTime
from ...models.layout.layout import LAYOUT_COLUMNS, Layout
from ...storage.cells import StoredCell, load_cells
from ...storage.store import Store

PAYING_EFFICIENCY = 0.8  # of the most tokens for a GPU-hour that any count of the same GPU and settings gives
NOMINAL_TOKENS = 10**12  # what days and GPU-hours are compared for, when a job gives no total

SETTINGS = (
    *(name for name in (*Train.model_fields, *Software.model_fields) if name != "lora"),
    *(f"lora_{name}" for name in Lora.model_fields),
)
_WORK = ("seq_len", "total_tokens")  # with the model: cells that differ in these are no alternatives to each other
_FIGURES = ("plan_id", "step_time_s", "peak_memory_gib", "tokens_per_s", "mfu", "train_days", "gpu_hours", "cost")


class Point(NamedTuple):
    """A cell that has a plan. With `reliability`, its figures count failures."""

    cell: int  # its place in `Summary.rows`
    days: float
    gpu_hours: float
    cost: float | None


class Series(NamedTuple):
    """Cells that differ only in their GPU count, fewest first."""

    gpu: str
    settings: dict[str, Any]  # those that vary in its comparison
    points: list[Point]
    datasheet_only: bool = False

    def efficiency(self, point: Point) -> float:
        return min(other.gpu_hours for other in self.points) / point.gpu_hours

    @property
    def knee(self) -> Point:
        """The fastest that still pays."""
        return min((p for p in self.points if self.efficiency(p) >= PAYING_EFFICIENCY), key=lambda point: point.days)

    @property
    def past_knee(self) -> Point | None:
        return next(iter(self.points[self.points.index(self.knee) + 1 :]), None)


class Comparison(NamedTuple):
    """The ways to train one model on the same tokens."""

    model: str
    seq_len: int
    total_tokens: int | None
    spend: str  # "cost" if every cell has a price, else "gpu_hours"
    front: list[Point]  # fastest first
    series: list[Series]


class Summary(NamedTuple):
    rows: list[dict[str, Any]]  # one for each cell, with the same plain keys
    comparisons: list[Comparison]
    counts_failures: bool
    recommended_layouts: dict[int, Layout]  # by cell, where the recommended plan is not the best on paper


def summarise(jobs: Mapping[str, Job], store: Store) -> Summary:
    """`jobs` is by cell key."""
    rows: list[dict[str, Any]] = []
    points: dict[Point, Job] = {}
    recommended = {}
    for key, cell in load_cells(store, list(jobs)):
        if cell.best:
            points[_point(len(rows), jobs[key], cell)] = jobs[key]
        if cell.recommended and cell.recommended.rank > 1:
            recommended[len(rows)] = cell.recommended.layout
        rows.append(_row(jobs[key], cell))
    comparisons = [
        _compare(alike, points, rows)
        for alike in _grouped(points, lambda point: (points[point].model, *(rows[point.cell][name] for name in _WORK)))
    ]
    for comparison in comparisons:
        for point in comparison.front:
            rows[point.cell]["pareto"] = True
    return Summary(rows, comparisons, any(job.reliability for job in jobs.values()), recommended)


def pareto_front(points: Iterable[Point], spend: str) -> list[Point]:
    """Those that no other beats in days or in spend without losing in the other. Of equals, the first stays."""
    front: list[Point] = []
    for point in sorted(points, key=lambda point: (point.days, getattr(point, spend), point.cell)):
        if not front or getattr(point, spend) < getattr(front[-1], spend):
            front.append(point)
    return front


def scaling_rows(summary: Summary) -> list[dict[str, Any]]:
    """For each series: the GPU count up to which scaling pays, and what the next count would give and take."""
    rows = []
    for comparison in summary.comparisons:
        for series in comparison.series:
            knee, past = series.knee, series.past_knee
            cell = summary.rows[knee.cell]
            rows.append(
                {name: cell[name] for name in ("model", "gpu", *SETTINGS)}
                | {
                    "pays_up_to_gpus": cell["num_gpus"],
                    "plan_id": cell["plan_id"],
                    "next_gpus": past and summary.rows[past.cell]["num_gpus"],
                    "next_speedup": past and knee.days / past.days,
                    "next_gpu_hours_ratio": past and past.gpu_hours / knee.gpu_hours,
                }
            )
    return rows


def _row(job: Job, cell: StoredCell) -> dict[str, Any]:
    plan, failures = cell.best, cell.best and cell.best.with_failures
    row = {"model": job.model.name, "gpu": job.cluster.gpus[0].name, "num_gpus": job.cluster.num_gpus[0]}
    row |= job.settings() | {"status": cell.status, "search_id": cell.search_id, "pareto": False}
    row |= {name: plan and getattr(plan, name) for name in _FIGURES}
    if job.reliability:
        for name in CalendarTime.model_fields:
            row[f"{name}_with_failures" if name in _FIGURES else name] = failures and getattr(failures, name)
    layout, switches = (plan.layout.columns(), plan.layout.switches()) if plan else ({}, {})
    row |= {name: layout.get(name) for name in LAYOUT_COLUMNS}
    # Apart from the settings of the same names, which tell one cell from another.
    row["switches"] = ",".join(f"{name}={str(value).lower()}" for name, value in switches.items()) or None
    row["reason"] = " ".join(cell.reasons) or None
    low_s, high_s = plan.step_time_interval_s if plan else (None, None)
    recommended = cell.recommended
    return row | {
        "expected_step_time_s": plan and plan.expected_step_time_s,
        "step_time_low_s": low_s,
        "step_time_high_s": high_s,
        "recommended_plan_id": recommended and recommended.plan_id,
        "recommended_expected_step_time_s": recommended and recommended.expected_step_time_s,
        "recommended_because": cell.recommended_because,
        "datasheet_only": plan and datasheet_only(job.cluster.gpus[0], plan.cost_table_id),
    }


def _point(number: int, job: Job, cell: StoredCell) -> Point:
    plan, price = cell.best, job.cluster.prices_per_gpu_hour[0]
    assert plan
    run = plan.with_failures or plan
    if run.train_days and run.gpu_hours:
        return Point(number, run.train_days, run.gpu_hours, run.cost)
    seconds = NOMINAL_TOKENS / plan.tokens_per_s / (plan.with_failures.goodput if plan.with_failures else 1)
    gpu_hours = seconds * plan.num_gpus / SECONDS_PER_HOUR
    return Point(number, seconds / SECONDS_PER_DAY, gpu_hours, price and gpu_hours * price)


def _compare(points: list[Point], jobs: Mapping[Point, Job], rows: Sequence[Mapping[str, Any]]) -> Comparison:
    spend = "cost" if all(point.cost for point in points) else "gpu_hours"
    varied = [name for name in SETTINGS if len({rows[point.cell][name] for point in points}) > 1]
    series = []
    for alike in _grouped(points, lambda point: (jobs[point].cluster.gpus, jobs[point].train, jobs[point].software)):
        row = rows[alike[0].cell]
        alike.sort(key=lambda point: rows[point.cell]["num_gpus"])
        series.append(Series(row["gpu"], {name: row[name] for name in varied}, alike, row["datasheet_only"]))
    return Comparison(row["model"], row["seq_len"], row["total_tokens"], spend, pareto_front(points, spend), series)


def _grouped(points: Iterable[Point], key: Callable[[Point], Hashable]) -> Iterable[list[Point]]:
    groups = defaultdict(list)
    for point in points:
        groups[key(point)].append(point)
    return groups.values()
