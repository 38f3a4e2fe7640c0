"""Gives each plan the settings that tell runs of one layout apart. Earlier plans trained in full, with fp32 Adam."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, Text, text, true

revision = "0002"
down_revision = "0001"

PLANS = """
    SELECT plan_id, search_id, created_at, rank, model, gpu, num_gpus, framework, "precision", seq_len,
           global_batch_size, dp, tp, pp, cp, ep, vpp, zero, micro_batch_size, recompute, schedule, step_time_s,
           peak_memory_gib, mfu, train_days, gpu_hours, cost, cost_table_id,
           CASE WHEN cost_table_id IS NULL THEN gpu IN (SELECT gpu FROM active_cost_tables)
                ELSE cost_table_id NOT IN (SELECT cost_table_id FROM active_cost_tables) END AS stale,
           tokens_per_s, total_tokens, {added}
    FROM plan_records"""


def upgrade() -> None:
    columns: list[Column] = [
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
    ]
    op.add_column("search_records", Column("advice_json", Text))
    for column in columns:
        op.add_column("plan_records", column)
    # Replaced in place where that can be, so that users' own views of it, and its grants, stay.
    replaces = op.get_bind().dialect.name == "postgresql"
    if not replaces:
        op.execute("DROP VIEW plans")
    op.execute(
        f"CREATE {'OR REPLACE ' * replaces}VIEW plans AS"
        + PLANS.format(added=", ".join(column.name for column in columns))
    )
