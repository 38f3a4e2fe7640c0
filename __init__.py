"""meshplan: plans LLM training runs.

job = meshplan.load_job("job.yaml")
meshplan.search(job).plans[0].step_time_s
meshplan.estimate(job).peak_memory_gib
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .models.base.errors import InputError, MeshplanError
    from .models.inputs.jobs import load_job
    from .models.jobs.fleet import Allocation
    from .models.jobs.job import Job
    from .models.jobs.results import Estimate, Plan, SearchResult
    from .models.layout.layout import Layout
    from .planner.allocation.run import allocate
    from .planner.api import estimate, search
    from .planner.checking.results import Check
    from .planner.checking.run import check
    from .planner.exports.stored import export_plan, write_plan_folder
    from .planner.importing.run import import_run
    from .planner.trials.results import Trials
    from .planner.trials.run import trials

__version__ = "0.2.0"
__all__ = [
    "Allocation",
    "Check",
    "Estimate",
    "InputError",
    "Job",
    "Layout",
    "MeshplanError",
    "Plan",
    "SearchResult",
    "Trials",
    "allocate",
    "check",
    "estimate",
    "export_plan",
    "import_run",
    "load_job",
    "search",
    "trials",
    "write_plan_folder",
]

# Imported on first use: `import meshplan` stays instant, and the kernels run where only torch is installed.
_MODULES = {
    "Allocation": "models.jobs.fleet",
    "Check": "planner.checking.results",
    "Estimate": "models.jobs.results",
    "InputError": "models.base.errors",
    "Job": "models.jobs.job",
    "Layout": "models.layout.layout",
    "MeshplanError": "models.base.errors",
    "Plan": "models.jobs.results",
    "SearchResult": "models.jobs.results",
    "Trials": "planner.trials.results",
    "allocate": "planner.allocation.run",
    "check": "planner.checking.run",
    "estimate": "planner.api",
    "import_run": "planner.importing.run",
    "load_job": "models.inputs.jobs",
    "search": "planner.api",
    "trials": "planner.trials.run",
    "export_plan": "planner.exports.stored",
    "write_plan_folder": "planner.exports.stored",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
