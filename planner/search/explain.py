"""Why nothing fits: the rules that clash, the nearest layout, and the GPU count that would do."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from math import ceil, inf, prod
from typing import NamedTuple

import numpy as np

from ...models.base.arithmetic import ARRAYS, SCALARS
from ...models.base.values import GIB
from ...models.jobs.changes import Change
from ...models.jobs.job import Job
from ...models.layout.axes import named_axes
from ...models.layout.layout import Layout
from ...models.layout.savings import Offload
from ...models.pipeline.shape import Pipeline
from ...models.workload.reported import memory_ceilings
from .choices import variants_of
from .solve import SOLVED_AXES, Columns, expand, fewest_gpus, host_rules, layouts_of, peak_memory_bytes
from .space import Space, odd_factor

MOST_GPUS_SUGGESTED = 131072
MEMORY_RULE = "memory"


class Nearest(NamedTuple):
    peak_bytes: float
    layout: Layout


class Diagnosis(NamedTuple):
    reasons: list[str]
    changes: list[Change]  # each is enough to make the job fit


def every_layout(space: Space, pipeline: Pipeline) -> Columns | None:
    """The whole space for one pipeline, whatever the rules say. None if it is empty."""
    domains, rows = space.domains(pipeline.pp), list[tuple[int, ...]]()
    for dp, tp, cp in product(domains["dp"], domains["tp"], domains["cp"]):
        if dp * tp * cp * pipeline.pp in domains["num_gpus"]:
            shard_sizes = domains["shard_size"] or sorted(set(space.shard_sizes(SCALARS, dp, tp, cp)))
            own = domains | {"dp": [dp], "tp": [tp], "cp": [cp], "shard_size": shard_sizes}
            rows += product(*(own[name] for name in SOLVED_AXES))
    if not rows:
        return None
    columns = expand(dict(zip(SOLVED_AXES, np.array(rows).T, strict=True)), domains)
    tied = ARRAYS.all_of(*(tie.holds for tie in space.ties(ARRAYS, pipeline, named_axes(columns))))
    return {name: values[tied] for name, values in columns.items()} if tied.any() else None


def diagnose(job: Job, space: Space, out_of_time: Callable[[], bool]) -> Diagnosis:
    """Of the space with the leanest of all that its search may choose. Past the time, fewer choices are looked at."""
    leanest = leanest_spaces(job, space)
    gpu, counts = space.workload.gpu, ", ".join(f"{count:,}" for count in space.num_gpus)
    percent = 100 * space.settings.max_memory_fraction
    limit = f"{space.memory_limit_bytes / GIB:,.1f} GiB, which is {percent:g}% of capacity"
    needs = {MEMORY_RULE: f"every stage must fit in {limit}"}
    each = [_violations(lean, needs) for lean in _in_time(leanest, out_of_time)]
    broken_together = set[frozenset[str]]().union(*(broken for broken, _ in each))
    nearest = min((near for _, near in each if near), key=lambda near: near.peak_bytes, default=None)
    where = f"on {counts} x {gpu.name}"
    pinned = [
        f"{axis}={','.join(map(str, values)) if isinstance(values, tuple) else values}"
        for axis, values in space.pins
        if values and axis != "offload"
    ]
    pinned += _offload_words(space.pins.offload)
    if frozenset() in broken_together and memory_ceilings(space.workload):  # some layout breaks no rule
        reported = f"Every layout {where} that would fit was reported to run out of memory, or is like one that was."
        return Diagnosis([reported, "Unpin the layout, add GPUs, or calibrate with a run of it that succeeded."], [])
    if broken_together:
        clash = [f"{name} ({needs[name]})" for name in _minimal_clash(broken_together, list(needs))]
        rules = "this rule" if len(clash) == 1 else "these rules together"
        reasons = [f"No layout {where} meets {rules}: {'; '.join(clash)}."]
    else:
        powers = " of powers of two (search.degrees is pow2)" if space.settings.degrees == "pow2" else ""
        reasons = [f"No product dp * tp * pp * cp{powers} gives a layout {where}."]
    if pinned:
        reasons.append(f"The layout pins {'; '.join(pinned)}.")
    changes: list[Change] = []
    if nearest:
        reasons.append(_about_nearest(space, nearest))
        if (fraction := ceil(1000 * nearest.peak_bytes / GIB / gpu.memory_gib) / 1000) <= 1:
            reasons.append(f"It fits with search.max_memory_fraction: {fraction:g}, with little to spare.")
            changes.append({"search.max_memory_fraction": fraction})
    fewest, about_counts = _other_count(leanest, out_of_time)
    return Diagnosis([*reasons, about_counts], changes + [{"cluster.num_gpus": fewest}] * (fewest is not None))


def leanest_spaces(job: Job, space: Space) -> list[Space]:
    if not space.settings.refine:
        return [space]
    roots = variants_of(job, space.workload)
    return [*(replace(space, workload=workload) for root in roots for workload in root.leanest_by_offload()), space]


def _in_time(spaces: list[Space], out_of_time: Callable[[], bool]) -> Iterator[Space]:
    return (space for index, space in enumerate(spaces) if not (index and out_of_time()))


def _about_nearest(space: Space, nearest: Nearest) -> str:
    peak_gib, limit_gib, layout = nearest.peak_bytes / GIB, space.memory_limit_bytes / GIB, nearest.layout
    words = [f"{axis}={str(value).lower()}" for axis, value in layout if isinstance(value, int | str)]
    words += [f"recompute_modules={','.join(layout.recompute_modules)}"] * bool(layout.recompute_modules)
    words += _offload_words(layout.offload)
    over = f"{max(peak_gib - limit_gib, 0.1):,.1f} GiB over the memory limit"
    return f"The nearest layout ({' '.join(words)}) needs {peak_gib:,.1f} GiB a GPU: {over}."


def _offload_words(offload: Offload | None) -> list[str]:
    return [f"offload.{part}={','.join(it) if isinstance(it, tuple) else it}" for part, it in offload or () if it]


def _violations(space: Space, needs: dict[str, str]) -> tuple[set[frozenset[str]], Nearest | None]:
    """Each set of rules that some layout breaks, and the launchable layout with the least memory. Fills `needs`."""
    broken_together: set[frozenset[str]] = set()
    nearest = None
    for pipeline in space.pipelines:
        if not (columns := every_layout(space, pipeline)):
            continue
        axes = named_axes(columns)
        peak_bytes = peak_memory_bytes(space, pipeline, axes)
        rules = [*space.rules(ARRAYS, pipeline, axes), *host_rules(space, pipeline, axes)]
        needs.update({rule.name: rule.needs for rule in rules})
        names = [MEMORY_RULE, *(rule.name for rule in rules)]
        holds = [peak_bytes <= space.memory_limit_bytes, *(rule.holds for rule in rules)]
        ever_broken = [index for index, held in enumerate(holds) if index == 0 or not np.all(held)]  # a bit each
        masks = sum(np.logical_not(holds[index]).astype(np.int64) << bit for bit, index in enumerate(ever_broken))
        for mask in np.unique(masks).tolist():
            broken_together.add(frozenset(names[index] for bit, index in enumerate(ever_broken) if mask >> bit & 1))
        launchable_bytes = np.where(masks == 1, peak_bytes, np.inf)
        best = int(launchable_bytes.argmin())
        if launchable_bytes[best] < (nearest.peak_bytes if nearest else np.inf):
            nearest = Nearest(peak_bytes[best], space.workload.layout(pipeline, *layouts_of(columns, np.array([best]))))
    return broken_together, nearest


def _minimal_clash(broken_together: set[frozenset[str]], names: list[str]) -> list[str]:
    """Drop each rule that the others exclude every layout without."""
    clash = set(names)
    for name in reversed(names):
        if all(broken & (clash - {name}) for broken in broken_together):
            clash.remove(name)
    return [name for name in names if name in clash]


def _other_count(spaces: list[Space], out_of_time: Callable[[], bool]) -> tuple[int | None, str]:
    """Tries the powers of two, and their multiples by the odd factor of the GPU count or of the pinned degrees."""
    space, pins = spaces[0], spaces[0].pins
    pinned = prod(values[0] for values in (pins.dp, pins.tp, pins.pp, pins.cp) if values)
    odd = sorted({odd_factor(count) for count in (1, max(space.num_gpus), pinned, *pins.ep[:1])})
    counts = {factor * 2**power for factor in odd for power in range(MOST_GPUS_SUGGESTED.bit_length())}
    others = tuple(sorted(count for count in counts - set(space.num_gpus) if count <= MOST_GPUS_SUGGESTED))
    tried = "powers of two" + "".join(f" and {factor} times those" for factor in odd[1:])
    fewest, looked_at = None, 0
    for lean in _in_time(spaces, out_of_time):
        looked_at += 1
        if fewer := tuple(count for count in others if count < (fewest or inf)):
            fewest = fewest_gpus(replace(lean, num_gpus=fewer)) or fewest
    if fewest is None and looked_at < len(spaces):
        return None, "The time budget ran out before a GPU count was found that would do; `meshplan size` looks on."
    if fewest is None:
        evenly = ", with layers split evenly" * (space.settings.refine and pins.pp != (1,) and not pins.stage_layers)
        about = f"{tried}, up to {MOST_GPUS_SUGGESTED:,}{evenly}"
        return None, f"No other GPU count would do ({about}): change the job, not the count."
    return fewest, f"The fewest GPUs that would do: {fewest:,} (of {tried}; `meshplan size` tries the counts between)."
