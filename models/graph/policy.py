"""Recompute: for each module of a layer, whether it keeps its saved tensors or runs again in backward."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, get_args

from ..layout.savings import OffloadedModule, RecomputedModule
from .mixing import Scan, SparseAttention
from .ops import CoreAttention, ExpertExchange, Graph, Linear, Module, Op, Region, TensorExchange
from .tensors import Footprint, Share, Tensor, footprint

ALL_MODULES: frozenset[Module] = frozenset(get_args(Module))


class Policy(NamedTuple):
    replayed: frozenset[Module] = frozenset()
    spares: Literal["per_op", "regions"] | None = None  # which costly ops keep their results, and are not replayed
    regions: frozenset[Region] = frozenset()  # replayed whole, whatever their ops' modules

    def replays(self, op: Op) -> bool:
        return op.module in self.replayed or bool(op.regions & self.regions)

    @property
    def checkpoints(self) -> bool:
        """Whether the replay starts from the layer's input."""
        return self.replayed == ALL_MODULES


KEEP_ALL = Policy()
REPLAY_ALL = Policy(ALL_MODULES)


MODULE_OF_NAME: dict[RecomputedModule, Module] = {
    "core_attn": "core_attention",
    "mla_up_proj": "latent_up",
    "layernorm": "norm",
    "moe_act": "expert_activation",
    "mlp_act": "activation",
    "gdn_norm_out": "gated_norm",
}


def policy_of(names: Iterable[RecomputedModule]) -> Policy:
    """From Megatron's names."""
    chosen = set(names)
    modules = frozenset(module for name, module in MODULE_OF_NAME.items() if name in chosen)
    return Policy(modules, regions=frozenset(region for region in get_args(Region) if region in chosen))


class Retention(NamedTuple):
    """A policy, applied to one graph."""

    kept: Footprint  # on the GPU
    replayed: frozenset[int]  # indices of the ops whose forward runs again
    offloaded: Footprint  # goes to the host after forward, and comes back for backward


def retention(graph: Graph, policy: Policy, offload: float | tuple[OffloadedModule, ...] = 0.0) -> Retention:
    """`offload` is a share of all that is kept, or the modules whose inputs go."""
    spared = _SPARED[policy.spares](graph) if policy.spares else {}
    kept = [tensor for op in graph.ops if not policy.replays(op) for tensor in op.saved]
    kept += [tensor for results in spared.values() for tensor in results] + [graph.input] * policy.checkpoints
    replayed = frozenset(index for index, op in enumerate(graph.ops) if policy.replays(op))
    offloaded, staying = _offloaded(kept, offload), footprint(kept)
    staying.subtract(offloaded)
    return Retention(staying, replayed.difference(spared), offloaded)


def _offloaded(kept: list[Tensor], offload: float | tuple[OffloadedModule, ...]) -> Footprint:
    if not isinstance(offload, tuple):
        return +Footprint({share: round(offload * size) for share, size in footprint(kept).items()})
    names = {*offload, *(("expert_fc1", "moe_act") if "fused_group_mlp" in offload else ())}
    return footprint(tensor for tensor in kept if tensor.input_of in names)


def _spared_per_op(graph: Graph) -> dict[int, list[Tensor]]:
    """PyTorch's selective checkpointing with torchtitan's list: fused attention, every second `mm`, reduce-scatters.

    Grouped GEMMs are not `mm`, so the routed experts run again, and so do the all-to-alls that feed them.
    """
    spared: dict[int, list[Tensor]] = {}
    matmuls = 0
    for index, op in enumerate(graph.ops):
        match op.work:
            case Linear(routes=None, split=split):
                matmuls += 1
                if matmuls % 2:  # a row-parallel result is a partial sum, of all tokens
                    spared[index] = [
                        each._replace(share=Share.WHOLE) if split == "row" else each for each in _result(op)
                    ]
            case CoreAttention(fused=True) | SparseAttention():
                spared[index] = [*op.saved, *_result(op)]
            case TensorExchange("leave", size):
                spared[index] = [Tensor(size, Share.SCATTERED)]
    return spared


def _spared_regions(graph: Graph) -> dict[int, list[Tensor]]:
    """torchtitan's default remat: mixers, collectives and all matmuls but the routed experts' first.

    Their inputs are made again. A result is kept if the replay reads it, which that of the last matmul does not.
    """
    spared: dict[int, list[Tensor]] = {}
    for index, op in enumerate(graph.ops):
        match op.work:
            case Linear(routes=routes, split=split) if op.module != "experts_up":
                is_last = split == "row" and not routes and op.regions & {"mlp", "shared_experts"}
                spared[index] = [] if is_last else _result(op)
            case CoreAttention(fused=True) | SparseAttention() | Scan():
                spared[index] = [*op.saved, *_result(op)]
            case TensorExchange():  # a gathered input is kept whole, with this rank's own part
                spared[index] = [*_result(op), *(each._replace(share=Share.SCATTERED) for each in _result(op))]
            case ExpertExchange(kind, size, routes):  # what the combine saves is as large as the experts' result
                spared[index] = [Tensor(size * routes.top_k, Share.DISPATCHED)] * (kind == "dispatch")
    return spared


def _result(op: Op) -> list[Tensor]:
    return [op.output] if op.output else []


_SPARED = {"per_op": _spared_per_op, "regions": _spared_regions}
