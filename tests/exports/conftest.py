import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

import meshplan
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.layout import Layout
from meshplan.models.workload.resolve import resolve_layout
from meshplan.models.workload.workload import Workload
from meshplan.planner.exports.run import Export, export_layout


class Exported(NamedTuple):
    workload: Workload
    layout: Layout
    export: Export


@pytest.fixture(scope="session")
def exported():
    """Exports one layout, the way the service does."""

    def run(to, model, num_gpus, layout, *, gpu="H100_80G_SXM", train=None, **software):
        job = meshplan.load_job(
            {
                "model": model,
                "cluster": {"gpu": gpu, "num_gpus": num_gpus},
                "train": {"seq_len": 4096, "global_batch_size": 256} | (train or {}),
                "software": {"framework": {"accelerate": "transformers", "trace": "generic"}.get(to, to)} | software,
                "layout": layout,
            }
        )
        workload = workload_of(job)
        resolved = resolve_layout(workload, job.layout, num_gpus)
        return Exported(workload, resolved, export_layout(workload, resolved, to))

    return run


@pytest.fixture(scope="session")
def probe():
    """Has a framework's own classes read exports: {name: input} in, {name: what they make of it} out.

    In a process of its own, because importing these frameworks patches torch.
    """

    def run(package, inputs):
        if importlib.util.find_spec(package) is None:
            pytest.skip(f"{package} is not installed: scripts/install_test_tools.sh installs it")
        script = Path(__file__).parent / "probes" / f"read_{package}.py"
        environment = os.environ | {"DS_ACCELERATOR": "cpu", "HF_HUB_OFFLINE": "1", "TRITON_INTERPRET": "0"}
        done = subprocess.run(
            [sys.executable, script], input=json.dumps(inputs), capture_output=True, text=True, env=environment
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return json.loads(done.stdout.splitlines()[-1])

    return run
