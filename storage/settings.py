"""What a database tells the next search: which cost tables are active, and which rank weights to start from."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import insert, select

from .schema import active_cost_tables, rank_weight_records
from .store import Store


class RankWeights(NamedTuple):
    rank_weights_id: int
    weights: dict[str, float]


def active_cost_table_ids(store: Store) -> dict[str, int]:
    """By GPU name. A GPU that is absent uses its built-in table."""
    with store.reading() as connection:
        return {row.gpu: row.cost_table_id for row in connection.execute(select(active_cost_tables))}


def save_rank_weights(store: Store, weights: Mapping[str, float], report: Mapping[str, Any]) -> int:
    """`report` says how they were tuned."""
    row = {"weights_json": json.dumps(dict(weights)), "report_json": json.dumps(dict(report))}
    with store.writing() as connection:
        statement = insert(rank_weight_records).returning(rank_weight_records.c.rank_weights_id)
        return connection.execute(statement, row).scalar_one()


def latest_rank_weights(store: Store) -> RankWeights | None:
    query = select(rank_weight_records).order_by(rank_weight_records.c.rank_weights_id.desc()).limit(1)
    with store.reading() as connection:
        row = connection.execute(query).first()
    return RankWeights(row.rank_weights_id, json.loads(row.weights_json)) if row else None
