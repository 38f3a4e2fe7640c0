"""The best plan for a checked run's GPUs and batch, within what its tool can be told."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...models.hardware.table import CostTable
from ...models.jobs.changes import changed_job
from ...models.jobs.job import Job, LayoutPins, SearchSettings
from ...models.layout.layout import SWITCHES, Layout
from ...models.workload.workload import Workload
from ..api import Progress
from ..search.run import run_search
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
    budget_s = job.search.time_budget_s
    settings = {
        "search.top": 1,
        "search.objective": "time",
        "search.use_all_gpus": True,
        "search.batch_tolerance": 0,
        "search.max_memory_fraction": min(max(limit_gib / workload.gpu.memory_gib, 0.001), 1),
        "search.time_budget_s": SEARCH_BUDGET_S if budget_s == SearchSettings().time_budget_s else budget_s,
        "cluster.num_gpus": job.cluster.num_gpus or gpu_count(job) + (job.layout.idle_gpus or 0),
    }
    if not _spells(tool, "stage_layers"):
        settings["search.refine"] = False
    result = run_search(changed_job(opened, settings), tables=tables, progress=progress)
    if not result.plans:
        return Best(None, result.status == "infeasible")
    layout = result.plans[0].layout
    found = attempt(_with_layout(opened, layout), workload)
    # Where the job's `software` says otherwise, the layout must say what the search took for granted.
    freed = [name for name in SWITCHES if getattr(job.software, name) is not None and getattr(layout, name) is None]
    said = {name: found.settings.get(name) for name in freed if found.settings.get(name) != getattr(job.software, name)}
    return Best(attempt(_with_layout(job, layout.model_copy(update=said)), workload), result.status == "proven")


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
    if not _spells(tool, "schedule") and pins.get("pp") != (1, 1):
        pins |= {axis: getattr(job.layout, axis) for axis in ("schedule", "vpp")}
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
