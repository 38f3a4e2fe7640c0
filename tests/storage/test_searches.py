import pytest

import meshplan
from meshplan.models.jobs.results import CalendarTime, Hint
from meshplan.storage.errors import NotFoundError
from meshplan.storage.plans import PlanFilter, count_plans, list_plans, load_plan
from meshplan.storage.queries import run_query
from meshplan.storage.searches import load_search, save_search, stale_search_ids
from meshplan.storage.settings import active_cost_table_ids, latest_rank_weights, save_rank_weights
from meshplan.storage.tasks import TaskOutcome, create_task, end_task, interrupt_tasks, load_task

H100 = "H100_80G_SXM"


def query(store, text):
    with run_query(store, text) as result:
        return list(result.rows)


def priced_with(result, table_id):
    plans = tuple(plan.model_copy(update={"cost_table_id": table_id}) for plan in result.plans)
    return result.model_copy(update={"plans": plans})


def test_a_search_comes_back_as_it_went_in(store, job, result):
    saved = save_search(store, job, result)
    stored = load_search(store, saved.search_id)
    assert stored.job == job
    assert stored.result == saved
    ids = {"search_id": True, "plans": {"__all__": {"plan_id"}}}
    assert saved.model_dump(exclude=ids) == result.model_dump(exclude=ids)
    assert stored.cost_table_ids == {gpu.name: None for gpu in job.cluster.gpus}
    assert [load_plan(store, plan.plan_id).plan for plan in saved.plans] == list(saved.plans)
    assert query(store, "SELECT name, seed, meshplan_version FROM searches") == [(job.name, 7, meshplan.__version__)]


def test_the_plans_view_explains_each_row(store, job, result):
    failures = CalendarTime(checkpoint_interval_s=600, goodput=0.8, train_days=25, gpu_hours=250, cost=37.5)
    first, second, third = result.plans
    switched = second.layout.model_copy(update={"tp_overlap": False, "dispatcher": "deepep"})
    second = second.model_copy(
        update={"expected_step_time_s": 1.2 * second.step_time_s, "with_failures": failures, "layout": switched}
    )
    advice = {"recommended_rank": 2, "recommended_because": "it leans less on the host", "gap_any_split": 0.03}
    advice["hints"] = (Hint(change={"software.fused_loss": True}, step_time_s=0.3),)
    saved = save_search(store, job, result.model_copy(update={"plans": (first, second, third), **advice}))
    assert load_search(store, saved.search_id).result == saved
    (row,) = list_plans(store, PlanFilter(recommended=True))
    assert (row["rank"], row["recommended_because"]) == (2, "it leans less on the host")
    assert (row["expected_days"], row["expected_cost"]) == pytest.approx((30, 45))
    assert (row["train_days_with_failures"], row["step_time_low_s"], row["step_time_high_s"]) == (25, 0.1, 2.0)
    assert (row["tp_overlap"], row["dp_overlap"], row["dispatcher"]) == (False, None, "deepep")


def test_a_search_in_which_nothing_fits_is_stored_too(store, job, result):
    nothing = result.model_copy(update={"status": "infeasible", "plans": (), "trials": (), "reasons": ("too big",)})
    saved = save_search(store, job, nothing)
    assert load_search(store, saved.search_id).result == saved


def test_nested_writes_are_one_transaction(store, job, result):
    with pytest.raises(KeyboardInterrupt), store.writing():
        save_search(store, job, result)
        assert count_plans(store) == 3
        raise KeyboardInterrupt
    assert count_plans(store) == 0
    assert query(store, "SELECT * FROM searches") == []


def test_plans_are_filtered_sorted_and_paged(store, job, result):
    first, second = (save_search(store, job, result).search_id for _ in range(2))

    def listed(*where, **options):
        return [(row["search_id"], row["rank"]) for row in list_plans(store, *where, **options)]

    assert listed(limit=2, offset=2) == [(second, 3), (first, 1)]
    assert listed(PlanFilter(search_id=first), order="cost") == [(first, 3), (first, 2), (first, 1)]  # no cost: last
    assert listed(order="mfu", limit=2) == [(first, 1), (second, 1)]
    assert count_plans(store, PlanFilter(model="llama-3.1-8b", gpu=H100, num_gpus=8, framework="megatron")) == 6
    for nothing in (PlanFilter(model="' OR 1=1 --"), PlanFilter(gpu="\0\udcff"), PlanFilter(num_gpus=10**30)):
        assert listed(nothing) == []


@pytest.mark.parametrize("load", [load_plan, load_search])
def test_an_unknown_id_is_named(store, load):
    for row_id in (1, -1, 10**30):
        with pytest.raises(NotFoundError, match=f" {row_id} "):
            load(store, row_id)


def test_staleness_follows_the_active_table_through_a_rollback(store, job, result, activate):
    def stale():
        return query(store, "SELECT DISTINCT search_id FROM plans WHERE stale ORDER BY 1")

    old = save_search(store, job, result)
    assert stale() == []
    table_id = activate(H100)
    new = save_search(store, job, priced_with(result, table_id), cost_table_ids={H100: table_id})
    assert stale() == [(old.search_id,)]
    assert load_plan(store, old.plans[0].plan_id).stale is True
    assert {row["search_id"] for row in list_plans(store, PlanFilter(stale=False))} == {new.search_id}
    assert active_cost_table_ids(store) == {H100: table_id}
    assert query(store, "SELECT cost_table_id FROM cost_tables WHERE active") == [(table_id,)]
    activate(H100, 0)
    assert stale() == [(new.search_id,)]
    assert query(store, "SELECT cost_table_id FROM cost_tables WHERE active") == []


def test_a_new_table_for_a_gpu_that_won_no_plan_still_calls_for_one_replan(store, job, result, activate):
    old = save_search(store, job, result)
    loser = job.cluster.gpus[1].name
    table_id = activate(loser)
    assert count_plans(store, PlanFilter(stale=True)) == 0
    assert stale_search_ids(store) == [old.search_id]
    save_search(store, job, result, cost_table_ids={loser: table_id}, replaces_search_id=old.search_id)
    assert stale_search_ids(store) == []


def test_a_job_that_has_a_fresh_search_is_not_replanned_or_stored_again(store, job, result, activate):
    old = save_search(store, job, result)
    tables = {H100: activate(H100)}
    first, second = (
        save_search(store, job, result, cost_table_ids=tables, replaces_search_id=old.search_id) for _ in range(2)
    )
    assert first == second
    activate(H100, 0)
    assert stale_search_ids(store) == []
    activate(H100)
    assert stale_search_ids(store) == [first.search_id]
    assert query(store, "SELECT count(*) FROM searches") == [(2,)]


def test_a_task_ends_with_the_transaction_that_stores_its_search(store, job, result):
    task_id = create_task(store, job)
    saved = save_search(store, job, result, task_id=task_id)
    interrupt_tasks(store)  # the next server's start
    end_task(store, task_id, TaskOutcome("cancelled"))
    assert load_task(store, task_id) == TaskOutcome("done", saved.search_id)


def test_the_latest_rank_weights_win(store):
    assert latest_rank_weights(store) is None
    save_rank_weights(store, {"bubble": 1.0}, {})
    newest = save_rank_weights(store, {"bubble": 2.0}, {"scenarios": 3})
    assert latest_rank_weights(store) == (newest, {"bubble": 2.0})
