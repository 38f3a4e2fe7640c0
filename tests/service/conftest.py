import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager

import httpx
import pytest

from meshplan.models.catalogue import find_gpu
from meshplan.planner.calibration.tables import table_content
from meshplan.storage.cost_tables import save_table, set_active_table
from meshplan.storage.measurements import Measurement, add_measurements
from meshplan.storage.store import open_store

PATIENCE_S = 180  # only ever reached when something hangs


class Server(httpx.Client):
    """A real `meshplan serve` on a free loopback port, and a client for it."""

    def __init__(self, db, *options):
        command = [sys.executable, "-m", "meshplan.planner.cli.main", "serve", "--port", "0", "--json", "--db", db]
        environment = {name: value for name, value in os.environ.items() if name != "MESHPLAN_TOKEN"}
        self.db = db
        self.process = subprocess.Popen([*command, *options], stdout=subprocess.PIPE, env=environment)
        self.url = json.loads(self.process.stdout.readline())["url"]
        super().__init__(base_url=self.url, timeout=PATIENCE_S, trust_env=False)

    def start(self, job):
        response = self.post("/v1/searches", json=job)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def wait(self, search_id, *, past=("queued", "running")):
        deadline = time.monotonic() + PATIENCE_S
        while (search := self.get(f"/v1/searches/{search_id}").json())["status"] in past:
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return search

    def stop(self):
        self.close()
        self.process.terminate()
        self.process.communicate(timeout=PATIENCE_S)


@pytest.fixture(scope="session")
def serving():
    @contextmanager
    def run(db, *options):
        server = Server(db, *options)
        try:
            yield server
        finally:
            server.stop()

    return run


@pytest.fixture(scope="session")
def server(serving, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("service") / "meshplan.db") as server:
        yield server


@pytest.fixture(scope="session")
def slow_network():
    """Activates a cost table whose all-reduce between two nodes runs at 1 GB/s. Returns its id."""

    def activate(db, gpu):
        measurements = [
            Measurement(gpu, "all_reduce", "bf16", {"size_bytes": size, "ranks": 16, "nodes": 2}, size / 1e3, "nccl")
            for size in (2**20, 2**25, 2**30)
        ]
        with open_store(db) as store:
            ids, _ = add_measurements(store, measurements)
            table_id = save_table(store, gpu, "nccl", table_content(find_gpu(gpu), ids, None), {})
            set_active_table(store, gpu, table_id)
        return table_id

    return activate


@pytest.fixture
def job():
    return {
        "model": "llama-3.1-8b",
        "cluster": {"gpu": "H100_80G_SXM", "num_gpus": 16, "price_per_gpu_hour": 2},
        "train": {"seq_len": 4096, "global_batch_size": 64, "total_tokens": "100B"},
        "search": {"top": 4, "refine": False},
    }


@pytest.fixture
def long_job():
    """A search that is sure to outlast any test's look at it."""
    return {
        "model": "deepseek-v3",
        "cluster": {"gpu": ["H100", "H200", "B200", "H800"], "num_gpus": list(range(1920, 30_000, 960))},
        "train": {"seq_len": 8192, "global_batch_size": 30720},
        "software": {"framework": "generic"},
        "search": {"top": 1000, "degrees": "any", "time_budget_s": 600, "refine": False},
    }
