"""What a search may choose in Megatron, and in the stacks that are built like it."""

from collections.abc import Iterator
from typing import Any

from ..architecture.model import Architecture
from ..base.arithmetic import SCALARS
from ..base.values import CudaGraphs
from ..hardware.gpu import Gpu
from ..layout.axes import RecomputeMode
from ..layout.savings import OffloadedModule, RecomputedModule
from .megatron_settings import (
    EXPERT_OFFLOADS,
    dispatcher_runs,
    graphed_modules,
    has_module,
    offloaded_layers,
    offloaded_modules,
    recomputed_modules,
    replays_dropout,
)
from .menu import AS_IS, Option, offloads, splits_experts
from .rules import Candidate
from .stack import Features, Situation, Stack
from .transformer_engine import scales_with_delay, usual_recompute

MODULES_YEAR = 2025  # recompute by module, the experts' overlap, and the optimizer on the host
GRAPHS_YEAR = 2026  # with HybridEP, and offload by module


def quickest_graphs(stack: Stack, model: Architecture, gpu: Gpu, situation: Situation, has: Features) -> CudaGraphs:
    """Graphs only take work from the host, and a graph of the whole step takes the most."""
    selective = situation.micro.recompute == RecomputeMode.selective
    if situation.shards_gradients or (model.hyper_connections and stack.offload.activations):
        return "none"
    if offloaded_layers(stack, model) or (situation.recomputes_layers and has.ep_overlap):
        return "none"
    repeats = not (stack.mean_document_len or (selective and replays_dropout(stack, model)))
    if repeats and _experts_have_fixed_shapes(stack, model, gpu, situation, has):
        return "full"
    partial = not situation.recomputes_layers and any(graphed_modules(stack, model, selective).values())
    return "partial" if partial else "none"


def _experts_have_fixed_shapes(
    stack: Stack, model: Architecture, gpu: Gpu, situation: Situation, has: Features
) -> bool:
    if not model.experts:
        return True
    if stack.routing == "capacity":
        return stack.dispatcher == "alltoall"
    ep, etp = situation.groups.ep.ranks, situation.groups.etp.ranks
    stashed = stack.dispatcher == "hybridep" and not EXPERT_OFFLOADS & {*offloaded_modules(stack, model)}
    return stashed and ep > 1 and etp == 1 and bool(dispatcher_runs(SCALARS, "hybridep", stack, gpu, ep))


def dispatchers(stack: Stack, model: Architecture, year: int) -> list[Option]:
    """DeepEP sends no token twice and takes the fewest processors, so another must bring something that it lacks."""
    if not (experts := model.experts):
        return [AS_IS]
    may_graph = year >= GRAPHS_YEAR and "cuda_graphs" not in stack.stated and not stack.mean_document_len

    def runs(name: Any, candidate: Candidate[Any]) -> Any:
        mesh = candidate.axes.mesh
        return dispatcher_runs(candidate.math, name, stack, candidate.gpu, mesh.ep * mesh.etp)

    def graphs_or_stands_in(candidate: Candidate[Any]) -> Any:
        math, mesh = candidate.math, candidate.axes.mesh
        graphed = may_graph and stack.routing != "capacity" and mesh.etp == 1
        stands_in = runs("deepep", candidate) == 0
        return math.all_of(mesh.ep > 1, runs("hybridep", candidate), math.any_of(graphed, stands_in))

    def sends_fewer_copies(candidate: Candidate[Any]) -> Any:
        """It sends a token to all of ep * etp, where the others send top_k copies, and each to all of etp."""
        math, mesh = candidate.math, candidate.axes.mesh
        undeduplicated = math.any_of(mesh.etp > 1, year < MODULES_YEAR, runs("deepep", candidate) == 0)
        return math.all_of(mesh.ep * mesh.etp > 1, mesh.ep <= experts.top_k, undeduplicated)

    options = [AS_IS, Option({"dispatcher": "allgather"}, sends_fewer_copies)]
    if year >= GRAPHS_YEAR:
        options.append(Option({"dispatcher": "hybridep"}, graphs_or_stands_in))
    if may_graph and stack.routing == "capacity":
        options.append(Option({"dispatcher": "alltoall"}))
    return options


def ladders(stack: Stack, model: Architecture, year: int, forks: bool) -> Iterator[list[Option]]:
    """With `forks`, also what only forks of Megatron have."""
    if year < MODULES_YEAR:
        return
    if model.experts:
        yield [Option({"ep_overlap": True}, _overlap_has_work), Option({"ep_overlap": False})]
    rungs = [modules for modules in _recomputed(stack, model, forks) if {*modules} != _usual(stack, model)]
    yield [AS_IS, *(Option({"recompute_modules": modules}) for modules in rungs)]
    if year >= GRAPHS_YEAR:
        yield offloads(*({"activations": modules} for modules in _offloaded(model)))
    yield offloads({"optimizer": 1.0})


def _overlap_has_work(candidate: Candidate[Any]) -> Any:
    """At ep = 1 an interleaved pipeline would hold one more chunk for nothing."""
    return candidate.pipeline.vpp == 1 or splits_experts(candidate)


def _usual(stack: Stack, model: Architecture) -> set[RecomputedModule]:
    return {*recomputed_modules(stack._replace(recompute_modules=usual_recompute(model, stack.style)), model)}


def _recomputed(stack: Stack, model: Architecture, forks: bool) -> list[tuple[RecomputedModule, ...]]:
    """Each set replays all that the one before does. What costs the least time for its bytes comes first."""
    cheap: set[RecomputedModule] = {"mla_up_proj", "gdn_norm_out"}
    if not scales_with_delay(stack.style):
        cheap |= {"layernorm", "moe_act"}
    if forks:
        cheap.add("mlp_act")
    if not (stack.style.fused_attention or model.attention.compressed):
        cheap.add("core_attn")
    dense: set[RecomputedModule] = cheap - {"mlp_act"} | {"mlp", "shared_experts"}
    whole: set[RecomputedModule] = dense - {"moe_act", "shared_experts", "gdn_norm_out"} | {"moe", "gdn"}
    present = (tuple(sorted(name for name in names if has_module(model, name))) for names in (cheap, dense, whole))
    return [names for names in dict.fromkeys(present) if names]


def _offloaded(model: Architecture) -> list[tuple[OffloadedModule, ...]]:
    """The host's link can hide only some, so a part comes before the whole."""
    attention = model.attention
    first: tuple[OffloadedModule, ...] = ("expert_fc1", "moe_act") if model.experts else ("attn_norm", "mlp_norm")
    every: set[OffloadedModule] = {*first, "attn_norm", "mlp_norm"}
    if not attention.compressed:
        every.add("qkv_linear")
    if attention.rotary or attention.latent or attention.qk_norm != "none":
        every |= {"core_attn", "attn_proj"}
    return list(dict.fromkeys([first, tuple(sorted(every))]))
