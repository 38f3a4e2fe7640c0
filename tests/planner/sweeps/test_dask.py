"""A real Dask scheduler and two workers, all on 127.0.0.1."""

import json
import os
import socket
import subprocess
import sys

import psutil
import pytest

import meshplan
from meshplan.planner.sweeps import dask_cluster

pytestmark = pytest.mark.slow

pytest.importorskip("distributed", reason="Dask is not installed: pip install 'meshplan[dask]'")

MESHPLAN = "meshplan.planner.cli.main"
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


@pytest.fixture
def scheduler(start, until, tmp_path):
    """Its process and its address."""
    file = tmp_path / "scheduler.json"
    process = start(
        "distributed.cli.dask_scheduler", *LOOPBACK, "--port", 0, "--scheduler-file", file, output=subprocess.DEVNULL
    )
    until(lambda: file.exists() and file.read_text().rstrip().endswith("}"))
    return process, json.loads(file.read_text())["address"]


def test_a_sweep_outlives_one_of_two_workers(
    cli, start, until, scheduler, long_sweep, db, stored, tmp_path, no_processes, request
):
    """Into PostgreSQL, where the tests have one."""
    from distributed import Client

    process, address = scheduler
    shared = (
        request.getfixturevalue("postgres_url") if os.environ.get("MESHPLAN_TEST_POSTGRES") else tmp_path / "team.db"
    )
    options = [*LOOPBACK, "--nthreads", 1, "--no-nanny", "--local-directory", tmp_path]
    workers = [start("distributed.cli.dask_worker", address, *options, output=subprocess.DEVNULL) for _ in range(2)]
    with Client(address, set_as_default=False) as client:
        client.wait_for_workers(2, timeout=120)
    for server in (process, *workers):
        assert {each.laddr.ip for each in psutil.Process(server.pid).net_connections()} == {"127.0.0.1"}

    job = json.loads(long_sweep.read_text()) | {"train.global_batch_size": 64, "cluster.num_gpus": [4, 8]}
    fleet = {"fleet": [{"gpu": "h100", "num_gpus": 8}], "jobs": [{"job": job}]}
    assert meshplan.allocate(fleet, tmp_path / "fleet.db", scheduler=address).jobs[0].num_gpus == 8

    stored(shared)
    coordinator = start(MESHPLAN, "sweep", long_sweep, "--scheduler", address, "--json", "--db", shared)
    midway = until(lambda: stored(shared))
    workers[0].kill()
    out, err = coordinator.communicate()
    assert (coordinator.returncode, json.loads(out)["done_now"]) == (0, 24), err
    assert len(midway) < 24
    assert not db.exists()  # the workers' default database

    cli("sweep", long_sweep)
    assert stored(shared) == stored(db)


def test_losing_the_scheduler_is_a_clear_error(start, scheduler, long_sweep, cli):
    process, address = scheduler
    coordinator = start(MESHPLAN, "sweep", long_sweep, "--scheduler", address)
    assert any("no workers yet" in line for line in coordinator.stderr)
    process.kill()
    err = coordinator.stderr.read()
    assert (coordinator.wait(), "lost the Dask scheduler" in err, "Traceback" in err) == (1, True, False), err
    assert cli("sql", "SELECT * FROM failed_cells", "--json").json == []


def test_an_address_that_does_not_answer(cli, sweep_file, monkeypatch):
    monkeypatch.setattr(dask_cluster, "CONNECT_WAIT_S", 0.2)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        place = f"127.0.0.1:{silent.getsockname()[1]}"
        outcome = cli("sweep", sweep_file(), "--scheduler", f"tcp://{place}")
        assert (outcome.code, "no Dask scheduler answers" in outcome.err) == (1, True)
        assert cli("sweep", sweep_file(), "--scheduler", f"nonsense://{place}").code == 2
    assert cli("sweep", sweep_file(), "--scheduler", "").code == 2


def test_without_dask_it_names_the_extra(cli, sweep_file, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert "meshplan[dask]" in cli("sweep", sweep_file(), "--scheduler", "").err
