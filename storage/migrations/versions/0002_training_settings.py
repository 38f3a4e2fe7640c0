"""Gives each plan the settings that tell runs of one layout apart and the figures that explain it; adds allocations.

Earlier plans trained in full, with fp32 Adam, and their searches recommended the first.
"""

import json
from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, DateTime, Double, ForeignKey, Integer, Text, false, text, true

revision = "0002"
down_revision = "0001"

PLANS_A_BATCH = 5000
SWITCHES = ("tp_overlap", "dp_overlap", "ep_overlap", "fused_loss")
PLANS = """
    SELECT plan_id, search_id, created_at, rank, model, gpu, num_gpus, framework, "precision", seq_len,
           global_batch_size, dp, tp, pp, cp, ep, vpp, zero, micro_batch_size, recompute, schedule, step_time_s,
           peak_memory_gib, mfu, train_days, gpu_hours, cost, cost_table_id,
           CASE WHEN cost_table_id IS NULL THEN gpu IN (SELECT gpu FROM active_cost_tables)
                ELSE cost_table_id NOT IN (SELECT cost_table_id FROM active_cost_tables) END AS stale,
           tokens_per_s, total_tokens, {added}
    FROM plan_records"""
SEARCHES = """
    SELECT search_id, created_at, name, status, feasible_layouts, simulated, job_json,
           objective, gap, seed, meshplan_version, replaces_search_id,
           gap_any_split, recommended_rank, recommended_because
    FROM search_records"""
ALLOCATIONS = """
    SELECT allocation_id, created_at, name, status, objective, gap, makespan_days, gpu_hours, cost, max_cost,
           EXISTS (SELECT 1 FROM allocation_cost_tables used LEFT JOIN active_cost_tables a ON a.gpu = used.gpu
                   WHERE used.allocation_id = allocation_records.allocation_id
                     AND coalesce(used.cost_table_id, 0) <> coalesce(a.cost_table_id, 0)) AS stale,
           replaces_allocation_id, meshplan_version, request_json, result_json
    FROM allocation_records"""
ALLOCATION_JOBS = """
    SELECT allocation_id, name, pool, gpu, num_gpus, start_day, end_day, deadline_days, gpu_hours, cost, plan_id
    FROM allocation_job_records"""


def upgrade() -> None:
    _extend_searches()
    _extend_plans()
    _fill_earlier_plans()
    _create_allocations()


def _extend_searches() -> None:
    for column in (
        Column("advice_json", Text),
        Column("gap_any_split", Double),
        Column("recommended_rank", Integer),
        Column("recommended_because", Text),
        Column("job_key", Text),
    ):
        op.add_column("search_records", column)
    op.create_index("searches_by_job", "search_records", ["job_key"])
    _replace_view("searches", SEARCHES)


def _extend_plans() -> None:
    columns: list[Column[Any]] = [
        Column("optimizer", Text, nullable=False, server_default="adam"),
        Column("optimizer_state_dtype", Text, nullable=False, server_default="fp32"),
        Column("gradient_dtype", Text),
        Column("master_weights", Boolean, nullable=False, server_default=true()),
        Column("mean_document_len", BigInteger),
        Column("lora_rank", Integer),
        *(Column(name, Text) for name in ("lora_targets", "lora_base_dtype")),
        *(Column(name, Text) for name in ("fp8_recipe", "loss_kernel", "dispatcher", "cuda_graphs", "cp_kind")),
        Column("recompute_modules", Text),
        *(
            Column(f"offload_{part}", Double, nullable=False, server_default=text("0"))
            for part in ("optimizer", "weights", "activations")
        ),
        Column("offload_modules", Text),
        Column("pipeline_micro_batches", BigInteger),
        Column("host_memory_gib", Double),
        Column("trainable_params", BigInteger),
        *(Column(name, Double) for name in ("price_per_gpu_hour", "expected_step_time_s")),
        *(Column(name, Double) for name in ("step_time_low_s", "step_time_high_s", "expected_days", "expected_cost")),
        *(Column(f"{name}_with_failures", Double) for name in ("train_days", "gpu_hours", "cost")),
        Column("recommended", Boolean, nullable=False, server_default=false()),
        Column("recommended_because", Text),
        Column("datasheet_only", Boolean),
        *(Column(name, Boolean) for name in SWITCHES),
        *(Column(name, Integer) for name in ("gpus_per_rack", "racks", "pods")),
        Column("idle_gpus", Integer, nullable=False, server_default=text("0")),
        *(Column(name, Text) for name in ("rank_order", "across_racks", "across_pods")),
    ]
    for column in columns:
        op.add_column("plan_records", column)
    _replace_view("plans", PLANS.format(added=", ".join(column.name for column in columns)))


