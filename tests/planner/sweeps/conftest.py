import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from meshplan.planner.sweeps import local
from meshplan.planner.sweeps.tasks import run_task
from meshplan.storage.store import open_store

PATIENCE_S = 180


@pytest.fixture
def sweep_file(tmp_path):
    """Writes a sweep of quick searches. Keywords are dotted fields, with `__` for the dot."""

    def write(name="wide", **fields):
        job = {
            "model": "llama-3.2-1b",
            "search.refine": False,
            "cluster.gpu": "H100_80G_SXM",
            "cluster.num_gpus": [4, 8],
            "train.seq_len": 2048,
            "train.global_batch_size": 64,
            "train.total_tokens": "100B",
            "layout": {"pp": 1, "cp": 1, "zero": 1, "recompute": "none"},
            "search.top": 2,
        }
        path = tmp_path / f"{name}.json"
        path.write_text(json.dumps(job | {key.replace("__", "."): value for key, value in fields.items()}))
        return path

    return write


@pytest.fixture
def long_sweep(sweep_file):
    """24 cells."""
    return sweep_file(cluster__num_gpus=[4, 8, 16, 32], train__global_batch_size=[64, 128, 192, 256, 320, 384])


@pytest.fixture
def no_processes(monkeypatch):
    """Cells run in the test's own process, which saves each worker's imports."""
    monkeypatch.setattr(local, "run_locally", lambda tasks, workers, stop: ((task, run_task(task)) for task in tasks))


@pytest.fixture
def start():
    """Starts `python -m ARGS...` in a process group of its own, which ends with the test."""
    started = []

    def run(*args, output=subprocess.PIPE):
        command = [sys.executable, "-m", *map(str, args)]
        started.append(subprocess.Popen(command, stdout=output, stderr=output, text=True, start_new_session=True))
        return started[-1]

    yield run
    for process in started:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def until():
    def wait(condition):
        deadline = time.monotonic() + PATIENCE_S
        while not (value := condition()):
            assert time.monotonic() < deadline, "waited in vain"
            time.sleep(0.01)
        return value

    return wait


@pytest.fixture
def stored():
    """The best step time of each stored search, by its job. Fails on a search that is there twice, or in part."""
    stores = {}

    def read(db):
        store = stores[db] = stores.get(db) or open_store(db)
        query = (
            "SELECT job_json, count(plan_id), min(step_time_s) "
            "FROM searches LEFT JOIN plans USING (search_id) GROUP BY search_id, job_json"
        )
        with store.reading() as connection:
            rows = connection.exec_driver_sql(query).all()
            assert connection.exec_driver_sql("SELECT count(search_id) FROM sweep_cells").scalar() == len(rows)
        assert [plans for _, plans, _ in rows] == [2] * len(rows)
        assert len({job for job, _, _ in rows}) == len(rows)
        return {job: step_s for job, _, step_s in rows}

    yield read
    for store in stores.values():
        store.close()
