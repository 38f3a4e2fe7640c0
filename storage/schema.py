"""The tables. They are private: users read the views, which the migrations define."""

from datetime import UTC, datetime
from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    DateTime,
    Dialect,
    Double,
    ForeignKey,
    Index,
    Integer,
    MetaData,
    Table,
    Text,
    TypeDecorator,
    UniqueConstraint,
)

REVISION = "0002"  # the newest migration; known here so that a current database opens without Alembic


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite drops time zones, so times go in as UTC and come out marked as UTC."""

    impl = DateTime(timezone=True)
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and (value.astimezone(UTC) if value.tzinfo else value.replace(tzinfo=UTC))


def _now(name: str) -> Column[Any]:
    return Column(name, UtcDateTime, nullable=False, default=lambda: datetime.now(UTC))


def _required(kind: Any, *names: str) -> list[Column[Any]]:
    return [Column(name, kind, nullable=False) for name in names]


metadata = MetaData()

# Append-only: triggers refuse UPDATE and DELETE.
measurement_records = Table(
    "measurement_records",
    metadata,
    Column("measurement_id", Integer, primary_key=True),
    Column("fingerprint", Text, nullable=False, unique=True),  # a hash of the content, so a second import adds nothing
    _now("measured_at"),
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
    Column("device", Text),  # as the driver names it
    Column("software_json", Text),
    Column("set_aside", Text),  # why no cost table uses it
    Index("measurements_by_gpu", "gpu", "op"),
)

cost_table_records = Table(
    "cost_table_records",
    metadata,
    Column("cost_table_id", Integer, primary_key=True),
    _now("created_at"),
    Column("gpu", Text, nullable=False),
    Column("parent_id", ForeignKey("cost_table_records.cost_table_id")),  # what a rollback returns to; null: built-in
    Column("source", Text, nullable=False),
    Column("content_json", Text, nullable=False),
)

site_factors = Table(
    "site_factors",
    metadata,
    Column("cost_table_id", ForeignKey("cost_table_records.cost_table_id"), primary_key=True),
    Column("framework", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("value", Double, nullable=False),
)

# A GPU without a row uses its built-in table. The views derive `active` and `stale` from here, so activating or
# rolling back a table writes one row however many plans there are.
active_cost_tables = Table(
    "active_cost_tables",
    metadata,
    Column("gpu", Text, primary_key=True),
    Column("cost_table_id", ForeignKey("cost_table_records.cost_table_id"), nullable=False),
    _now("activated_at"),
)

rank_weight_records = Table(
    "rank_weight_records",
    metadata,
    Column("rank_weights_id", Integer, primary_key=True),
    _now("created_at"),
    *_required(Text, "weights_json", "report_json"),
)

search_records = Table(
    "search_records",
    metadata,
    Column("search_id", Integer, primary_key=True),
    _now("created_at"),
    *_required(Text, "name", "status", "objective"),
    Column("gap", Double, nullable=False),
    *_required(BigInteger, "feasible_layouts", "simulated", "seed"),
    Column("meshplan_version", Text, nullable=False),
    Column("rank_weights_id", ForeignKey("rank_weight_records.rank_weights_id")),  # null: the built-in weights
    Column("replaces_search_id", ForeignKey("search_records.search_id")),  # set by a replan
    *_required(Text, "reasons_json", "warnings_json", "job_json"),
    Column("advice_json", Text),  # its hints, and the like; null in searches from release 0.1
    Column("gap_any_split", Double),
    Column("recommended_rank", Integer),
    Column("recommended_because", Text),
    Column("job_key", Text),  # a hash of the job less its name; null in searches from release 0.1
    Index("searches_by_replaced", "replaces_search_id"),
    Index("searches_by_job", "job_key"),
)

# Every GPU that a search priced, also those that won no plan: a new table for any of them may change the answer.
search_cost_tables = Table(
    "search_cost_tables",
    metadata,
    Column("search_id", ForeignKey("search_records.search_id"), primary_key=True),
    Column("gpu", Text, primary_key=True),
    Column("cost_table_id", ForeignKey("cost_table_records.cost_table_id")),
)

search_trials = Table(
    "search_trials",
    metadata,
    Column("search_id", ForeignKey("search_records.search_id"), primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("number", Integer, nullable=False),
    Column("value", Double, nullable=False),
    Column("weights_json", Text, nullable=False),
)

# In the indexes, so that a GROUP BY model or gpu neither sorts nor visits the table.
_FILTERS = ("search_id", "num_gpus", "framework", "rank", "cost_table_id")
_FIGURES = ("step_time_s", "mfu", "train_days", "gpu_hours", "cost")

# Narrow, so that a scan of a million plans is quick. The whole estimate is in plan_details.
plan_records = Table(
    "plan_records",
    metadata,
    Column("plan_id", Integer, primary_key=True),
    Column("search_id", ForeignKey("search_records.search_id"), nullable=False),
    _now("created_at"),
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
    Column("cost_table_id", ForeignKey("cost_table_records.cost_table_id")),
    Column("tokens_per_s", Double, nullable=False),
    Column("total_tokens", BigInteger),
    *_required(Text, "optimizer", "optimizer_state_dtype"),
    Column("gradient_dtype", Text),
    Column("master_weights", Boolean, nullable=False),
    Column("mean_document_len", BigInteger),
    Column("lora_rank", Integer),
    *(Column(name, Text) for name in ("lora_targets", "lora_base_dtype")),
    *(Column(name, Text) for name in ("fp8_recipe", "loss_kernel", "dispatcher", "cuda_graphs", "cp_kind")),
    Column("recompute_modules", Text),
    *_required(Double, "offload_optimizer", "offload_weights", "offload_activations"),
    Column("offload_modules", Text),
    Column("pipeline_micro_batches", BigInteger),
    Column("host_memory_gib", Double),
    Column("trainable_params", BigInteger),
    *(Column(name, Double) for name in ("price_per_gpu_hour", "expected_step_time_s")),
    *(Column(name, Double) for name in ("step_time_low_s", "step_time_high_s", "expected_days", "expected_cost")),
    *(Column(f"{name}_with_failures", Double) for name in ("train_days", "gpu_hours", "cost")),
    Column("recommended", Boolean, nullable=False),
    Column("recommended_because", Text),
    Column("datasheet_only", Boolean),
    *(Column(name, Boolean) for name in ("tp_overlap", "dp_overlap", "ep_overlap", "fused_loss")),
    *(Column(name, Integer) for name in ("gpus_per_rack", "racks", "pods")),
    Column("idle_gpus", Integer, nullable=False),
    *(Column(name, Text) for name in ("rank_order", "across_racks", "across_pods")),
    UniqueConstraint("search_id", "rank"),
    Index("plans_by_model", "model", "gpu", *_FILTERS, *_FIGURES),
    Index("plans_by_gpu", "gpu", *_FILTERS, *_FIGURES),
)

plan_details = Table(
    "plan_details",
    metadata,
    Column("plan_id", ForeignKey("plan_records.plan_id"), primary_key=True),
    Column("estimate_json", Text, nullable=False),
)

verification_records = Table(
    "verification_records",
    metadata,
    Column("verification_id", Integer, primary_key=True),
    Column("plan_id", ForeignKey("plan_records.plan_id"), nullable=False),
    _now("created_at"),
    Column("device", Text, nullable=False),
    *_required(Double, "predicted_allocated_gib", "predicted_compute_time_s"),
    Column("measured_allocated_gib", Double),  # both null when it ran out of memory
    Column("measured_compute_time_s", Double),
    Column("details_json", Text, nullable=False),
    Index("verifications_by_plan", "plan_id"),
)

sweep_cells = Table(
    "sweep_cells",
    metadata,
    Column("cell_key", Text, primary_key=True),  # a hash of the cell's job and cost table
    _now("created_at"),
    Column("search_id", ForeignKey("search_records.search_id")),
    Column("error", Text),  # in place of a search, as are the four below
    Column("model", Text),
    Column("gpu", Text),
    Column("num_gpus", Integer),
    Column("job_json", Text),
)

allocation_records = Table(
    "allocation_records",
    metadata,
    Column("allocation_id", Integer, primary_key=True),
    _now("created_at"),
    *_required(Text, "name", "status", "objective"),
    *(Column(name, Double) for name in ("gap", "makespan_days", "gpu_hours", "cost", "max_cost")),
    Column("meshplan_version", Text, nullable=False),
    Column("replaces_allocation_id", ForeignKey("allocation_records.allocation_id")),  # set by a replan
    *_required(Text, "request_json", "result_json"),
)

# Every GPU of the fleet, also those that got no job.
allocation_cost_tables = Table(
    "allocation_cost_tables",
    metadata,
    Column("allocation_id", ForeignKey("allocation_records.allocation_id"), primary_key=True),
    Column("gpu", Text, primary_key=True),
    Column("cost_table_id", ForeignKey("cost_table_records.cost_table_id")),
)

allocation_job_records = Table(
    "allocation_job_records",
    metadata,
    Column("allocation_id", ForeignKey("allocation_records.allocation_id"), primary_key=True),
    Column("name", Text, primary_key=True),
    *_required(Text, "pool", "gpu"),
    Column("num_gpus", Integer, nullable=False),
    *_required(Double, "start_day", "end_day"),
    Column("deadline_days", Double),
    Column("gpu_hours", Double, nullable=False),
    Column("cost", Double),
    Column("plan_id", ForeignKey("plan_records.plan_id"), nullable=False),
)

# The service's background searches and allocations.
search_tasks = Table(
    "search_tasks",
    metadata,
    Column("task_id", Integer, primary_key=True),
    _now("created_at"),
    Column("state", Text, nullable=False),  # queued (until it ends), done, failed, cancelled, interrupted
    Column("search_id", ForeignKey("search_records.search_id")),
    Column("error", Text),
    Column("job_json", Text, nullable=False),
    Column("kind", Text, nullable=False),  # search or allocation; `job_json` is then the allocation's request
    Column("allocation_id", Integer),  # no foreign key, which SQLite cannot add to a table
    Index("tasks_by_state", "state"),
)
