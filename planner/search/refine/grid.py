"""The meshes that CP-SAT admits under some split and some recipe, with their pipelines and micro-batches."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ....models.base.arithmetic import ARRAYS
from ....models.jobs.job import Job
from ....models.layout.axes import AXIS_NAMES, Axes, RecomputeMode, named_axes
from ....models.layout.rule import Rule
from ....models.pipeline.shape import Pipeline
from ....models.workload.reported import memory_ceilings
from ..best_first import Progress
from ..choices import Variant, variants_of
from ..solve import Columns, check_layout_count, expand, layouts_of, meshes_within_memory
from ..space import Space
from .probe import Probe, probe_of
from .recipes import Freedom, Recomputing


class Grid:
    """A row is a layout less its split, its recompute and its switches. A shape is a balanced pipeline."""

    def __init__(self, space: Space, roots: list[Variant], go_on: Callable[[int], bool]):
        """`go_on` is told of each number of rows before they are allocated."""
        self.space, self.roots, self.shapes, self.freedom = space, roots, space.pipelines, Freedom(space)
        self.complete, self._probes = True, dict[tuple[int, bool], Probe]()
        parts: list[Columns] = [dict.fromkeys((*AXIS_NAMES, "shape"), np.empty(0))]
        for pp, shapes in Counter(shape.pp for shape in self.shapes).items():
            domains = space.domains(pp) | {"recompute": [RecomputeMode.none.value]}
            columns = None
            if solved := meshes_within_memory(space, roots[0].leanest, pp):
                columns = expand(solved, domains)
                divides = space.workload.train.global_batch_size % (columns["dp"] * columns["micro_batch_size"]) == 0
                columns = {name: values[divides] for name, values in columns.items()}
            if not go_on(shapes * len(columns["dp"]) if columns else 0):
                self.complete = False
                break
            for number, shape in enumerate(self.shapes):
                if columns and shape.pp == pp:
                    parts.append(columns | {"shape": np.full(len(columns["dp"]), number)})
        self.columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        self.shape_of = self.columns.pop("shape").astype(np.int64)
        self.pp = np.array([shape.pp for shape in self.shapes])[self.shape_of]
        self.num_gpus = (self.pp * np.asarray(named_axes(self.columns).mesh.stage_gpus)).astype(np.int64)

    @cached_property
    def ways(self) -> dict[int, list[Recomputing]]:
        """By mode of recompute."""
        return {mode: self.freedom.ways(mode) for mode in self.space.domains(self.shapes[0].pp)["recompute"]}

    def by_shape(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each shape's number, and where its rows are among `rows`."""
        shapes = self.shape_of[rows]
        return ((shape, np.flatnonzero(shapes == shape)) for shape in sorted(set(shapes.tolist())))

    def axes(self, rows: np.ndarray, mode: int) -> Axes[np.ndarray]:
        return named_axes({name: values[rows] for name, values in self.columns.items()} | {"recompute": mode})

    def layouts(self, rows: np.ndarray, mode: int) -> list[Axes[int]]:
        return layouts_of(self.columns, rows, mode)

    def probe(self, shape: int, recomputing: Recomputing) -> Probe:
        if (key := (shape, recomputing is not Recomputing.NONE)) not in self._probes:
            self._probes[key] = probe_of(self.shapes[shape], key[1])
        return self._probes[key]

    def recomputing_one(self, shape: int) -> Pipeline:
        """The first layer of each chunk, or those that are pinned: what the launch rules are asked about."""
        start = self.shapes[shape]
        if self.space.pins.recompute_layers:
            return start
        holding = start.by_stage(np.array(start.stage_layers)[start.chunk_of_slot] > 0).sum(axis=-1)
        counts = tuple(holding.tolist())
        return self.space.workload.setup.pipeline(start.schedule_name, start.pp, start.vpp, start.stage_layers, counts)

    def is_fixed(self, shape: Pipeline, recomputing: Recomputing) -> bool:
        """Whether there is nothing to cut."""
        pins = self.space.pins
        chosen = recomputing is not Recomputing.NONE and not pins.recompute_layers
        return not chosen and (len(shape.stage_layers) == 1 or bool(pins.stage_layers))

    def limit_bytes(self, rows: np.ndarray, mode: int) -> np.ndarray:
        """Lower for a layout like one that was reported to run out of memory."""
        limit = self.space.memory_limit_bytes
        if not (ceilings := memory_ceilings(self.space.workload)):
            return np.full(len(rows), limit)
        keys = zip(self.pp[rows].tolist(), self.layouts(rows, mode), strict=True)
        return np.array([min(ceilings.get(key, limit), limit) for key in keys])

    def within_reach(self, root: Variant, rows: np.ndarray) -> np.ndarray:
        """Whether each row could launch under some recipe of the root, and win there."""
        bare = replace(root, menu=root.menu._replace(ladders=()), rungs=())
        space, reached = replace(self.space, workload=bare.workload), np.zeros(len(rows), dtype=bool)
        for number, own in self.by_shape(rows):
            shape, axes = self.shapes[number], self.axes(rows[own], RecomputeMode.none.value)
            reached[own] = scope = ARRAYS.all_of(True, *(rule.holds for rule in root.scope(ARRAYS, shape, axes)))
            if scope.any():
                reached[own] &= self.hold(space.rules(ARRAYS, shape, axes))
        return reached

    def hold(self, rules: Iterator[Rule[np.ndarray]]) -> np.ndarray:
        """But for those that another split would meet."""
        holding = np.ones(1, dtype=bool)
        for rule in rules:
            if rule.holds is True:
                continue
            if rule.holds is not False or self.space.pins.stage_layers or rule.name not in self.freedom.split_rules:
                holding = np.logical_and(holding, rule.holds)
        return holding


def grids_of(job: Job, spaces: Sequence[Space], out_of_time: Callable[[], bool], report: Progress) -> list[Grid]:
    rows, grids = 0, list[Grid]()

    def go_on(more: int) -> bool:
        nonlocal rows
        check_layout_count(rows := rows + more)
        report("solve", len(grids), len(spaces))
        return not out_of_time()

    for space in spaces:
        grids.append(Grid(space, variants_of(job, space.workload), go_on))
    return grids
