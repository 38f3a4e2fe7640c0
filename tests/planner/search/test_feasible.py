"""CP-SAT's feasible set against brute force over arrays, and against plain estimates."""

import os
import random
from itertools import compress, product

import pytest

from meshplan.models.base.arithmetic import ARRAYS
from meshplan.models.base.values import GIB
from meshplan.models.estimates.estimate import estimate_layout
from meshplan.models.inputs.workloads import workload_of
from meshplan.models.jobs.job import LayoutPins
from meshplan.models.layout.axes import named_axes
from meshplan.models.memory.in_flight import stage_pieces
from meshplan.models.memory.stages import MemoryTerms
from meshplan.planner.search.explain import every_layout
from meshplan.planner.search.run import spaces_of
from meshplan.planner.search.solve import SOLVED_AXES, balanced_meshes, feasible_layouts

SEEDS = range(int(os.environ.get("MESHPLAN_TEST_SEEDS", "30")))


def solved(space):
    found = [(each.pipeline, axes) for each in feasible_layouts(space) for axes in each.layouts]
    assert len(found) == len(set(found))
    return set(found)


def brute_force(space, whole_space):
    return {
        (pipeline, row)
        for pipeline, layouts, launches, peaks in whole_space(space)
        for row in compress(layouts, launches & (peaks <= space.memory_limit_bytes))
    }


@pytest.mark.parametrize("seed", SEEDS)
def test_the_feasible_set_equals_brute_force(random_job, whole_space, seed):
    (space,) = spaces_of(random_job(seed, fitting_share=(0.03, 0.2, 0.6)[seed % 3]))
    assert solved(space) == brute_force(space, whole_space)


@pytest.mark.parametrize("seed", [0, 5])
def test_the_solver_alone_drops_the_meshes_that_cannot_fit(random_job, whole_space, seed):
    """At one micro-batch size and one recompute, its answer needs no other check."""
    pins = {"micro_batch_size": 1, "recompute": "full", "pp": [1, 2], "vpp": 1}
    (space,) = spaces_of(random_job(seed, counts=(8,), pins=pins))
    dropped = 0
    for pipeline, layouts, launches, peaks in whole_space(space):
        fits, solved = peaks <= space.memory_limit_bytes, balanced_meshes(space, pipeline) or {}
        fitting = {tuple(axes.by_name()[name] for name in SOLVED_AXES) for axes in compress(layouts, launches & fits)}
        assert set(zip(*(column.tolist() for column in solved.values()), strict=True)) == fitting
        dropped += (launches & ~fits).sum()
    assert dropped


def can_be_estimated(space, axes):
    whole_batch = space.workload.train.global_batch_size % (axes.mesh.dp * axes.micro.micro_batch_size) == 0
    return (
        whole_batch
        and axes.mesh.dp * axes.mesh.cp % axes.sharding.shard_size == 0
        and axes.mesh.ep * axes.mesh.etp <= axes.mesh.stage_gpus
    )


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_arrays_agree_with_plain_estimates_to_the_byte(random_job, whole_space, seed):
    (space,) = spaces_of(random_job(100 + seed))
    rows = [
        (pipeline, row, launch, peak)
        for pipeline, layouts, launches, peaks in whole_space(space)
        for row, launch, peak in zip(layouts, launches, peaks, strict=True)
        if can_be_estimated(space, row)
    ]
    draw = random.Random(seed)
    launchable = [row for row in rows if row[2]]
    for pipeline, axes, launch, peak in draw.sample(rows, min(len(rows), 8)) + draw.sample(
        launchable, min(len(launchable), 12)
    ):
        estimate = estimate_layout(space.workload, space.workload.layout(pipeline, axes))
        assert (estimate.launchable, estimate.peak_memory_gib * GIB) == (launch, peak)
        assert estimate.fits == (peak <= space.memory_limit_bytes)


@pytest.mark.parametrize("seed", range(5))
def test_pinned_recompute_modes_lose_no_layout(random_job, whole_space, seed):
    """Selective recompute may hold more than none, or be refused where none is not."""
    for pins in ({"pp": 2, "recompute_layers": [1, 1]}, {"pp": 1}):
        (space,) = spaces_of(random_job(seed, counts=(8,), pins={"recompute": ["none", "selective"], **pins}))
        assert solved(space) == brute_force(space, whole_space)


def test_a_pinned_search_is_the_part_of_the_whole_that_meets_the_pins(random_job):
    job = random_job(4, counts=(16,), pins={"schedule": ["1f1b", "zbv"]})
    whole = {workload_of(job).layout(pipeline, axes) for pipeline, axes in solved(spaces_of(job)[0])}
    for axis, value in product(("dp", "tp", "pp", "zero", "micro_batch_size"), (1, 2)):
        pinned = job.model_copy(update={"layout": LayoutPins(schedule=["1f1b", "zbv"], **{axis: value})})
        found = {workload_of(job).layout(pipeline, axes) for pipeline, axes in solved(spaces_of(pinned)[0])}
        assert found == {layout for layout in whole if getattr(layout, axis) == value}
    assert len(whole) > 100


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_no_stage_that_was_set_aside_is_the_fullest(random_job, whole_space, seed):
    (space,) = spaces_of(random_job(700 + seed, counts=(8, 6), pins={"cp": 1}, degrees="auto"))
    for pipeline, _, _, peaks in whole_space(space):
        terms = MemoryTerms(ARRAYS, space.workload, pipeline, named_axes(every_layout(space, pipeline)))
        stages = [terms.stage(stage_pieces(space.workload.setup, pipeline, stage)).peak for stage in range(pipeline.pp)]
        assert (ARRAYS.maximum(*stages) == peaks).all()
