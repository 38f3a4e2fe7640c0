"""These tests put launch folders through the frameworks themselves. scripts/install_test_tools.sh installs them."""

import os
import socket
from pathlib import Path
from typing import NamedTuple

import pytest

import meshplan
from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.workload.resolve import layout_of_job
from meshplan.models.workload.workload import Workload
from meshplan.planner.exports.folder import save_folder
from meshplan.planner.exports.run import launch_folder


class Folder(NamedTuple):
    path: Path
    workload: Workload
    estimate: meshplan.Estimate


@pytest.fixture(scope="session")
def needs():
    """`needs(found, name)` skips a test whose framework is missing. In CI it fails."""

    def check(found, name):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")

    return check


@pytest.fixture(scope="session")
def exported_folder(tmp_path_factory):
    """Writes the launch folder of a job with its layout. With `stored`, even if a launch rule refuses it."""

    def write(job, stored=False):
        job = meshplan.load_job(job)
        workload, path = workload_of(job), tmp_path_factory.mktemp("launch")
        layout = layout_of_job(workload, job)
        save_folder(launch_folder(workload, layout, None, stored=stored).files, path)
        return Folder(path, workload, estimate_layout(workload, layout))

    return write


@pytest.fixture(scope="session")
def loopback():
    """`loopback()` is an environment in which ranks meet on a free port of this machine, and fetch nothing."""

    def environment():
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
        return os.environ | rendezvous | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    return environment
