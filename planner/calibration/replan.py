"""Searches again where a cost table has changed, and says what that changed."""

from typing import Any

from ...models.base.errors import InputError
from ...models.jobs.results import Plan
from ...storage.searches import load_search, stale_search_ids
from ...storage.store import Store
from .. import api


def replan(db: api.Database, progress: api.Progress) -> list[dict[str, Any]]:
    """One report for each stale search. Each is stored as it ends, so running it again resumes."""
    with api.opened(db) as store:
        stale = stale_search_ids(store)
        reports = []
        for done, search_id in enumerate(stale):
            progress("searches", done, len(stale))
            try:
                if search_id in stale_search_ids(store):  # another replan or a sweep may have been quicker
                    reports.append(_replan(store, search_id))
            except InputError as error:
                reports.append({"search_id": search_id, "error": str(error)})
        return reports


def _replan(store: Store, search_id: int) -> dict[str, Any]:
    stored = load_search(store, search_id)
    result = api.search_again(search_id, store)
    old, new = (next(iter(it.plans), None) for it in (stored.result, result))
    staying = old and api.estimate(api.job_of_plan(stored.job, old), store)
    return {
        "search_id": search_id,
        "new_search_id": result.search_id,
        "name": stored.job.name,
        "status": result.status,
        "best_changed": _choice(old) != _choice(new),
        "old_best": _summary(old),
        "new_best": _summary(new),
        # What staying with the old plan would take by the new table: against the new best, the gain from switching.
        "old_best_step_time_now_s": staying and staying.step_time_s,
        "old_best_fits_now": staying and staying.fits,
    }


def _choice(plan: Plan | None) -> object:
    return plan and (plan.gpu, plan.layout)


def _summary(plan: Plan | None) -> dict[str, Any] | None:
    keys = {"plan_id", "gpu", "num_gpus", "layout", "step_time_s", "train_days", "gpu_hours", "cost", "cost_table_id"}
    return plan.model_dump(mode="json", include=keys) if plan else None
