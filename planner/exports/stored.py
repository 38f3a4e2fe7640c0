"""The exports of a plan that is in the database."""

import os
from pathlib import Path

from ...models.layout.layout import Layout
from ...models.workload.workload import Workload
from .. import api
from .common import Target
from .folder import save_folder
from .run import Export, LaunchFolder, WrittenFolder, export_layout, launch_folder


def export_plan(plan_id: int, to: Target | None = None, db: api.Database = None) -> Export:
    """A stored plan, by default for its framework. Its trace is simulated anew, with the cost table active now."""
    workload, layout, notes = _stored_plan(plan_id, db)
    export = export_layout(workload, layout, to, stored=True)
    return export.model_copy(update={"notes": (*notes, *export.notes)})


def plan_folder(plan_id: int, to: Target | None = None, db: api.Database = None) -> LaunchFolder:
    workload, layout, notes = _stored_plan(plan_id, db)
    folder = launch_folder(workload, layout, to, stored=True)
    return folder.model_copy(update={"notes": (*notes, *folder.notes)})


def write_plan_folder(
    plan_id: int, folder: str | os.PathLike[str], to: Target | None = None, db: api.Database = None
) -> WrittenFolder:
    """Writes all that launches a stored plan. It replaces no file that has other content."""
    launch = plan_folder(plan_id, to, db)
    return WrittenFolder(
        to=launch.to, files=tuple(map(str, save_folder(launch.files, Path(folder)))), notes=launch.notes
    )


def _stored_plan(plan_id: int, db: api.Database) -> tuple[Workload, Layout, list[str]]:
    with api.opened(db) as store:
        job, stored = api.load_plan(plan_id, store)
        stale = "This plan is stale: its GPU has another cost table now. `meshplan replan` searches again."
        return api.active_workload(job, store), stored.plan.layout, [stale] * stored.stale
