"""What lies outside a search's space, and would make its job quicker or make it fit."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import combinations
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.costs.step import layout_costs
from ...models.estimates.estimate import stage_estimates
from ...models.inputs.jobs import gpu_counts, load_job
from ...models.inputs.workloads import workload_of
from ...models.jobs.changes import Change, changed_job
from ...models.jobs.job import Cluster, Job, LayoutPins
from ...models.jobs.results import Hint
from ...models.layout.axes import AXIS_NAMES, axes_of
from ...models.layout.layout import SWITCHES, Layout
from ...models.workload.workload import Workload
from .choices import always_broken
from .explain import leanest_spaces
from .leeway import with_leeway
from .refine.finalists import Entry
from .solve import fewest_gpus
from .space import Space, odd_factor

LEAST_GAIN = 0.03
LEAST_SAVING = 0.03  # of the GPU's memory; less is taken to open no quicker layout
NEARBY_BATCH = 0.02
PLAIN_ODD_FACTORS = (1, 3, 5, 7)  # of GPU counts, which a few pipeline stages can take

Found = tuple[Change, Entry]

_QUICKER: tuple[Change, ...] = (
    {"software.ep_overlap": True},
    {"software.tp_overlap": True},
    {"software.dp_overlap": True},
    {"software.cuda_graphs": "full"},
    {"software.compiled": True},
    {"train.gradient_dtype": "bf16"},
)
_SMALLER: tuple[Change, ...] = (
    {"software.fused_loss": True},
    {"software.attention": "flash"},
    {"train.optimizer_state_dtype": "bf16"},
)
_SMALLEST: tuple[Change, ...] = (
    {"train.gradient_dtype": "bf16"},
    {"train.optimizer_state_dtype": "int8"},
    {"layout.offload.optimizer": True},
    {"layout.offload.optimizer": True, "layout.offload.weights": True},
    {"layout.offload.activations": True},
)
_PLAINER: tuple[Change, ...] = (  # for a job that its framework refuses in every layout
    {"train.precision": "bf16"},
    {"train.optimizer": "adam"},
    {"train.optimizer_state_dtype": "fp32"},
    {"train.master_weights": False},
    {"train.master_weights": True},
)
_PINS = (*AXIS_NAMES, "pp", "vpp", "schedule", "stage_layers", "recompute_layers")


class Hinter(NamedTuple):
    job: Job
    best_of: Callable[[Job], Entry | None]  # a search for one plan
    out_of_time: Callable[[], bool]

    def quicker(self, best: Entry) -> list[Hint]:
        """A setting is priced in the best plan first. Only if it shows promise there are the meshes nearby searched."""
        if self.out_of_time():
            return []
        tried = [
            self._tried(near_plan(self.job, best, smaller_too=change in _SMALLER), own)
            for change in (*_QUICKER, *_SMALLER)
            if (own := self._outside(change)) and self._promises(best, own, by_memory=change in _SMALLER)
        ]
        found = filter(None, [*tried, *self._other_sizes()])
        return _hints((change, entry) for change, entry in found if entry.value <= best.value * (1 - LEAST_GAIN))

    def fitting(self, certain: Iterable[Change] = ()) -> list[Hint]:
        """Each change that is enough alone or, if none is, each such pair. `certain` are known to be enough."""
        if self.out_of_time():
            return []
        job, workload = self.job, workload_of(self.job)
        changes = [own for change in (*_SMALLER, *_SMALLEST) if (own := self._outside(change))]
        refused = always_broken(workload)
        changes = [each for each in changes if always_broken(_changed(workload, job, each)) <= refused]
        if refused:
            plainer = (*_PLAINER, {"train.lora.targets": "attention"}) if job.train.lora else _PLAINER
            changes = [each for each in plainer if always_broken(_changed(workload, job, each)) < refused] + changes
        sizes = self._other_sizes(any_distance=True)
        tried = [*self._unpinned(), *sizes, *(self._tried(job, change) for change in changes)]
        found: list[Found] = list(filter(None, tried))
        if not found:
            pairs = (first | second for first, second in combinations(changes, 2) if first.keys().isdisjoint(second))
            found = list(filter(None, (self._tried(job, pair) for pair in pairs)))
        found = [each for each in found if not any(_is_within(other, each[0]) for other, _ in found)]
        others = (change for change in certain if all(change.keys() != each.keys() for each, _ in found))
        return _hints(found) + _hints(filter(None, (self._tried(job, change) for change in others)))

    def _outside(self, change: Change) -> Change | None:
        """The change, under the keys that count in this job. None where the job has it, or its search chooses it."""
        job, own = self.job, {}
        for key, value in change.items():
            section, name, *part = key.split(".")
            if name in SWITCHES and getattr(job.layout, name) is not None:
                section = "layout"
            stated = getattr(getattr(job, section), name)
            if stated is None and job.search.refine and (name in SWITCHES or name == "offload"):
                return None
            if (getattr(stated, part[0], None) if part else stated) != value:
                own[".".join((section, name, *part))] = value
        widens = "train.optimizer_state_dtype" in own and job.train.optimizer_state_dtype == "int8"
        return None if widens else own or None

    def _promises(self, best: Entry, change: Change, by_memory: bool) -> bool:
        """The experts' overlap may need another pipeline, so the best plan cannot show its worth."""
        layout, job = best.layout, changed_job(self.job, _pins_of(best.layout))
        old, new = (_changed(best.workload, job, each) for each in ({}, change))
        if new.stack._replace(stated=old.stack.stated, switches=old.stack.switches) == old.stack:
            return False
        if new.stack.ep_overlap != old.stack.ep_overlap:
            return job.model.experts is not None
        if by_memory and _peak_gib(old, layout) - _peak_gib(new, layout) >= LEAST_SAVING * old.gpu.memory_gib:
            return True
        return layout_costs(new, layout).simulate(0)[0] <= best.step_s * (1 - LEAST_GAIN / 2)

    def _unpinned(self) -> Iterator[Found | None]:
        """Each pin set free in turn or, if that is not enough, all at once."""
        job, enough = self.job, False
        pinned = [axis for axis in _PINS if getattr(job.layout, axis)]
        for axes in [*([axis] for axis in pinned), *[pinned] * (len(pinned) > 1)]:
            if enough and len(axes) > 1:
                return
            if found := self._tried(job, {f"layout.{axis}": None for axis in axes}):
                enough, pins = True, _pins_of(found[1].layout)
                values = {axis: pins[f"layout.{axis}"] for axis in axes}
                yield (
                    {f"layout.{axis}": it for axis, it in values.items() if it not in getattr(job.layout, axis)},
                    found[1],
                )

    def _other_sizes(self, any_distance: bool = False) -> Iterator[Found | None]:
        """For a GPU count whose odd factor the batch does not have, as when a node is lost.

        With `any_distance`, for a job that does not fit at all, the count and the batch may move as far as need be.
        """
        job = self.job
        if (
            len(job.cluster.num_gpus) != 1
            or job.train.global_batch_size % odd_factor(count := job.cluster.num_gpus[0]) == 0
        ):
            return
        fewer = sorted(factor << (count // factor).bit_length() - 1 for factor in PLAIN_ODD_FACTORS if factor < count)
        if job.search.use_all_gpus and (any_distance or odd_factor(count) not in PLAIN_ODD_FACTORS):
            counts = (
                sorted({*fewer, *(2**power for power in range(count.bit_length()))}) if any_distance else fewer[-2:]
            )
            found = self._tried(job, {"cluster.num_gpus": counts})
            yield found and ({"cluster.num_gpus": found[1].layout.held_gpus}, found[1])
        if not job.search.batch_tolerance:
            found = self._tried(job, {"search.batch_tolerance": NEARBY_BATCH})
            yield found and ({"train.global_batch_size": found[1].workload.train.global_batch_size}, found[1])
            if any_distance and not found:
                sequences_a_gpu = max(round(job.train.global_batch_size / count), 1)
                yield self._tried(job, {"train.global_batch_size": sequences_a_gpu * count})

    def _tried(self, job: Job, change: Change) -> Found | None:
        """A balanced search is quick, so it picks the mesh, and only that one is refined."""
        if self.out_of_time():
            return None
        try:
            job = load_job(changed_job(job, change))
            entry = self.best_of(changed_job(job, {"search.refine": False}))
            if job.search.refine and entry:
                entries = filter(None, [entry, self.best_of(near_plan(job, entry))])
                entry = min(entries, key=lambda each: each.value)
            elif job.search.refine and _fits_at_its_leanest(job):
                entry = self.best_of(job)
        except InputError:  # the change does not suit the job's pins or its GPU
            return None
        return entry and (change, entry)


def near_plan(job: Job, entry: Entry, smaller_too: bool = False) -> Job:
    """On the plan's mesh and, for memory that is freed, those with half its tp or pp. It may always interleave."""
    layout, workload, pins = entry.layout, entry.workload, job.layout
    kept: dict[str, Any] = {axis: getattr(layout, axis) for axis in ("tp", "pp", "cp", "ep", "etp")}
    for axis in ("tp", "pp") if smaller_too else ():
        kept[axis] = getattr(pins, axis) or (kept[axis], max(kept[axis] // 2, 1))
    kept |= layout.model_dump(include={"gpus_per_rack", "idle_gpus", "rank_order"})
    if not (pins.vpp or pins.schedule or pins.stage_layers):
        kept["vpp"] = (1, 2, layout.vpp)
    cluster = Cluster(
        gpus=(workload.gpu,), num_gpus=(layout.held_gpus,), prices_per_gpu_hour=(workload.price_per_gpu_hour,)
    )
    return job.model_copy(update={"cluster": cluster, "layout": LayoutPins.model_validate(dict(pins) | kept)})


def _fits_at_its_leanest(job: Job) -> bool:
    counts = gpu_counts(job.cluster, job.search.max_gpus)
    spaces = (Space(workload_of(job, index), job.layout, job.search, counts) for index in range(len(job.cluster.gpus)))
    wider = (each for space in spaces for each in with_leeway(space))
    return any(fewest_gpus(lean) for space in wider for lean in leanest_spaces(job, space))


def _pins_of(layout: Layout) -> Change:
    return {f"layout.{name}": value for name, value in layout.model_dump(mode="json").items()}


def _changed(workload: Workload, job: Job, change: Change) -> Workload:
    changed = changed_job(job, change)
    setup = workload.setup.variant(workload.framework.stack(changed, workload.gpu))
    return replace(workload, setup=setup, train=changed.train)


def _peak_gib(workload: Workload, layout: Layout) -> float:
    stages = stage_estimates(workload, workload.setup.pipeline_of(layout), axes_of(layout))
    return max(stage.peak_memory_gib for stage in stages)


def _is_within(smaller: Change, larger: Change) -> bool:
    return len(smaller) < len(larger) and all(larger.get(key) == value for key, value in smaller.items())


def _hints(found: Iterable[Found]) -> list[Hint]:
    ranked = sorted(found, key=lambda pair: pair[1].value)
    return [Hint(change=change, step_time_s=entry.step_s) for change, entry in ranked]
