"""Which database `--db` means. Imports no SQLAlchemy, so that an estimate without a database never pays for it."""

import os
import re
from pathlib import Path

from platformdirs import user_data_path

from ..models.base.errors import InputError

Location = Path | str  # an SQLite file, or a PostgreSQL URL


def locate(db: str | os.PathLike[str] | None) -> Location:
    """`db`, else MESHPLAN_DB, else the user's data folder."""
    if db is None:
        db = os.environ.get("MESHPLAN_DB") or user_data_path("meshplan", appauthor=False) / "meshplan.db"
    text = os.fspath(db)
    if url := re.match(r"(\w+)(?:\+\w+)?://(.*)", text, re.DOTALL):
        scheme, rest = url[1].lower(), url[2]
        if scheme in ("postgresql", "postgres"):
            return f"postgresql://{rest}"
        if scheme != "sqlite" or not rest.startswith("/") or "?" in rest:
            fix = "Give a file's path, sqlite:///PATH or postgresql://USER@HOST/DATABASE."
            raise InputError(f"cannot use this {scheme}:// URL", field="db", fix=fix)
        text = rest.removeprefix("/")
    if text.strip() in ("", ":memory:") or "\0" in text:
        raise InputError(f"{text!r} names no file", field="db", fix="Give a path such as plans.db.")
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111 - pathlib's raises for an unknown user


def is_absent(location: Location) -> bool:
    """True only where there surely is no file: one that we may not look at must give its error."""
    if isinstance(location, Path):
        try:
            location.stat()
        except OSError as error:
            return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False
