"""The Alembic migrations. Imported only when a database is new or behind."""

import threading
from pathlib import Path

from alembic import command
from alembic.config import Config
from alembic.script import ScriptDirectory
from sqlalchemy import Connection

_ALEMBIC_GLOBALS = threading.Lock()  # `alembic.op` and `alembic.context` are one per process


def revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory.from_config(_config()).walk_revisions()]


def upgrade(connection: Connection) -> None:
    """Migrates inside the caller's transaction, so that a crash leaves the old format whole."""
    config = _config()
    config.attributes["connection"] = connection
    with _ALEMBIC_GLOBALS:
        command.upgrade(config, "head")


def _config() -> Config:
    config = Config()
    config.set_main_option("script_location", str(Path(__file__).parent).replace("%", "%%"))
    return config
