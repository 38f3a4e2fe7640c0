"""What `verify` predicted and measured."""

import json
from collections.abc import Mapping
from typing import Any

from sqlalchemy import insert

from .schema import verification_records
from .store import Store


def save_verification(store: Store, report: Mapping[str, Any]) -> int:
    """The report's keys that name a column go there; the others go to `details_json`."""
    row = {key: value for key, value in report.items() if key in verification_records.c}
    row["details_json"] = json.dumps({key: value for key, value in report.items() if key not in row})
    with store.writing() as connection:
        statement = insert(verification_records).returning(verification_records.c.verification_id)
        return connection.execute(statement, row).scalar_one()
