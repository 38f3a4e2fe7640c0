"""What `verify` predicted and measured."""

import json
from collections.abc import Mapping
from typing import Any

from sqlalchemy import insert

from .schema import verifications
from .store import Store


def save_verification(store: Store, report: Mapping[str, Any]) -> int:
    """The report's keys that name a column go there; the others go to `details_json`."""
    row = {key: value for key, value in report.items() if key in verifications.c}
    row["details_json"] = json.dumps({key: value for key, value in report.items() if key not in row})
    with store.writing() as connection:
        return connection.execute(insert(verifications).returning(verifications.c.verification_id), row).scalar_one()
