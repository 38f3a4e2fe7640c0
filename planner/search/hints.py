"""What lies outside a search's space, and would make its job quicker or make it fit."""

from collections.abc import Callable, Iterator
from itertools import combinations
from typing import Any, NamedTuple

from ...models.base.errors import InputError
from ...models.inputs.jobs import load_job
from ...models.jobs.job import Cluster, Job, LayoutPins
from ...models.jobs.results import Hint
from ...models.layout.savings import Offload
from .refine.finalists import Entry
from .space import odd_factor

LEAST_GAIN = 0.03
NEARBY_BATCH = 0.02
PLAIN_ODD_FACTORS = (1, 3, 5, 7)  # of GPU counts, which a few pipeline stages can take

Change = dict[str, Any]  # dotted job keys and their values

_QUICKER: tuple[Change, ...] = (
    {"software.ep_overlap": True},
    {"software.tp_overlap": True},
    {"software.cuda_graphs": "full"},
)
_SMALLER: tuple[Change, ...] = (
    {"software.fused_loss": True},
    {"train.optimizer_state_dtype": "bf16"},
    {"train.gradient_dtype": "bf16"},
)
_OFFLOADED: tuple[Change, ...] = tuple(
    {f"layout.offload.{part}": True} for part in ("optimizer", "weights", "activations")
)


class Hinter(NamedTuple):
    job: Job
    best_of: Callable[[Job], Entry | None]  # a search for one plan
    out_of_time: Callable[[], bool]

    def quicker(self, best: Entry) -> list[Hint]:
        """Settings are tried on the best plan's mesh alone, so a search with one of them may gain more."""
        near = self._on_mesh_of(best)
        tried = [self._tried(near, change) for change in self._new((*_QUICKER, *_SMALLER))]
        tried += self._other_sizes()
        return _hints(
            [(change, entry) for change, entry in filter(None, tried) if entry.value <= best.value * (1 - LEAST_GAIN)]
        )

    def fitting(self) -> list[Hint]:
        """Each change that is enough alone. If none is, each pair of them that is."""
        changes = list(self._new((*_SMALLER, *_OFFLOADED)))
        tried = list(filter(None, [*(self._tried(self.job, change) for change in changes), *self._other_sizes()]))
        if tried:
            return _hints(tried)
        pairs = [self._tried(self.job, first | second) for first, second in combinations(changes, 2)]
        return _hints(list(filter(None, pairs)))

    def _new(self, changes: tuple[Change, ...]) -> Iterator[Change]:
        """Those whose keys the job leaves at their defaults."""
        job = self.job
        sections = {"train": job.train, "software": job.software, "layout.offload": job.layout.offload or Offload()}
        stated = {
            f"{name}.{key}" for name, section in sections.items() for key in section.model_dump(exclude_defaults=True)
        }
        return (change for change in changes if stated.isdisjoint(change))

    def _other_sizes(self) -> Iterator[tuple[Change, Entry] | None]:
        """For a GPU count whose odd factor the batch does not have, as when a node is lost."""
        job = self.job
        if (
            len(job.cluster.num_gpus) != 1
            or job.train.global_batch_size % odd_factor(count := job.cluster.num_gpus[0]) == 0
        ):
            return
        fewer = sorted(factor << (count // factor).bit_length() - 1 for factor in PLAIN_ODD_FACTORS if factor < count)
        if job.search.use_all_gpus and odd_factor(count) not in PLAIN_ODD_FACTORS:
            found = self._tried(job, {"cluster.num_gpus": fewer[-2:]})
            yield found and ({"cluster.num_gpus": found[1].layout.held_gpus}, found[1])
        if not job.search.batch_tolerance:
            found = self._tried(job, {"search.batch_tolerance": NEARBY_BATCH})
            yield found and ({"train.global_batch_size": found[1].workload.train.global_batch_size}, found[1])

    def _on_mesh_of(self, best: Entry) -> Job:
        """With the plan's pipeline, and one that interleaves, which the experts' overlap needs."""
        layout, workload, pins = best.layout, best.workload, self.job.layout
        kept: dict[str, Any] = {axis: getattr(layout, axis) for axis in ("dp", "tp", "pp", "cp", "ep", "etp")}
        kept |= layout.model_dump(include={"gpus_per_rack", "idle_gpus", "rank_order"})
        if not (pins.vpp or pins.schedule or pins.stage_layers):
            kept["vpp"] = (layout.vpp, 2 if layout.pp > 1 and workload.model.experts else layout.vpp)
        cluster = Cluster(
            gpus=(workload.gpu,), num_gpus=(layout.held_gpus,), prices_per_gpu_hour=(workload.price_per_gpu_hour,)
        )
        return self.job.model_copy(update={"cluster": cluster, "layout": LayoutPins.model_validate(dict(pins) | kept)})

    def _tried(self, job: Job, change: Change) -> tuple[Change, Entry] | None:
        if self.out_of_time():
            return None
        try:
            entry = self.best_of(load_job(job, overrides=change))
        except InputError:  # the change does not suit the job's pins or its GPU
            return None
        return entry and (change, entry)


def _hints(found: list[tuple[Change, Entry]]) -> list[Hint]:
    return [
        Hint(change=change, step_time_s=entry.step_s) for change, entry in sorted(found, key=lambda pair: pair[1].value)
    ]
