import json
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
