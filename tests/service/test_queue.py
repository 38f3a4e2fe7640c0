import os
import signal
import time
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


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the worker through /proc")
def test_a_dead_worker_fails_its_own_search_only(small_server, job, long_job):
    doomed, following = small_server.start(long_job), small_server.start(job)
    small_server.wait(doomed, past=["queued"])
    os.kill(*workers_of(small_server), signal.SIGKILL)
    assert "died" in small_server.wait(doomed)["error"]
    assert small_server.wait(following)["plans"]


@pytest.mark.skipif(not Path("/proc/self/task").exists(), reason="finds the worker through /proc")
def test_a_killed_server_leaves_no_worker_and_its_searches_show_as_interrupted(serving, db, job, long_job):
    with serving(db, "--workers", "1") as first:
        finished = first.wait(first.start(job))
        running, waiting = first.start(long_job), first.start(job)
        first.wait(running, past=["queued"])
        [worker] = workers_of(first)
        first.process.kill()
    with serving(db, "--workers", "1") as second:
        assert [second.wait(each, past=[])["status"] for each in (running, waiting)] == ["interrupted"] * 2
        assert second.wait(finished["id"]) == finished
        second.start(long_job)
    deadline = time.monotonic() + 60
    while is_running(worker):
        assert time.monotonic() < deadline
        time.sleep(0.05)
