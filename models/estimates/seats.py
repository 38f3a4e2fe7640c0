"""What a layout puts in each rack and pod, and what it leaves idle."""

from collections.abc import Iterator

from ..base.arithmetic import ceil_div
from ..hardware.gpu import Gpu
from ..jobs.results import Seats
from ..layout.cuts import Grid, cut_of
from ..layout.layout import Layout
from ..layout.seating import STAGES_OUTERMOST, tiling_part
from ..workload.workload import Workload


def seats_of(workload: Workload, layout: Layout) -> Seats:
    placement, ranks = workload.placement(layout), layout.num_gpus
    grid = Grid(ranks // layout.pp, layout.pp, placement.stages.run)
    rack, pod = placement.domain if workload.gpu.has_racks else None, placement.pod_ranks
    return Seats(
        racks=rack and ceil_div(ranks, rack),
        gpus_per_rack=rack and min(rack, ranks),
        idle_gpus=layout.idle_gpus or 0,
        pods=ceil_div(ranks, pod or ranks),
        gpus_per_pod=pod,
        rank_order=layout.rank_order or STAGES_OUTERMOST,
        across_racks=_across(layout, grid, rack) if rack else (),
        across_pods=_across(layout, grid, pod) if pod else (),
        stage_racks=_stage_islands(grid, rack) if rack else (),
        stage_pods=_stage_islands(grid, pod) if pod else (),
    )


def seat_warnings(gpu: Gpu, layout: Layout, seats: Seats) -> Iterator[str]:
    rack, part, held = gpu.gpus_per_node, tiling_part(gpu), layout.held_gpus
    if not (seats.racks and seats.gpus_per_rack):
        return
    extents = {"tp": layout.tp, "cp": layout.tp * layout.cp, "ep": layout.ep * layout.etp}
    if cut := [axis for axis in seats.across_racks if extents.get(axis, rack + 1) <= rack]:
        groups = " and ".join(f"{axis} {getattr(layout, axis)}" for axis in cut)
        fix = f"Take degrees that divide {seats.gpus_per_rack}"
        if all(part % extents[axis] == 0 for axis in cut):
            fix += f", or leave GPUs idle with layout.gpus_per_rack: {part}"
        yield f"racks: groups of {groups} straddle racks, and are priced over the scale-out network. {fix}"
    if seats.racks > ceil_div(held, rack):
        yield (
            f"racks: it takes {seats.gpus_per_rack} GPUs in each of {seats.racks:,} racks, though {held:,} would fit "
            f"in {ceil_div(held, rack):,}. The racks' other GPUs are not paid for: if they are yours, state "
            f"cluster.num_gpus: {seats.racks * rack}"
        )


def _across(layout: Layout, grid: Grid, island: int) -> tuple[str, ...]:
    groups = {  # their ranks, and the stride between those
        "tp": (layout.tp, 1),
        "cp": (layout.cp, layout.tp),
        "etp": (layout.etp, 1),
        "ep": (layout.ep, layout.etp),
        "dp": (layout.dp, layout.tp * layout.cp),
    }
    axes = [axis for axis, group in groups.items() if cut_of(grid, *group, island)]
    rounds = range(0, layout.num_gpus, grid.run * grid.pp)
    stages_apart = grid.pp > 1 and any(
        first // island != (first + grid.run * grid.pp - 1) // island for first in rounds
    )
    return (*axes, *["pp"] * stages_apart)


def _stage_islands(grid: Grid, island: int) -> tuple[tuple[int, int], ...]:
    last_round = (grid.stage_gpus - grid.run) * grid.pp
    firsts = range(0, grid.run * grid.pp, grid.run)
    return tuple((first // island, (last_round + first + grid.run - 1) // island) for first in firsts)
