"""Why nothing fits: the rules that clash, the nearest layout, and the GPU count that would do."""

from dataclasses import replace
from itertools import product
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from ...models.base.arithmetic import ARRAYS, SCALARS
from ...models.base.values import GIB
from ...models.layout.axes import named_axes
from ...models.layout.layout import Layout
from ...models.pipeline.shape import Pipeline
from .solve import SOLVED_AXES, Columns, expand, fewest_gpus, host_rules, layouts_of, peak_memory_bytes
from .space import Space, odd_factor

MOST_GPUS_SUGGESTED = 131072
MEMORY_RULE = "memory"


class Nearest(NamedTuple):
    peak_bytes: float
    layout: Layout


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


def why_infeasible(space: Space) -> list[str]:
    gpu, counts = space.workload.gpu, ", ".join(f"{count:,}" for count in space.num_gpus)
    percent = 100 * space.settings.max_memory_fraction
    limit = f"{space.memory_limit_bytes / GIB:,.1f} GiB, which is {percent:g}% of capacity"
    needs = {MEMORY_RULE: f"every stage must fit in {limit}"}
    broken_together, nearest = _violations(space, needs)
    where = f"on {counts} x {gpu.name}"
    pinned = [
        f"{axis}={','.join(map(str, values)) if isinstance(values, tuple) else values}"
        for axis, values in space.pins
        if values and axis != "offload"
    ]
    pinned += [f"offload.{part}={share}" for part, share in space.pins.offload or () if share]
    if broken_together:
        clash = [f"{name} ({needs[name]})" for name in _minimal_clash(broken_together, list(needs))]
        rules = "this rule" if len(clash) == 1 else "these rules together"
        reasons = [f"No layout {where} meets {rules}: {'; '.join(clash)}."]
    else:
        powers = " of powers of two (search.degrees is pow2)" if space.settings.degrees == "pow2" else ""
        reasons = [f"No product dp * tp * pp * cp{powers} gives a layout {where}."]
    if pinned:
        reasons.append(f"The layout pins {'; '.join(pinned)}.")
    if nearest:
        reasons += _about_nearest(space, nearest)
    return [*reasons, _other_count(space)]


def _about_nearest(space: Space, nearest: Nearest) -> list[str]:
    peak_gib, limit_gib = nearest.peak_bytes / GIB, space.memory_limit_bytes / GIB
    axes = " ".join(f"{axis}={str(value).lower()}" for axis, value in nearest.layout if isinstance(value, int | str))
    over = f"{max(peak_gib - limit_gib, 0.1):,.1f} GiB over the memory limit"
    reasons = [f"The nearest layout ({axes}) needs {peak_gib:,.1f} GiB a GPU: {over}."]
    if (fraction := ceil(1000 * peak_gib / space.workload.gpu.memory_gib) / 1000) <= 1:
        reasons.append(f"It fits with search.max_memory_fraction: {fraction:g}, with little to spare.")
    return reasons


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


def _other_count(space: Space) -> str:
    """Tries the powers of two, and their multiples by the odd factor of the GPU count or of the pinned degrees."""
    pins = space.pins
    pinned = prod(values[0] for values in (pins.dp, pins.tp, pins.pp, pins.cp) if values)
    odd = sorted({odd_factor(count) for count in (1, max(space.num_gpus), pinned, *pins.ep[:1])})
    counts = {factor * 2**power for factor in odd for power in range(MOST_GPUS_SUGGESTED.bit_length())}
    others = tuple(sorted(count for count in counts - set(space.num_gpus) if count <= MOST_GPUS_SUGGESTED))
    tried = "powers of two" + "".join(f" and {factor} times those" for factor in odd[1:])
    fewest = fewest_gpus(replace(space, num_gpus=others)) if others else None
    if fewest is None:
        return f"No other GPU count would do ({tried}, up to {MOST_GPUS_SUGGESTED:,}): change the job, not the count."
    return f"The fewest GPUs that would do: {fewest:,} (of {tried}; `meshplan size` tries the counts between)."
