"""What one block runs for one micro-batch, timed as in a benchmark."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from ..architecture.blocks import Block
from ..frameworks.stack import Features, Situation
from ..graph.policy import Policy
from ..hardware.kernels import Collective
from ..layout.placement import LayerGroups
from ..workload.setup import Setup, per_setup
from .lister import Call, CallLister, Phase, Split, follows_experts


class Section(NamedTuple):
    """A block's ops that follow the experts' layout, or its others. Many more layouts share the others' times."""

    block: Block
    of_experts: bool
    split: Split


class Tally(NamedTuple):
    """Some calls, summed."""

    kernel_s: dict[str, float]  # by KernelKind
    collective_s: dict[tuple[str, int, float], float]  # by Axis, and the collective's nodes and rails
    launches: int
    collectives: float
    tp_steps: float  # of the collectives that tp overlap cuts up: one for each rank


def sections_of(block: Block, situation: Situation, features: Features) -> tuple[Section, ...]:
    groups, micro = situation.groups, situation.micro
    split = Split(
        LayerGroups(groups.tp, groups.cp), micro.sequence_parallel, micro.micro_batch_size, features.cp_kind(block)
    )
    if not block.routes:
        return (Section(block, False, split),)
    routed = split._replace(groups=groups, dispatcher=features.dispatcher, cp_kind="ring")  # experts read no cp_kind
    return Section(block, False, split), Section(block, True, routed)


@per_setup
def section_calls(setup: Setup, section: Section) -> dict[int, list[Call]]:
    """By the op's index in its graph."""
    lister, ops = CallLister(setup, section.block, section.split), enumerate(setup.graph(section.block).ops)
    return {
        index: lister.calls_of(op.work)
        for index, op in ops
        if op.work and follows_experts(op.work) == section.of_experts
    }


@per_setup
def section_tallies(setup: Setup, section: Section) -> dict[Phase, Tally]:
    ops, calls = setup.graph(section.block).ops, section_calls(setup, section)
    launches: dict[Phase, int] = {
        "forward": sum(ops[index].launches.forward for index in calls),
        "input_gradient": sum(ops[index].launches.backward for index in calls),
        "weight_gradient": 0,
    }
    return {phase: _tally(setup, calls.values(), phase, count) for phase, count in launches.items()}


@per_setup
def replay_tally(setup: Setup, section: Section, policy: Policy) -> Tally:
    """What runs again before the block's backward."""
    ops, calls = setup.graph(section.block).ops, section_calls(setup, section)
    replayed = sorted(setup.retention(section.block, policy).replayed & calls.keys())
    if len(replayed) == len(calls):
        return section_tallies(setup, section)["forward"]
    return _tally(
        setup, map(calls.__getitem__, replayed), "forward", sum(ops[index].launches.forward for index in replayed)
    )


def _tally(setup: Setup, calls_by_op: Iterable[list[Call]], phase: Phase, launches: int) -> Tally:
    kernel_s: dict[str, float] = defaultdict(float)
    collective_s: dict[tuple[str, int, float], float] = defaultdict(float)
    collectives, tp_steps, timing, gpu = 0.0, 0.0, setup.table.timing, setup.gpu
    for _, kind, kernel, repeats in [call for calls in calls_by_op for call in calls if call.phase == phase]:
        time_s = repeats * timing(gpu, kernel).time_s
        if isinstance(kernel, Collective):
            collective_s[kind, kernel.nodes, kernel.rails] += time_s
            collectives += repeats
            tp_steps += repeats * kernel.ranks * (kind == "tp")
        else:
            kernel_s[kind] += time_s
    return Tally(kernel_s, collective_s, launches, collectives, tp_steps)
