"""What lets `calibrate` run unattended: the age of a table, and a lock against overlapping runs."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from ...models.base.errors import InputError, MeshplanError
from ...models.base.messages import shown
from ...storage.cost_tables import TableRecord, list_tables
from ...storage.store import Store

_UNITS = {
    "seconds": ("s", "sec", "second"),
    "minutes": ("m", "min", "minute"),
    "hours": ("h", "hr", "hour"),
    "days": ("d", "day"),
    "weeks": ("w", "week"),
}
_PART = r"(\d{1,7}(?:\.\d{1,9})?) *([a-z]+) *"


def parse_age(text: str) -> timedelta:
    """Such as 7d, 36h, "2 weeks" or 1d12h. A bare number has no unit, and is refused."""
    units = {word + ending: unit for unit, words in _UNITS.items() for word in words for ending in ("", "s")}
    del units["ms"]
    plain = text.strip().lower()
    parts = re.findall(_PART, plain)
    # A capital M is a month to systemd.
    if (
        not re.fullmatch(f"(?:{_PART}){{1,5}}", plain)
        or any(word not in units for _, word in parts)
        or "M" in text[-1:]
    ):
        fix = "Write a number and a unit (s, m, h, d or w), such as 7d."
        raise InputError(f"{shown(text)} is not a length of time", field="--if-older-than", fix=fix)
    return sum((timedelta(**{units[word]: float(number)}) for number, word in parts), timedelta())


def fresh_table(store: Store, gpu: str | None, max_age: timedelta) -> TableRecord | None:
    """The newest table, if it is young enough. It need not be active: a timer must not undo a rollback within the
    hour, nor profile again and again while a table waits for --accept."""
    records = list_tables(store, gpu)
    return records[-1] if records and datetime.now(UTC) - records[-1].created_at < max_age else None


@contextmanager
def calibration_lock(store: Store) -> Iterator[bool]:
    """Yields whether this process got the lock. The system releases it when the process dies, however it dies."""
    if isinstance(store.location, Path):
        path = Path(f"{store.location.resolve()}.calibrate.lock")
    else:
        name = hashlib.sha256(store.location.encode()).hexdigest()[:16]
        path = user_cache_path("meshplan", appauthor=False) / f"{name}.calibrate.lock"
    lock = FileLock(path)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        pass
    except OSError as error:
        raise MeshplanError(
            f"{path}: cannot take the lock ({error.strerror}). Check its folder's permissions."
        ) from error
    try:
        yield lock.is_locked
    finally:
        lock.release()
