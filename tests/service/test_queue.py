import json
import os
import select
import signal
import sqlite3
import time
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def workers_of(server):
    lists = Path(f"/proc/{server.process.pid}/task").glob("*/children")
    children = [int(pid) for path in lists for pid in path.read_text().split()]
    return [pid for pid in children if b"spawn_main" in Path(f"/proc/{pid}/cmdline").read_bytes()]


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def wait_until(holds):
    deadline = time.monotonic() + 120
    while not (outcome := holds()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return outcome


@pytest.fixture(scope="module")
def small_server(serving, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("queue") / "meshplan.db", "--workers", "1", "--queue-size", "1") as server:
        yield server


def test_a_full_queue_answers_429_until_a_search_is_cancelled(small_server, job, long_job):
    server = small_server
    running, waiting = server.start(long_job), server.start(long_job)
    assert server.wait(running, past=["queued"])["progress"]["phase"]
    assert server.get(f"/v1/searches/{waiting}").json()["status"] == "queued"

    refused = server.post("/v1/searches", json=job)
    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "2")
    legacy = {"sim": {"model": "gpt2", "train": {"seq_len": 1024, "global_batch_size": 128}}}
    assert server.post("/tab1/analyze", json=legacy).status_code == 429
    assert server.post("/v1/estimate", json=job).is_success

    assert server.delete(f"/v1/searches/{waiting}").json()["status"] == "cancelled"
    last = server.start(job)
    assert server.delete(f"/v1/searches/{running}").json()["status"] == "cancelled"
    found = server.wait(last)
    assert server.get("/v1/plans").json()["total"] == len(found["plans"]) > 0


def test_work_for_a_client_that_has_hung_up_is_stopped(small_server, job, long_job):
    clients = [HTTPConnection(small_server.base_url.host, small_server.base_url.port) for _ in range(3)]
    for client in clients:
        client.request("POST", "/v1/trials", json.dumps({"job": long_job}), {"Content-Type": "application/json"})
    [answered], _, _ = select.select([client.sock for client in clients], [], [], 120)
    assert b" 429 " in answered.recv(100)  # so the other two hold the worker and the queue
    for client in clients:
        client.close()
    search_id = wait_until(lambda: small_server.post("/v1/searches", json=job).json().get("id"))
    assert small_server.wait(search_id)["plans"]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the worker through /proc")
def test_a_dead_worker_fails_its_own_search_only(small_server, job, long_job):
    doomed, following = small_server.start(long_job), small_server.start(job)
    small_server.wait(doomed, past=["queued"])
    os.kill(*workers_of(small_server), signal.SIGKILL)
    assert "died" in small_server.wait(doomed)["error"]
    assert small_server.wait(following)["plans"]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the worker through /proc")
def test_a_killed_server_keeps_what_it_had_just_stored_and_leaves_no_worker(serving, db, job, long_job):
    with serving(db, "--workers", "1") as first, closing(sqlite3.connect(db, timeout=60)) as watcher:
        [worker] = workers_of(first)
        stored, *unfinished = first.start(job), first.start(long_job), first.start(job)
        wait_until(lambda: watcher.execute("SELECT 1 FROM searches").fetchall())
        first.process.kill()
    with serving(db, "--workers", "1") as second:
        statuses = [second.wait(each, past=[])["status"] for each in (stored, *unfinished)]
        assert statuses == ["proven", "interrupted", "interrupted"]
        second.start(long_job)  # which must not keep the server from stopping
    wait_until(lambda: not is_running(worker))
