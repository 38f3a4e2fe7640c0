"""When a framework lets the stages take turns within each replica, so that the replicas lie furthest apart."""

from collections.abc import Iterator
from typing import Literal

from ..base.arithmetic import N
from ..layout.rule import Rule
from ..layout.seating import REPLICAS_OUTERMOST
from .rules import Candidate

Reordering = Literal["never", "if_experts_match", "freely"]


def reordering_rules(reordering: Reordering, candidate: Candidate[N]) -> Iterator[Rule[N]]:
    """`if_experts_match` is Megatron's: the experts' ranks have their own order, which must agree on the stages."""
    order, mesh = f"the rank order {REPLICAS_OUTERMOST}", candidate.axes.mesh
    yield Rule("rank_order_exists", reordering != "never", f"the framework has no setting for {order}")
    if reordering != "if_experts_match":
        return
    yield Rule("rank_order_without_fsdp", candidate.axes.sharding.zero <= 1, f"FSDP refuses {order}", ("zero",))
    if candidate.model.experts:
        holds, needs = mesh.ep * mesh.etp == mesh.tp * mesh.cp, f"{order} needs ep * etp = tp * cp"
        yield Rule("rank_order_matches_experts", holds, needs, ("ep", "etp", "tp", "cp"))
