"""Measurements. They are only ever added."""

import hashlib
import json
from collections.abc import Collection, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sqlalchemy import Column, Connection, Row, insert, select

from .schema import measurement_records
from .store import Store

VALUES_PER_QUERY = 5000  # databases limit a statement's parameters


class Measurement(NamedTuple):
    gpu: str
    op: str
    dtype: str | None
    shape: dict[str, Any]
    time_us: float
    source: str  # "profile", "nccl" or "runs"
    spread_us: float | None = None
    measured_at: datetime | None = None  # None: not known, so the time of the import is stored
    device: str | None = None
    software: dict[str, str] | None = None
    set_aside: str | None = None  # why no cost table uses it

    @property
    def subject(self) -> str:
        """What was measured: equal for two measurements of the same thing."""
        return json.dumps([self.op, self.dtype, self.shape], sort_keys=True)


def add_measurements(store: Store, measurements: Sequence[Measurement]) -> tuple[list[int], int]:
    """Returns the id of each, and how many were not stored already."""
    fingerprints = [_fingerprint(measurement) for measurement in measurements]
    column = measurement_records.c.fingerprint
    with store.writing() as connection:
        known = {row.fingerprint for row in _rows(connection, column, fingerprints)}
        new = {key: it for key, it in zip(fingerprints, measurements, strict=True) if key not in known}
        if new:
            connection.execute(
                insert(measurement_records), [_row(it) | {"fingerprint": key} for key, it in new.items()]
            )
        ids = {row.fingerprint: row.measurement_id for row in _rows(connection, column, fingerprints)}
    return [ids[key] for key in fingerprints], len(new)


def load_measurements(store: Store, ids: Collection[int]) -> dict[int, Measurement]:
    with store.reading() as connection:
        rows = sorted(_rows(connection, measurement_records.c.measurement_id, list(ids)), key=lambda row: row[0])
    return {row.measurement_id: _measurement(row) for row in rows}


def stored_ids(store: Store, measurements: Sequence[Measurement]) -> list[int | None]:
    """The id of each. None: it is not stored."""
    fingerprints = [_fingerprint(measurement) for measurement in measurements]
    with store.reading() as connection:
        ids = {
            row.fingerprint: row.measurement_id
            for row in _rows(connection, measurement_records.c.fingerprint, fingerprints)
        }
    return [ids.get(key) for key in fingerprints]


def _fingerprint(measurement: Measurement) -> str:
    """Of the content alone, so that a renamed or re-encoded file is still the same file."""
    when = measurement.measured_at and measurement.measured_at.timestamp()
    content = [measurement.gpu, measurement.subject, float(measurement.time_us), when, measurement.set_aside is None]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()


def _rows(connection: Connection, column: Column[Any], values: Sequence[Any]) -> Iterator[Row[Any]]:
    for first in range(0, len(values), VALUES_PER_QUERY):
        wanted = values[first : first + VALUES_PER_QUERY]
        yield from connection.execute(select(measurement_records).where(column.in_(wanted)))


def _row(measurement: Measurement) -> dict[str, Any]:
    row = measurement._asdict()
    shape, software = row.pop("shape"), row.pop("software")
    return row | {
        "measured_at": measurement.measured_at or datetime.now(UTC),
        "shape_json": json.dumps(shape),
        "size_bytes": shape.get("size_bytes", shape.get("bytes")),
        "ranks": shape.get("ranks"),
        "nodes": shape.get("nodes"),
        "implementation": shape.get("variant", shape.get("kernel")),
        "software_json": json.dumps(software) if software else None,
    }


def _measurement(row: Row[Any]) -> Measurement:
    decoded = {"shape": json.loads(row.shape_json), "software": json.loads(row.software_json or "null")}
    fields = {**row._mapping, **decoded}
    return Measurement(*[fields[name] for name in Measurement._fields])
