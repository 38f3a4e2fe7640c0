"""What the driver and the communication libraries allocate for themselves, which PyTorch does not count."""

from ..base.arithmetic import Arithmetic, N, Value
from ..base.values import GIB
from ..graph.tensors import Share, Tokens
from ..layout.axes import Axes
from ..workload.routing import dispatch_buffer_bytes
from ..workload.workload import Workload


def library_bytes(math: Arithmetic[N], workload: Workload, pp: int, axes: Axes[N], tokens: Tokens[N]) -> Value[N]:
    constants = workload.constants
    return (
        round(constants.context_gib * GIB)
        + round(constants.communicator_gib * GIB) * _communicators(math, pp, axes)
        + _overlap_buffer_bytes(math, workload, axes, tokens)
        + dispatch_buffer_bytes(workload, tokens)
    )


def _communicators(math: Arithmetic[N], pp: int, axes: Axes[N]) -> Value[N]:
    """NCCL has buffers for each axis that a rank talks along."""
    mesh, (zero, shards) = axes.mesh, axes.sharding
    exist = [mesh.dp > 1, mesh.tp > 1, mesh.cp > 1, mesh.ep > 1, mesh.etp > 1, pp > 1]
    exist.append(math.all_of(zero > 0, shards > 1, shards < mesh.dp * mesh.cp))  # replicas, apart from the shards
    return sum(math.where(each, 1, 0) for each in exist)


def _overlap_buffer_bytes(math: Arithmetic[N], workload: Workload, axes: Axes[N], tokens: Tokens[N]) -> Value[N]:
    """Each holds a whole micro-batch of the stream, however many ranks split the sequence."""
    if not (buffers := workload.stack.tp_overlap * workload.framework.habits.overlap_buffers):
        return 0
    overlaps = math.all_of(axes.micro.sequence_parallel == 1, axes.mesh.tp <= workload.gpu.gpus_per_node)
    row_bytes = workload.stack.style.matmul_input_bytes * workload.model.hidden_size
    return math.where(overlaps, round(buffers * row_bytes) * tokens[Share.GATHERED], 0)
