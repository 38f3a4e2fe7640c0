"""The layout behind Megatron's theoretical footprint, for a part of a log that lacks the arguments."""

from ....models.base.values import MIB
from ..findings import Basis, Findings
from .scan import Scan

# Megatron's formula: a parameter takes 6 bytes on every replica, and 12 more that the distributed optimizer shards.
_REPLICATED_BYTES, _SHARDED_BYTES = 6, 12
_ROUNDING = 0.011  # of a count in billions, printed to two places
_MOST_REPLICAS = 32  # past this, the printed digits no longer tell dp
_SOURCE = "the theoretical memory footprint"


def read_footprint(scan: Scan, found: Findings) -> None:
    names = ("billions", "fullest_shard", "other_shards", "state_mib", "in_flight")
    total, fullest, other, state_mib, in_flight = (float(scan.facts.get(name, ("0",))[0]) for name in names)
    if not (total and fullest and state_mib):
        return
    sharded = state_mib * MIB / (fullest * 1e9) - _REPLICATED_BYTES
    dp = round(_SHARDED_BYTES / sharded) if _SHARDED_BYTES / _MOST_REPLICAS < sharded < 1.01 * _SHARDED_BYTES else None
    meshes = _meshes(total, fullest, other)
    if len(meshes) > 1 and in_flight:
        meshes = [(tp, pp) for tp, pp in meshes if pp == in_flight]
    elif len(meshes) > 1 and dp and dp > 1:  # one replica's ranks report their memory
        meshes = [(tp, pp) for tp, pp in meshes if all(rank % (tp * dp) < tp for rank in scan.memory_ranks)]
        meshes = [
            (tp, pp) for tp, pp in meshes if len(scan.memory_ranks) == tp * pp and {*range(tp)} <= scan.memory_ranks
        ]
    if len(meshes) != 1:
        return
    (tp, pp), zero = meshes[0], int(dp != 1)
    values = {
        "layout.tp": tp,
        "layout.pp": pp,
        "layout.zero": zero,
        "cluster.num_gpus": dp * tp * pp if zero and dp else None,
    }
    for key, value in values.items():
        found.state(key, value, _SOURCE, Basis.INFERRED)
    found.note(f"layout: tp {tp}, pp {pp} and zero {zero} were worked out from {_SOURCE}")


def _meshes(total: float, fullest: float, other: float) -> list[tuple[int, int]]:
    """The first stage has an embedding more than the others. The model has one such matrix, or two."""
    degrees = (1, 2, 4, 8, 16)
    if not other:
        return [(tp, 1) for tp in degrees if abs(tp * fullest - total) < _ROUNDING]
    stages = {(tp, (total / tp - copies * (fullest - other)) / other) for tp in degrees for copies in (1, 2)}
    return sorted({(tp, round(pp)) for tp, pp in stages if pp > 1.5 and abs(pp - round(pp)) * other * tp < _ROUNDING})
