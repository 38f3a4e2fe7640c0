"""The memory of the fullest host: what its GPUs have offloaded."""

from collections.abc import Sequence

from ..base.arithmetic import Arithmetic, N, Value
from ..hardware.gpu import Gpu
from ..layout.axes import Mesh

HOST_MEMORY_RULE = "host_memory"


def host_warning(gpu: Gpu, host_gib: float) -> str | None:
    """None if it fits, or if the host's size is not known."""
    if gpu.host_memory_gib is None or host_gib <= gpu.host_memory_gib:
        return None
    return (
        f"{HOST_MEMORY_RULE}: what is offloaded takes {host_gib:,.1f} GiB of a host that has "
        f"{gpu.host_memory_gib:,g} GiB. Offload less, use more hosts, or state cluster.host_memory_gib"
    )


def fullest_host_bytes(math: Arithmetic[N], gpu: Gpu, mesh: Mesh[N], rank_bytes: Sequence[Value[N]]) -> Value[N]:
    """`rank_bytes` is by stage. A host has consecutive ranks, and is taken to start where any stage does."""
    gpus, each = gpu.host_gpus, mesh.stage_gpus
    ranks = [math.minimum(math.maximum(gpus - later * each, 0), each) for later in range(min(gpus, len(rank_bytes)))]
    return math.maximum(
        *(
            sum(count * size for count, size in zip(ranks, rank_bytes[first:], strict=False))
            for first in range(len(rank_bytes))
        )
    )
