import numpy as np
import pytest

from meshplan.models.architecture.blocks import blocks_of
from meshplan.models.architecture.model import Architecture
from meshplan.models.inputs.jobs import load_job
from meshplan.models.inputs.workloads import estimate_job
from meshplan.models.layout.schedules import SCHEDULES
from meshplan.models.pipeline import timeline
from meshplan.models.pipeline.shape import Pipeline


@pytest.fixture
def pipeline_of():
    """A pipeline with one layer in each chunk, unless told otherwise."""

    def build(schedule, pp, vpp=2, stage_layers=None):
        vpp = SCHEDULES[schedule].vpp or vpp
        stage_layers = stage_layers or (1,) * (pp * vpp)
        model = Architecture(
            name="toy",
            family="llama",
            hidden_size=64,
            vocab_size=256,
            layers=[{}] * sum(stage_layers),
            attention={"num_heads": 4, "num_kv_heads": 4, "head_dim": 16},
            mlp_size=128,
        )
        return Pipeline(blocks_of(model), 0, schedule, pp, vpp, stage_layers, (0,) * pp)

    return build


@pytest.fixture
def run_uniform():
    """Simulates chunks that all take the same time, with free communication."""

    def run(pipeline, micro_batches, forward=1.0, input_gradient=1.0, weight_gradient=1.0, round_size=None):
        ones = np.ones(len(pipeline.chunk_of_slot))
        zeros, links = 0 * ones, np.zeros((2, len(ones)), dtype=np.int64)
        durations = timeline.SlotTimes(
            pass_s=np.outer([forward, input_gradient], ones),
            weight_gradient_s=weight_gradient * ones,
            link_use_s=np.zeros((2, 1, len(ones))),
            send_s=0.0 * links,
            offload_s=0.0 * links,
            send_link=links,
            sync_link=links[0],
            **dict.fromkeys(("sync_s", "sync_tail_s", "contention_s", "weights_ready_s"), zeros),
        )
        return timeline.simulate(pipeline, durations, micro_batches, round_size or pipeline.pp, record=True)

    return run


@pytest.fixture
def job_of():
    def build(model, num_gpus, *, gpu="H100", seq_len=4096, batch=64, precision="bf16", software=None, **layout):
        return load_job(
            {
                "model": model,
                "cluster": {"gpu": gpu, "num_gpus": num_gpus},
                "train": {"seq_len": seq_len, "global_batch_size": batch, "precision": precision},
                "software": software or {},
                "layout": layout,
            }
        )

    return build


@pytest.fixture
def estimate_of(job_of):
    return lambda *arguments, **options: estimate_job(job_of(*arguments, **options))
