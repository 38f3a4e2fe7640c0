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
