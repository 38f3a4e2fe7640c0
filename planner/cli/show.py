"""`meshplan show`."""

from typing import Annotated

import typer

from .common import DbOption, JsonOption, note_missing_database, print_json, print_text, print_warning


def command(
    plan_id: Annotated[int, typer.Argument(metavar="PLAN_ID", help="From `meshplan plans`.", show_default=False)],
    as_json: JsonOption = False,
    db: DbOption = None,
) -> None:
    """Explain a stored plan: where its memory and its time go.

    With --json, `job` is the job that `meshplan estimate` turns into this plan.
    """
    from ...models.inputs.jobs import job_to_dict
    from ...storage.plans import recommended_of_search
    from .. import api
    from .explain import print_estimate

    note_missing_database(db)
    with api.opened(db) as store:
        job, (plan, search_id, created_at, stale) = api.load_plan(plan_id, store)
        recommended_id, because = recommended_of_search(store, search_id)
    if as_json:
        origin = {"search_id": search_id, "created_at": created_at, "stale": stale, "job": job_to_dict(job)}
        origin |= {"recommended_plan_id": recommended_id, "recommended_because": because}
        print_json(plan.model_dump(mode="json") | origin)
    else:
        print_text(f"Plan {plan_id}: rank {plan.rank} of search {search_id}, {created_at:%Y-%m-%d %H:%M} UTC")
        which = (
            "This is the search's recommended plan"
            if recommended_id == plan_id
            else f"The search recommends plan {recommended_id}"
        )
        print_text(f"{which}: {because}." if because else f"{which}.")
        print_estimate(plan, job)
    for warning in plan.warnings:
        print_warning(warning)
    if stale:
        print_warning(
            f"this plan is stale: the cost table of {plan.gpu} has changed. `meshplan replan` searches again."
        )
