"""Recompute: for each module of a layer, whether it keeps its saved tensors or runs again in backward."""

from collections.abc import Iterable
from typing import NamedTuple, get_args

from ..layout.savings import OffloadedModule, RecomputedModule
from .ops import NO_LAUNCHES, CoreAttention, Graph, Linear, Module, Op, Region
from .tensors import Footprint, Tensor, footprint

ALL_MODULES: frozenset[Module] = frozenset(get_args(Module))


class Policy(NamedTuple):
    replayed: frozenset[Module] = frozenset()
    # Replayed modules whose attention and matmuls keep their results instead. Communication is then spared as well.
    spared: frozenset[Module] = frozenset()
    spares_every_nth_matmul: int = 1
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
    spared = _spared_ops(graph, policy) if policy.spared else set()
    kept = [tensor for op in graph.ops if not policy.replays(op) for tensor in op.saved]
    kept += [output for index in spared if (output := graph.ops[index].output)] + [graph.input] * policy.checkpoints
    replayed = frozenset(index for index, op in enumerate(graph.ops) if policy.replays(op))
    offloaded, staying = _offloaded(kept, offload), footprint(kept)
    staying.subtract(offloaded)
    return Retention(staying, replayed - spared, offloaded)


def _offloaded(kept: list[Tensor], offload: float | tuple[OffloadedModule, ...]) -> Footprint:
    if not isinstance(offload, tuple):
        return +Footprint({share: round(offload * size) for share, size in footprint(kept).items()})
    names = {*offload, *(("expert_fc1", "moe_act") if "fused_group_mlp" in offload else ())}
    return footprint(tensor for tensor in kept if tensor.input_of in names)


def _spared_ops(graph: Graph, policy: Policy) -> set[int]:
    def indices(kind: type) -> list[int]:
        return [index for index, op in enumerate(graph.ops) if isinstance(op.work, kind) and op.module in policy.spared]

    exchanges = [index for index, op in enumerate(graph.ops) if op.launches == NO_LAUNCHES]
    return {*indices(CoreAttention), *indices(Linear)[:: policy.spares_every_nth_matmul], *exchanges}
