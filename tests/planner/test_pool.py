"""The pool, with real processes that are stopped and killed."""

import os
import signal
import time
from concurrent.futures import wait
from contextlib import closing

import psutil
import pytest

from meshplan.models.base.errors import MeshplanError
from meshplan.planner.processes import Call, Pool, report_progress

PATIENCE_S = 180

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture
def pool():
    with closing(Pool(1, os.getpid)) as pool:
        yield pool


def result(pool, function, *args):
    return pool.submit(Call(function, *args)).result(PATIENCE_S)


def until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_that_dies_while_idle_is_replaced(pool):
    pid = result(pool, os.getpid)
    os.kill(pid, signal.SIGKILL)
    until(lambda: not psutil.pid_exists(pid))
    assert result(pool, os.getpid) != pid


def test_an_error_costs_no_worker_and_a_death_only_its_own_call(pool):
    pid = result(pool, os.getpid)
    with pytest.raises(ValueError, match="invalid literal"):
        result(pool, int, "x")
    same, deadly, following = (pool.submit(call) for call in (Call(os.getpid), Call(os._exit, 7), Call(abs, -1)))
    assert same.result(PATIENCE_S) == pid
    assert deadly.exception(PATIENCE_S).exit_code == 7
    assert following.result(PATIENCE_S) == 1


def test_a_stopped_call_ends_only_once_its_process_has(pool):
    pid, reason = result(pool, os.getpid), MeshplanError("stopped")
    running = Call(exec, f"from {report_progress.__module__} import *; report_progress('a', 1, 2); signal.pause()", {})
    waiting = Call(os._exit, 7)
    futures = [pool.submit(running), pool.submit(waiting)]
    until(lambda: running.progress == ("a", 1, 2))
    pool.stop(waiting, reason)
    assert waiting.future.done() and psutil.pid_exists(pid)
    pool.stop(running, reason)
    wait(futures, PATIENCE_S)
    assert [future.exception(0) for future in futures] == [reason] * 2
    assert not psutil.pid_exists(pid)
    pid = result(pool, os.getpid)
    pool.close()
    assert not psutil.pid_exists(pid)
