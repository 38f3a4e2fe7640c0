"""A change to a job: dotted keys and their values."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..layout.savings import Offload
from .job import Job

Change = dict[str, Any]


def changed_job(job: Job, change: Mapping[str, Any]) -> Job:
    """As `load_job` with these overrides, but quick, as the model is not read again. Here None unsets a key.

    Of the cluster, only the GPU count may change.
    """
    by_section: dict[str, dict[str, Any]] = defaultdict(dict)
    for key, value in change.items():
        section, name, *inner = key.split(".")
        if inner:
            whole = by_section[section].get(name, getattr(getattr(job, section), name))
            value = dict(whole or ()) | {inner[0]: value}
        by_section[section][name] = value
    update = {}
    if cluster := by_section.pop("cluster", None):
        counts = cluster["num_gpus"]
        update["cluster"] = job.cluster.model_copy(
            update={"num_gpus": (counts,) if isinstance(counts, int) else tuple(counts)}
        )
    for section, values in by_section.items():
        old = getattr(job, section)
        stated = {name: value for name, value in (dict(old) | values).items() if value not in (None, ())}
        update[section] = type(old).model_validate(stated)
    return job.model_copy(update=update)


def offload_change(offload: Offload) -> Change:
    return {f"layout.offload.{part}": list(it) if isinstance(it, tuple) else it for part, it in offload if it}


def changes_numerics(change: Mapping[str, Any]) -> bool:
    return any(key.startswith("train.") for key in change)
