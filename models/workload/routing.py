"""How unevenly a router spreads tokens over the expert-parallel ranks, and the room that is kept for the worst case."""

from math import log, sqrt

from ..base.arithmetic import Arithmetic, N, Value
from ..graph.tensors import Share, Tokens
from .workload import Workload


def expert_load(workload: Workload, ep: int) -> float:
    """The busiest rank's expert rows over the mean. With real routing, the fewer experts a rank has and the more
    ranks there are, the further its load strays: the expected maximum of ep sums of like variables."""
    experts = workload.model.experts
    if experts is None or workload.stack.routing != "dropless":
        return 1.0
    ranks = min(1 << ep.bit_length() - 1, experts.count)
    return 1 + workload.constants.dropless_imbalance * sqrt(2 * log(ranks) * ranks / experts.count)


def dispatch_buffer_bytes(workload: Workload, tokens: Tokens[N]) -> Value[N]:
    """HybridEP allocates once, outside PyTorch, for the case that every token of its group comes to this rank."""
    experts = workload.model.experts
    if experts is None or not workload.framework.may_use_hybridep(workload.stack, workload.gpu):
        return 0
    width = experts.latent_size or workload.model.hidden_size
    return workload.stack.style.element_bytes * width * tokens[Share.EXPERT_GROUP]


def expert_load_percent(math: Arithmetic[N], workload: Workload, ep: Value[N]) -> Value[N]:
    percent: Value[N] = 100
    if workload.model.experts and workload.stack.routing == "dropless":
        for ranks in (2**power for power in range(1, workload.model.experts.count.bit_length())):
            percent = math.where(ep >= ranks, round(100 * expert_load(workload, ranks)), percent)
    return percent
