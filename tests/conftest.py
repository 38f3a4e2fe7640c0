import json
import os
import uuid
from typing import NamedTuple

import pytest


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture(autouse=True)
def db(tmp_path_factory, monkeypatch):
    """The default database of each test, not yet created: no test can reach the user's own."""
    path = tmp_path_factory.mktemp("data") / "meshplan.db"
    monkeypatch.setenv("MESHPLAN_DB", str(path))
    return path


@pytest.fixture
def cli(capsys, monkeypatch):
    """Runs `meshplan ARGS...` in this process, on a terminal of 80 columns."""
    from meshplan.planner.cli.main import main

    monkeypatch.setenv("COLUMNS", "80")

    def run(*args):
        with pytest.raises(SystemExit) as ended:
            main([str(arg) for arg in args])
        return Outcome(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def postgres_url():
    """An empty database on the server that scripts/with_postgres.sh starts."""
    server = os.environ.get("MESHPLAN_TEST_POSTGRES")
    if not server:
        pytest.skip("no PostgreSQL server: run the tests through scripts/with_postgres.sh")
    import psycopg
    from sqlalchemy import make_url

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(server, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
        yield make_url(server).set(database=name).render_as_string(hide_password=False)
        connection.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(params=["sqlite", "postgresql"])
def any_db(request, db):
    """An empty database of each kind in turn."""
    return db if request.param == "sqlite" else request.getfixturevalue("postgres_url")
