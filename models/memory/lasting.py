"""The bytes that parameters take from one step to the next, on the GPU and on its host."""

from collections.abc import Iterable
from functools import lru_cache
from typing import Generic, NamedTuple

from ..base.arithmetic import N, Value
from ..frameworks.state import Holding, Kind, State
from ..layout.savings import Offload
from ..workload.setup import Setup, per_setup
from .parameters import ALL, Kinds, Parameters

FRACTION_UNIT = 1024  # terms are integers, so a part of a byte is counted for this many parameters at a time


class Lasting(NamedTuple, Generic[N]):
    weights: Value[N]
    gradients: Value[N]
    master: Value[N]
    moments: Value[N]  # the optimizer's
    weight_shards: Value[N]  # the part of `weights` that is not a gathered copy
    stepping: Value[N]  # beside the rest, during the optimizer's step
    host: Value[N]


def bytes_of(count: Value[N], each: float) -> Value[N]:
    whole, fraction = divmod(round(each * FRACTION_UNIT), FRACTION_UNIT)
    return whole * count + fraction * (count // FRACTION_UNIT) if fraction else whole * count


def held_bytes(holding: Holding, state: State, parameters: Parameters[N]) -> Value[N]:
    if not holding.total:
        return 0
    whole = parameters.gathered if state.gathers_per_micro_batch else parameters.whole
    return bytes_of(whole, holding.whole) + bytes_of(parameters.shard, holding.sharded)


@per_setup
def holdings(setup: Setup, state: State) -> dict[Kinds, tuple[Holding, ...]]:
    """In the order of `Lasting`, for each set of kinds that are held alike."""
    kinds: dict[tuple[Holding, ...], set[Kind]] = {}
    for kind in sorted(ALL):
        placed = _placed(state, kind, setup.stack.offload, setup.gpu.reads_fp8_either_way)
        kinds.setdefault(tuple(placed[name] for name in Lasting._fields), set()).add(kind)
    return {frozenset(alike): placed for placed, alike in kinds.items()}


def least_bytes_a_parameter(setup: Setup, zero_stages: Iterable[int]) -> dict[Kinds, float]:
    """By kind. However they are spread, the GPUs together hold all of the state that is not offloaded.

    They hold whole weights at the same time, unless those are gathered for a pass and gone by the last gradient.
    """

    def least(state: State, kind: Kind) -> float:
        placed = _placed(state, kind, setup.stack.offload, setup.gpu.reads_fp8_either_way)
        weights = "weight_shards" if state.gathers_per_micro_batch == 1 else "weights"
        return sum(placed[part].total for part in (weights, "gradients", "master", "moments"))

    states = [setup.state(zero, pipelined) for zero in zero_stages for pipelined in (False, True)]
    return {frozenset({kind}): min(least(state, kind) for state in states) for kind in ALL}


@lru_cache(maxsize=1024)
def _placed(state: State, kind: Kind, offload: Offload, reads_fp8_either_way: bool) -> dict[str, Holding]:
    keeping = state.keeping(kind)
    weights = keeping.weights
    if not reads_fp8_either_way:
        weights = _sum(weights, keeping.transposes)
    # Only what a rank owns can leave it, and not a gathered copy of that.
    is_copy = weights.sharded or (state.master_is_weights and keeping.master.total)
    weights_away = _part(weights._replace(whole=0) if is_copy else weights, offload.weights)
    master_away = _part(keeping.master, offload.weights if state.master_is_weights else offload.optimizer)
    gradients_away = Holding(0, keeping.gradients.sharded * offload.optimizer * state.offloads_gradients)
    moments_away = _part(keeping.moments, offload.optimizer)
    staging = _part(keeping.moments.resized(state.host_staging_bytes), offload.optimizer)
    if state.master_is_weights:  # the optimizer needs the weights beside it, whether or not they also stay
        staging = _sum(staging, _part(keeping.master, max(offload.optimizer - offload.weights, 0)))

    def left(holding: Holding, away: Holding) -> Holding:
        return _sum(holding, _part(away, -1))

    return {
        "weights": left(weights, weights_away),
        "gradients": left(keeping.gradients, gradients_away),
        "master": left(keeping.master, master_away),
        "moments": left(keeping.moments, moments_away),
        "weight_shards": left(weights, weights_away)._replace(whole=0),
        "stepping": _part(keeping.stepping, 1 - offload.optimizer),
        "host": _sum(weights_away, gradients_away, master_away, moments_away, staging),
    }


def _part(holding: Holding, share: float) -> Holding:
    return Holding(holding.whole * share, holding.sharded * share)


def _sum(*holdings: Holding) -> Holding:
    return Holding(sum(holding.whole for holding in holdings), sum(holding.sharded for holding in holdings))
