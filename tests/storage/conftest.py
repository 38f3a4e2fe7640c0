import pytest
from sqlalchemy import delete, insert

from meshplan import Layout, Plan, SearchResult, load_job
from meshplan.models.jobs.results import StageEstimate, Traffic, Trial
from meshplan.storage import schema
from meshplan.storage.store import open_store


@pytest.fixture
def store(any_db):
    with open_store(any_db) as store:
        yield store


@pytest.fixture(scope="session")
def job():
    return load_job(
        {
            "name": "Robert'); DROP TABLE plan_records; -- 100% é",
            "model": "llama-3.1-8b",
            "cluster": {"gpu": ["H100_80G_SXM", "A100 80G"], "num_gpus": 8},
            "train": {"seq_len": 4096, "global_batch_size": 64, "total_tokens": "15T"},
            "search": {"seed": 7},
        }
    )


@pytest.fixture(scope="session")
def result():
    """Made up: the store does not care whether the figures are right."""
    return SearchResult(
        status="budget",
        objective="time",
        gap=0.125,
        feasible_layouts=2**40,
        simulated=12,
        warnings=("a warning",),
        plans=(_plan(1, cost=None), _plan(2, cost=30.0), _plan(3, cost=20.0)),
        trials=(Trial(number=0, weights={"bubble": 0.1}, value=2.5), Trial(number=1, weights={}, value=1 / 3)),
    )


@pytest.fixture
def activate(store):
    """activate(gpu) makes a new cost table that GPU's active one; activate(gpu, id) an old one, 0 the built-in."""

    def run(gpu, table_id=None):
        with store.writing() as connection:
            if table_id is None:
                row = {"gpu": gpu, "source": "test", "content_json": "{}"}
                table_id = connection.execute(insert(schema.cost_table_records), row).inserted_primary_key[0]
            connection.execute(delete(schema.active_cost_tables).where(schema.active_cost_tables.c.gpu == gpu))
            if table_id:
                connection.execute(insert(schema.active_cost_tables), {"gpu": gpu, "cost_table_id": table_id})
        return table_id

    return run


def _plan(rank, cost):
    degrees = {"dp": 8, "tp": 1, "pp": 1, "cp": 1, "ep": 1, "etp": 1, "vpp": 1, "zero": 1, "shard_size": 8}
    layout = Layout(
        **degrees,
        micro_batch_size=rank,
        recompute="none",
        recompute_layers=(0,),
        sequence_parallel=False,
        schedule="1f1b",
        stage_layers=(32,),
    )
    stage = StageEstimate(**_ones(StageEstimate), memory_gib={"weights": 1.0})
    return Plan(
        **_ones(Plan) | {"rank": rank, "num_gpus": 8, "step_time_s": rank / 3, "mfu": 0.5 / rank},
        model="llama-3.1-8b",
        gpu="H100_80G_SXM",
        framework="megatron",
        precision="bf16",
        layout=layout,
        warnings=(),
        step_time_interval_s=(0.1, 2.0),
        outside_validation=(),
        time_breakdown_s={"compute": rank / 3},
        exposed_by_link_s={},
        traffic_bytes=Traffic(by_collective={}, by_link={}),
        train_days=10.0 * rank,
        gpu_hours=100.0 * rank,
        cost=cost,
        with_failures=None,
        cost_table_id=None,
        cost_basis={"datasheet": 1.0},
        stages=(stage,),
    )


def _ones(kind):
    return {name: 1 for name, field in kind.model_fields.items() if field.annotation in (int, float, bool)}
