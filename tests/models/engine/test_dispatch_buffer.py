import pytest

from meshplan.models.base.arithmetic import SCALARS
from meshplan.models.graph.tensors import Tokens
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.layout.axes import Axes, Mesh, MicroBatch, Sharding
from meshplan.models.workload.routing import dispatch_buffer_bytes


@pytest.mark.parametrize(("model", "width"), [("nemotron-3-super-120b-a12b", 1024), ("mixtral-8x7b", 4096)])
def test_the_buffer_holds_every_token_of_the_group_as_wide_as_the_experts_read_it(job_of, model, width):
    workload = workload_of(job_of(model, 8, software={"dispatcher": "hybridep"}, ep=8))
    tokens = Tokens(SCALARS, 4096, Axes(Mesh(dp=8, ep=8), Sharding(), MicroBatch(0, 1)))
    assert workload.model.hidden_size == 4096
    assert dispatch_buffer_bytes(workload, tokens) == 8 * 4096 * 2 * width
