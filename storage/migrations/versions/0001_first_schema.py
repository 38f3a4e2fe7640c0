"""The first schema. Once released, a migration never changes, so it spells its tables out."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Column, DateTime, Double, ForeignKey, Integer, Text, UniqueConstraint

revision = "0001"
down_revision = None

VIEWS = {
    # `stale` uses subqueries, not a join, so that a query pays for it only when it reads it.
    "plans": """
        SELECT plan_id, search_id, created_at, rank, model, gpu, num_gpus, framework, "precision", seq_len,
               global_batch_size, dp, tp, pp, cp, ep, vpp, zero, micro_batch_size, recompute, schedule, step_time_s,
               peak_memory_gib, mfu, train_days, gpu_hours, cost, cost_table_id,
               CASE WHEN cost_table_id IS NULL THEN gpu IN (SELECT gpu FROM active_cost_tables)
                    ELSE cost_table_id NOT IN (SELECT cost_table_id FROM active_cost_tables) END AS stale,
               tokens_per_s, total_tokens
        FROM plan_records""",
    "searches": """
        SELECT search_id, created_at, name, status, feasible_layouts, simulated, job_json,
               objective, gap, seed, meshplan_version, replaces_search_id
        FROM search_records""",
    "measurements": """
        SELECT measurement_id, measured_at, gpu, op, dtype, shape_json, size_bytes, ranks, nodes, time_us, spread_us,
               source, implementation, device, software_json, set_aside
        FROM measurement_records""",
    "cost_tables": """
        SELECT t.cost_table_id, t.created_at, t.gpu, a.gpu IS NOT NULL AS active, t.source
        FROM cost_table_records t LEFT JOIN active_cost_tables a ON a.cost_table_id = t.cost_table_id""",
    "verifications": """
        SELECT verification_id, plan_id, created_at, device, predicted_allocated_gib, measured_allocated_gib,
               predicted_compute_time_s, measured_compute_time_s, details_json
        FROM verification_records""",
    "failed_cells": """
        SELECT created_at, model, gpu, num_gpus, error AS reason, job_json FROM sweep_cells WHERE search_id IS NULL""",
}


def upgrade() -> None:
    _create_measurements()
    _create_cost_tables()
    _create_searches()
    _create_plans()
    _create_work_in_progress()
    for name, query in VIEWS.items():
        op.execute(f"CREATE VIEW {name} AS {query}")


def _create_measurements() -> None:
    op.create_table(
        "measurement_records",
        Column("measurement_id", Integer, primary_key=True),
        Column("fingerprint", Text, nullable=False, unique=True),
        _time("measured_at"),
        *_required(Text, "gpu", "op"),
        Column("dtype", Text),
        Column("shape_json", Text, nullable=False),
        Column("size_bytes", BigInteger),
        Column("ranks", Integer),
        Column("nodes", Integer),
        Column("time_us", Double, nullable=False),
        Column("spread_us", Double),
        Column("source", Text, nullable=False),
        Column("implementation", Text),
        Column("device", Text),
        Column("software_json", Text),
        Column("set_aside", Text),
    )
    op.create_index("measurements_by_gpu", "measurement_records", ["gpu", "op"])
    refusal = "BEGIN SELECT RAISE(ABORT, 'measurements are append-only'); END"
    if op.get_bind().dialect.name == "postgresql":
        op.execute(
            "CREATE FUNCTION refuse_measurement_change() RETURNS trigger LANGUAGE plpgsql "
            "AS $$ BEGIN RAISE EXCEPTION 'measurements are append-only'; END $$"
        )
        refusal = "EXECUTE FUNCTION refuse_measurement_change()"
    for event in ("update", "delete"):
        op.execute(
            f"CREATE TRIGGER measurements_refuse_{event} BEFORE {event} ON measurement_records FOR EACH ROW {refusal}"
        )


def _create_cost_tables() -> None:
    op.create_table(
        "cost_table_records",
        Column("cost_table_id", Integer, primary_key=True),
        _time("created_at"),
        Column("gpu", Text, nullable=False),
        _cost_table("parent_id"),
        *_required(Text, "source", "content_json"),
    )
    op.create_table(
        "site_factors",
        _cost_table(primary_key=True),
        Column("framework", Text, primary_key=True),
        Column("name", Text, primary_key=True),
        Column("value", Double, nullable=False),
    )
    op.create_table(
        "active_cost_tables",
        Column("gpu", Text, primary_key=True),
        _cost_table(nullable=False),
        _time("activated_at"),
    )


def _create_searches() -> None:
    op.create_table(
        "rank_weight_records",
        Column("rank_weights_id", Integer, primary_key=True),
        _time("created_at"),
        *_required(Text, "weights_json", "report_json"),
    )
    op.create_table(
        "search_records",
        Column("search_id", Integer, primary_key=True),
        _time("created_at"),
        *_required(Text, "name", "status", "objective"),
        Column("gap", Double, nullable=False),
        *_required(BigInteger, "feasible_layouts", "simulated", "seed"),
        Column("meshplan_version", Text, nullable=False),
        Column("rank_weights_id", Integer, ForeignKey("rank_weight_records.rank_weights_id")),
        _search("replaces_search_id"),
        *_required(Text, "reasons_json", "warnings_json", "job_json"),
    )
    op.create_index("searches_by_replaced", "search_records", ["replaces_search_id"])
    op.create_table(
        "search_cost_tables",
        _search(primary_key=True),
        Column("gpu", Text, primary_key=True),
        _cost_table(),
    )
    op.create_table(
        "search_trials",
        _search(primary_key=True),
        Column("position", Integer, primary_key=True),
        Column("number", Integer, nullable=False),
        Column("value", Double, nullable=False),
        Column("weights_json", Text, nullable=False),
    )


def _create_plans() -> None:
    op.create_table(
        "plan_records",
        Column("plan_id", Integer, primary_key=True),
        _search(nullable=False),
        _time("created_at"),
        Column("rank", Integer, nullable=False),
        *_required(Text, "model", "gpu"),
        Column("num_gpus", Integer, nullable=False),
        *_required(Text, "framework", "precision"),
        *_required(BigInteger, "seq_len", "global_batch_size"),
        *_required(Integer, "dp", "tp", "pp", "cp", "ep", "vpp", "zero", "micro_batch_size"),
        *_required(Text, "recompute", "schedule"),
        *_required(Double, "step_time_s", "peak_memory_gib", "mfu"),
        Column("train_days", Double),
        Column("gpu_hours", Double),
        Column("cost", Double),
        _cost_table(),
        Column("tokens_per_s", Double, nullable=False),
        Column("total_tokens", BigInteger),
        UniqueConstraint("search_id", "rank"),
    )
    filters = ["search_id", "num_gpus", "framework", "rank", "cost_table_id"]
    figures = ["step_time_s", "mfu", "train_days", "gpu_hours", "cost"]
    op.create_index("plans_by_model", "plan_records", ["model", "gpu", *filters, *figures])
    op.create_index("plans_by_gpu", "plan_records", ["gpu", *filters, *figures])
    op.create_table(
        "plan_details",
        Column("plan_id", Integer, ForeignKey("plan_records.plan_id"), primary_key=True),
        Column("estimate_json", Text, nullable=False),
    )
    op.create_table(
        "verification_records",
        Column("verification_id", Integer, primary_key=True),
        Column("plan_id", Integer, ForeignKey("plan_records.plan_id"), nullable=False),
        _time("created_at"),
        Column("device", Text, nullable=False),
        *_required(Double, "predicted_allocated_gib", "predicted_compute_time_s"),
        Column("measured_allocated_gib", Double),
        Column("measured_compute_time_s", Double),
        Column("details_json", Text, nullable=False),
    )
    op.create_index("verifications_by_plan", "verification_records", ["plan_id"])


def _create_work_in_progress() -> None:
    op.create_table(
        "sweep_cells",
        Column("cell_key", Text, primary_key=True),
        _time("created_at"),
        _search(),
        Column("error", Text),
        Column("model", Text),
        Column("gpu", Text),
        Column("num_gpus", Integer),
        Column("job_json", Text),
    )
    op.create_table(
        "search_tasks",
        Column("task_id", Integer, primary_key=True),
        _time("created_at"),
        *_required(Text, "state"),
        _search(),
        Column("error", Text),
        Column("job_json", Text, nullable=False),
    )
    op.create_index("tasks_by_state", "search_tasks", ["state"])


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


def _time(name: str) -> Column[Any]:
    return Column(name, DateTime(timezone=True), nullable=False)


def _search(name: str = "search_id", **options: Any) -> Column[Any]:
    return Column(name, Integer, ForeignKey("search_records.search_id"), **options)


def _cost_table(name: str = "cost_table_id", **options: Any) -> Column[Any]:
    return Column(name, Integer, ForeignKey("cost_table_records.cost_table_id"), **options)
