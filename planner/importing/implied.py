"""What follows from the other keys, in any framework."""

from ...models.catalogue.gpus import known_gpu
from .findings import ACCUMULATION, GPUS_PER_HOST, NODES, Basis, Findings, Known


def implied() -> Findings:
    found = Findings("the other settings", "")

    def gpus_per_node(known: Known) -> int | None:
        gpu = known_gpu(name) if isinstance(name := known.get("cluster.gpu"), str) else None
        if not (gpu and known.get(NODES) and known.get(GPUS_PER_HOST)) or gpu.gpus_per_node > gpu.host_gpus:
            return None
        if known.count(NODES) == 1 or (used := known.count(GPUS_PER_HOST)) >= gpu.gpus_per_node or used == 1:
            return None
        found.note(f"gpus_per_node: taken as the {used} that the run starts on each node")
        return used

    found.later("cluster.num_gpus", _num_gpus, "nodes x GPUs a node", Basis.INFERRED)
    found.later("cluster.gpus_per_node", gpus_per_node, "GPUs a node", Basis.DEFAULT)
    found.later("train.global_batch_size", _global_batch_size, "micro-batch x accumulation x dp", Basis.INFERRED)
    found.later("layout.dp", _data_parallel, "GPUs / (tp x pp x cp)", Basis.DEFAULT)
    return found


def _num_gpus(known: Known) -> int | None:
    if known.setting(NODES) or known.setting(GPUS_PER_HOST):
        return known.count(NODES, 1) * known.count(GPUS_PER_HOST)
    return known.count("layout.dp") * known.model_parallel() if known.get("layout.dp") else None


def _global_batch_size(known: Known) -> int | None:
    if not known.setting(ACCUMULATION):
        return None
    return known.count("layout.micro_batch_size") * known.count(ACCUMULATION) * known.data_parallel()


def _data_parallel(known: Known) -> int | None:
    """Only for a run's own layout. Degrees that do not divide the GPUs are the estimate's to refuse."""
    batch, keys = known.setting("layout.micro_batch_size"), ("cluster.num_gpus", "layout.tp", "layout.pp", "layout.cp")
    if not batch or batch.basis >= Basis.PLANNED or any(isinstance(known.get(key), list) for key in keys):
        return None
    dp, spare = divmod(known.count("cluster.num_gpus"), known.model_parallel())
    return None if spare else dp
