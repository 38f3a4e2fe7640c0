"""A site's training runs, as its stored measurements hold them."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

from ...models.hardware.table import CostTable
from ...models.inputs.jobs import load_job
from ...models.inputs.workloads import workload_of
from ...models.jobs.job import Job
from ...models.layout.layout import SWITCHES, Layout
from ...models.workload.reported import subject_of
from ...models.workload.resolve import layout_of_job
from ...models.workload.workload import Workload, features_of
from ...storage.measurements import Measurement

TIME_FIELDS = {"training_step": "step_time_s", "training_compute": "compute_time_s"}  # by a measurement's op
MEMORY_OP = "training_memory"  # it has no time; its shape says whether the run ran out, and what it used
RUN_OPS = (*TIME_FIELDS, MEMORY_OP)

Item = TypeVar("Item")


@dataclass(eq=False)
class Report:
    measurement: Measurement
    measurement_id: int | None = None  # None: it comes with the present import

    @property
    def framework(self) -> str:
        return str(self.measurement.shape["job"]["software"]["framework"])

    @property
    def ran_out(self) -> bool:
        return bool(self.measurement.shape.get("oom"))

    @cached_property
    def job(self) -> Job:
        return load_job(self.measurement.shape["job"], allow_files=False)

    @cached_property
    def layout(self) -> Layout:
        return layout_of_job(self.workload(), self.job)

    @cached_property
    def identity(self) -> Hashable:
        return run_identity(self.workload(), self.layout)

    def workload(self, table: CostTable | None = None) -> Workload:
        return workload_of(self.job, 0, table, shared=True)

    def __str__(self) -> str:
        layout = self.layout
        degrees = [f"{axis} {size}" for axis in ("dp", "tp", "pp", "cp", "ep") if (size := getattr(layout, axis)) > 1]
        return f"{self.job.model.name} ({', '.join([*degrees, f'micro-batch {layout.micro_batch_size}'])})"


def run_identity(workload: Workload, layout: Layout) -> Hashable:
    """Equal for two runs of one thing, however their jobs are spelt and whatever they say of price or length."""
    software = workload.framework.name, workload.stack.without_features(), features_of(workload, layout)
    plain = layout.model_copy(update=dict.fromkeys(SWITCHES))  # a log states those that a job leaves to its defaults
    return subject_of(workload), workload.train.global_batch_size, software, plain


def reports_by_framework(members: Iterable[tuple[int | None, Measurement]]) -> dict[str, list[Report]]:
    by_framework = defaultdict(list)
    for measurement_id, measurement in members:
        if measurement.op in RUN_OPS and measurement.source == "runs":
            report = Report(measurement, measurement_id)
            by_framework[report.framework].append(report)
    return dict(by_framework)


def sample_of(items: Sequence[Item], most: int) -> list[Item]:
    """The last ones, and others evenly from the rest. Past a point, more runs cost time and teach nothing."""
    if len(items) <= most:
        return list(items)
    latest = most // 4
    earlier, places = len(items) - latest, most - latest
    return [items[place * earlier // places] for place in range(places)] + list(items[earlier:])
