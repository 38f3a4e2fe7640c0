"""The best plan for a checked run's GPUs and batch, within what its tool can be told."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models.hardware.table import CostTable
from ...models.jobs.changes import changed_job
from ...models.jobs.job import Job, LayoutPins, SearchSettings
from ...models.layout.layout import SWITCHES, Layout
from ...models.workload.workload import Workload
from ..api import Progress
from ..search.hints import near_plan
from ..search.refine.finalists import Entry
from ..search.run import best_entry, timer
from .attempt import Attempt, attempt
from .moves import gpu_count, pinned
from .tools import JOB_FILE, Tool

SEARCH_BUDGET_S = 2.0


class Best(NamedTuple):
    attempt: Attempt | None  # of the user's own job, with the plan's layout in place of theirs
    proven: bool


def best_plan(
    job: Job,
    workload: Workload,
    tool: Tool,
    limit_gib: float,
    tables: Mapping[str, CostTable],
    progress: Progress | None,
) -> Best:
    opened = _opened(job, tool)
    settings = {
        "search.objective": "time",
        "search.use_all_gpus": True,
        "search.batch_tolerance": 0,
        "search.max_memory_fraction": min(max(limit_gib / workload.gpu.memory_gib, 0.001), 1),
        "search.refine": job.search.refine and (_spells(tool, "stage_layers") or opened.layout.pp == (1,)),
        "cluster.num_gpus": job.cluster.num_gpus or gpu_count(job) + (job.layout.idle_gpus or 0),
    }
    entry, proven = _searched(changed_job(opened, settings), tables, progress)
    if entry is None:
        return Best(None, proven)
    layout = entry.layout
    found = attempt(_with_layout(opened, layout), workload)
    # Where the job's `software` says otherwise, the layout must say what the search took for granted.
    freed = [name for name in SWITCHES if getattr(job.software, name) is not None and getattr(layout, name) is None]
    said = {name: found.settings.get(name) for name in freed if found.settings.get(name) != getattr(job.software, name)}
    return Best(attempt(_with_layout(job, layout.model_copy(update=said)), workload), proven)


def _searched(job: Job, tables: Mapping[str, CostTable], progress: Progress | None) -> tuple[Entry | None, bool]:
    """The quick searches come first, so that the budget leaves a good plan however early it ends the whole one."""
    stated_s = job.search.time_budget_s
    ran_out = timer(SEARCH_BUDGET_S if stated_s == SearchSettings().time_budget_s else stated_s)

    def out_of_time() -> bool:
        if progress:
            progress("search", 0, 1)
        return ran_out()

    found = [best_entry(changed_job(job, {"search.refine": False}), tables, out_of_time)]
    if job.search.refine:
        near = [near_plan(job, entry, smaller_too=False) for entry in filter(None, found)]
        found += [best_entry(each, tables, out_of_time) for each in (*near, job) if not out_of_time()]
    return min(filter(None, found), key=lambda entry: entry.value, default=None), not out_of_time()


def _spells(tool: Tool, name: str) -> bool:
    return tool.spellings is None or tool is JOB_FILE or name in tool.spellings


def _has_another(tool: Tool, name: str, value: Any) -> bool:
    spelling = (tool.spellings or {}).get(name)
    return any(other != value for other in spelling) if isinstance(spelling, Mapping) else _spells(tool, name)


def _opened(job: Job, tool: Tool) -> Job:
    """All is left to the search but what the tool has no word for."""
    pins: dict[str, Any] = {
        axis: (1, pinned(job, axis)) for axis in ("tp", "pp", "cp", "ep") if not _spells(tool, axis)
    }
    for axis in ("zero", "recompute", "schedule", "vpp"):
        if isinstance(spelling := (tool.spellings or {}).get(axis), Mapping):
            pins[axis] = list(dict.fromkeys((*spelling, *getattr(job.layout, axis))))
    pins |= {axis: getattr(job.layout, axis) for axis in ("zero", "recompute") if not _spells(tool, axis)}
    if not _spells(tool, "schedule") and pins.get("pp") != (1, 1):
        pins |= {axis: getattr(job.layout, axis) for axis in ("schedule", "vpp")}
    if not _spells(tool, "recompute_layers") and pins.get("pp") == (1, 1):
        pins["recompute_layers"] = [0]
    if not _spells(tool, "offload.optimizer"):
        pins["offload"] = job.layout.offload or False
    if not _spells(tool, "recompute_modules") and job.layout.recompute_modules:
        pins["recompute_modules"] = job.layout.recompute_modules
    own = job.switched_software
    freed = dict.fromkeys(
        name for name in SWITCHES if name != "loss_kernel" and _has_another(tool, name, getattr(own, name))
    )
    stated = {name: value for name, value in pins.items() if value != ()}
    software = own.model_copy(update=freed)
    return job.model_copy(update={"software": software, "layout": LayoutPins.model_validate(stated)})


def _with_layout(job: Job, layout: Layout) -> Job:
    return job.model_copy(update={"layout": LayoutPins.model_validate(dict(layout))})