def _fill_earlier_plans() -> None:
    """From their estimates and jobs, which held these figures already."""
    batch = text(
        "SELECT plan_id, estimate_json, job_json FROM plan_details JOIN plan_records USING (plan_id) "
        f"JOIN search_records USING (search_id) WHERE plan_id > :last ORDER BY plan_id LIMIT {PLANS_A_BATCH}"
    )
    connection, last = op.get_bind(), 0
    while rows := connection.execute(batch, {"last": last}).all():
        filled = [_figures(json.loads(plan), json.loads(job)) | {"id": plan_id} for plan_id, plan, job in rows]
        assignments = ", ".join(f"{name} = :{name}" for name in filled[0] if name != "id")
        connection.execute(text(f"UPDATE plan_records SET {assignments} WHERE plan_id = :id"), filled)
        last = rows[-1].plan_id


def _figures(plan: dict[str, Any], job: dict[str, Any]) -> dict[str, Any]:
    price, failures = job["cluster"].get("price_per_gpu_hour"), plan["with_failures"] or {}
    return {
        "price_per_gpu_hour": price.get(plan["gpu"]) if isinstance(price, dict) else price,
        "step_time_low_s": plan["step_time_interval_s"][0],
        "step_time_high_s": plan["step_time_interval_s"][1],
        "expected_days": (failures or plan)["train_days"],
        "expected_cost": (failures or plan)["cost"],
        **{f"{name}_with_failures": failures.get(name) for name in ("train_days", "gpu_hours", "cost")},
        "recommended": plan["rank"] == 1,
        **{name: job["software"].get(name) for name in SWITCHES},
    }


def _create_allocations() -> None:
    def allocation(name: str = "allocation_id", **options: Any) -> Column[Any]:
        return Column(name, Integer, ForeignKey("allocation_records.allocation_id"), **options)

    op.create_table(
        "allocation_records",
        Column("allocation_id", Integer, primary_key=True),
        Column("created_at", DateTime(timezone=True), nullable=False),
        *(Column(name, Text, nullable=False) for name in ("name", "status", "objective")),
        *(Column(name, Double) for name in ("gap", "makespan_days", "gpu_hours", "cost", "max_cost")),
        Column("meshplan_version", Text, nullable=False),
        allocation("replaces_allocation_id"),
        *(Column(name, Text, nullable=False) for name in ("request_json", "result_json")),
    )
    op.create_table(
        "allocation_cost_tables",
        allocation(primary_key=True),
        Column("gpu", Text, primary_key=True),
        Column("cost_table_id", Integer, ForeignKey("cost_table_records.cost_table_id")),
    )
    op.create_table(
        "allocation_job_records",
        allocation(primary_key=True),
        Column("name", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("pool", "gpu")),
        Column("num_gpus", Integer, nullable=False),
        *(Column(name, Double, nullable=False) for name in ("start_day", "end_day")),
        Column("deadline_days", Double),
        Column("gpu_hours", Double, nullable=False),
        Column("cost", Double),
        Column("plan_id", Integer, ForeignKey("plan_records.plan_id"), nullable=False),
    )
    op.add_column("search_tasks", Column("kind", Text, nullable=False, server_default="search"))
    op.add_column("search_tasks", Column("allocation_id", Integer))
    op.execute(f"CREATE VIEW allocations AS {ALLOCATIONS}")
    op.execute(f"CREATE VIEW allocation_jobs AS {ALLOCATION_JOBS}")


def _replace_view(name: str, query: str) -> None:
    """In place where that can be, so that users' own views of it, and its grants, stay."""
    in_place = op.get_bind().dialect.name == "postgresql"
    if not in_place:
        op.execute(f"DROP VIEW {name}")
    op.execute(f"CREATE {'OR REPLACE ' * in_place}VIEW {name} AS {query}")
