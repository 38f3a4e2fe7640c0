"""Real coordinators and workers, killed and interrupted."""

import json
import os
import signal
import threading

import psutil
import pytest

from meshplan.planner.sweeps.local import MOST_TRIES, run_locally
from meshplan.planner.sweeps.tasks import Task

MESHPLAN = "meshplan.planner.cli.main"
CELLS = 24

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")]


def workers_of(coordinator):
    return [child for child in psutil.Process(coordinator.pid).children() if "spawn_main" in " ".join(child.cmdline())]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.fixture
def resume(cli, long_sweep, stored, no_processes):
    def finish(db):
        before = stored(db)
        assert 0 < len(before) < CELLS
        result = cli("sweep", long_sweep, "--json", "--db", db).json
        assert (result["done_before"], result["done_now"], result["failed"]) == (len(before), CELLS - len(before), 0)
        assert before.items() <= stored(db).items()
        assert len(stored(db)) == CELLS

    return finish


def test_a_killed_coordinator_loses_nothing_and_leaves_no_worker(start, until, long_sweep, any_db, stored, resume):
    stored(any_db)
    coordinator = start(MESHPLAN, "sweep", long_sweep, "--workers", 1, "--db", any_db)
    until(lambda: stored(any_db))
    (worker,) = workers_of(coordinator)
    coordinator.kill()
    until(lambda: has_ended(worker))
    resume(any_db)


def test_ctrl_c_stops_quietly(start, until, long_sweep, db, stored, resume):
    coordinator = start(MESHPLAN, "sweep", long_sweep, "--workers", 1, "--json")
    until(lambda: stored(db))
    os.killpg(coordinator.pid, signal.SIGINT)
    out, err = coordinator.communicate()
    assert (coordinator.returncode, out) == (130, "")
    assert f"stopped with {len(stored(db))} of {CELLS}" in err
    assert "Traceback" not in err
    resume(db)


def test_a_killed_workers_cell_runs_again(start, until, long_sweep, db, stored):
    coordinator = start(MESHPLAN, "sweep", long_sweep, "--workers", 2, "--json")
    until(lambda: stored(db))
    first, _ = workers_of(coordinator)
    first.kill()
    result = json.loads(coordinator.communicate()[0])
    assert (coordinator.returncode, result["done_now"], result["failed"]) == (0, CELLS, 0)
    assert len(stored(db)) == CELLS


class Deadly:
    def __reduce__(self):
        return os._exit, (7,)


def test_a_cell_that_kills_every_worker_fails_alone():
    tasks = [Task("deadly", Deadly(), None, None), Task("other", None, None, None, version="0.0")]
    outcomes = {task.key: outcome for task, outcome in run_locally(tasks, 1, threading.Event())}
    assert outcomes["deadly"].reason == f"its worker died {MOST_TRIES} times, the last time with exit code 7"
    assert "not 0.0" in outcomes["other"].reason
