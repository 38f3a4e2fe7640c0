"""Allocations through the service, and the service while another program holds the write lock."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing

import pytest

JOB = {
    "model": "llama-3.2-1b",
    "train": {"seq_len": 2048, "global_batch_size": 64, "total_tokens": "100B"},
    "layout": {"tp": 1, "pp": 1, "cp": 1},
    "search": {"top": 1, "refine": False},
}
FLEET = {
    "fleet": [{"gpu": "h200", "num_gpus": 8}],
    "jobs": [{"name": name, "job": JOB, "num_gpus": 8} for name in ("one", "other")],
}


def test_an_allocation_runs_in_the_background_and_is_stored(server):
    started = server.post("/v1/allocations", json=FLEET)
    assert started.status_code == 202
    while (found := server.get(started.headers["Location"]).json())["status"] in ("queued", "running"):
        time.sleep(0.05)
    first, second = sorted(found["jobs"], key=lambda job: job["start_day"])
    assert (found["status"], found["stale"], second["start_day"]) == ("proven", False, first["end_day"])
    assert server.get(f"/v1/plans/{first['plan_id']}").json()["num_gpus"] == 8
    assert server.get("/v1/allocations").json()[0]["makespan_days"] == second["end_day"]
    assert server.get(f"/v1/allocations/{found['allocation_id']}").json()["jobs"] == found["jobs"]
    assert server.get(f"/v1/searches/{found['id']}").status_code == 404


def test_no_file_is_read_for_it(server):
    refused = server.post("/v1/allocations", json=FLEET | {"jobs": [{"job": "examples/llama-70b.yaml"}]})
    assert (refused.status_code, refused.json()["detail"][0]["field"]) == (422, "jobs.1.job")


@pytest.mark.slow
def test_requests_that_wait_for_the_write_lock_leave_reads_alone(serving, db, job):
    with (
        serving(db, "--workers", "1", "--queue-size", "1") as server,
        ThreadPoolExecutor(45) as clients,
        closing(sqlite3.connect(db)) as other_program,
    ):
        other_program.execute("BEGIN IMMEDIATE")
        posts = [clients.submit(server.post, "/v1/searches", json=job) for _ in range(45)]
        wait(posts, timeout=1)
        assert server.get("/v1/plans", timeout=30).json()["total"] == 0
        assert not any(post.done() for post in posts)
        other_program.rollback()
        assert {post.result().status_code for post in posts} == {202, 429}
