"""The meshes that CP-SAT admits under some split and some recipe, with their pipelines and micro-batches."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from ....models.base.arithmetic import ARRAYS
from ....models.jobs.job import Job
from ....models.layout.axes import AXIS_NAMES, Axes, Mesh, RecomputeMode, named_axes
from ....models.layout.rule import Rule
from ....models.pipeline.shape import Pipeline
from ....models.workload.reported import memory_ceilings
from ..best_first import Progress
from ..candidates import mesh_of, objective_value
from ..choices import Variant, variants_of
from ..solve import Columns, check_layout_count, expand, layouts_of, meshes_within_memory
from ..space import Space
from .probe import Probe, probe_of
from .recipes import Freedom, Recipe, Recomputing


class Grid:
    """A row is a layout less its split, its recompute and its switches. A shape is a balanced pipeline, and a base
    is what the rows of one pp share across shapes."""

    def __init__(self, space: Space, roots: list[Variant], go_on: Callable[[int], bool]):
        """`go_on` is told of each number of rows before they are allocated."""
        self.space, self.roots, self.shapes, self.freedom = space, roots, space.pipelines, Freedom(space)
        self.complete, self._probes = True, dict[tuple[int, bool], Probe]()
        self._layouts: dict[int, list[Any]] = {}  # by mode of recompute, and base
        parts: list[Columns] = [dict.fromkeys((*AXIS_NAMES, "shape", "base"), np.empty(0))]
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
            bases = parts[-1]["base"].max(initial=-1) + 1 + np.arange(len(columns["dp"]) if columns else 0)
            for number, shape in enumerate(self.shapes):
                if columns and len(bases) and shape.pp == pp:
                    parts.append(columns | {"shape": np.full(len(bases), number), "base": bases})
        self.columns = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
        self.shape_of, self.base_of = (self.columns.pop(name).astype(np.int64) for name in ("shape", "base"))
        self.pp = np.array([shape.pp for shape in self.shapes])[self.shape_of]
        self.num_gpus = (self.pp * np.asarray(named_axes(self.columns).mesh.stage_gpus)).astype(np.int64)

    @cached_property
    def micro_batches(self) -> np.ndarray:
        """Of one flush."""
        return np.asarray(self.space.workload.candidate(ARRAYS, self.shapes[0], named_axes(self.columns)).micro_batches)

    def objective(self, rows: np.ndarray | slice, step_s: np.ndarray) -> np.ndarray:
        return objective_value(self.space.settings.objective, self.space.workload, step_s, self.num_gpus[rows])

    def meshes(self) -> tuple[list[Hashable], np.ndarray]:
        """The distinct ones, and each row's place among them."""
        degrees = np.column_stack([self.pp, *(self.columns[name] for name in ("dp", "tp", "cp", "ep"))])
        distinct, index = np.unique(degrees.astype(np.int64), axis=0, return_inverse=True)
        return [mesh_of(self.space.workload, pp, Mesh(*rest)) for pp, *rest in distinct.tolist()], index.ravel()

    @cached_property
    def ways(self) -> dict[int, list[Recomputing]]:
        """By mode of recompute."""
        return {mode: self.freedom.ways(mode) for mode in self.space.domains(self.shapes[0].pp)["recompute"]}

    def by_shape(self, rows: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Each shape's number, and where its rows are among `rows`."""
        shapes = self.shape_of[rows]
        return ((shape, np.flatnonzero(shapes == shape)) for shape in sorted(set(shapes.tolist())))

    def axes(self, rows: np.ndarray, mode: int) -> Axes[np.ndarray]:
        """Memory terms are worked out for every ZeRO stage unless it is a plain number."""
        columns: dict[str, Any] = {name: values[rows] for name, values in self.columns.items()}
        if len(rows) and (columns["zero"] == columns["zero"][0]).all():
            columns["zero"] = int(columns["zero"][0])
        return named_axes(columns | {"recompute": mode})

    def layouts(self, rows: np.ndarray, mode: int) -> list[Axes[int]]:
        if mode not in self._layouts:
            self._layouts[mode] = [None] * (self.base_of.max() + 1)
        known, bases = self._layouts[mode], self.base_of[rows].tolist()
        if new := [at for at, base in enumerate(bases) if known[base] is None]:
            for at, axes in zip(new, layouts_of(self.columns, rows[new], mode), strict=True):
                known[bases[at]] = axes
        return [known[base] for base in bases]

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

    def launch(self, recipe: Recipe, rows: np.ndarray) -> np.ndarray:
        """Whether each row does under some split, and is no other recipe's twin."""
        software, launches = recipe.software, np.zeros(len(rows), dtype=bool)
        for number, own in self.by_shape(rows):
            shape = self.shapes[number] if recipe.recomputing is Recomputing.NONE else self.recomputing_one(number)
            axes = self.axes(rows[own], recipe.mode)
            launches[own] = tied = self.hold(software.variant.ties(ARRAYS, shape, axes))
            if tied.any():
                launches[own] &= self.hold(software.space.rules(ARRAYS, shape, axes))
        return launches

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
